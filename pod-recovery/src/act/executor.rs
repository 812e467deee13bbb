//! Takes the pods that are due one at a time, and tries those that are held again later.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use common::time::Backoff;

use super::attempt::Attempt;
use super::removals::LONGEST_RETRY;
use crate::decide::{Decision, Inputs, guards};
use crate::ledger::HeldPod;
use crate::ledger::store::Store;
use crate::look::holds::HoldFinder;
use crate::look::{Pod, ThisNode};

pub struct Executor<'a> {
    node: &'a ThisNode,
    holds: HoldFinder<'a>,
    /// `--pace` allows no attempt before this uptime.
    next_attempt: Duration,
    /// The held pods, by UID.
    retries: BTreeMap<String, Retry>,
}

struct Retry {
    at: Duration,
    backoff: Backoff,
    /// A change in readiness changes which holds apply, so the pod is then tried again at once.
    was_ready: bool,
}

impl<'a> Executor<'a> {
    pub fn new(node: &'a ThisNode) -> Self {
        let holds = HoldFinder::new(node);
        Self { node, holds, next_attempt: Duration::ZERO, retries: BTreeMap::new() }
    }

    /// Tries only one pod, so that the next is decided on fresh statuses. Returns when to call it again.
    pub async fn act_on_next(
        &mut self,
        store: &mut Store,
        inputs: Inputs<'_>,
        decisions: &[Decision<'_>],
    ) -> io::Result<Option<Duration>> {
        let due = decisions.iter().filter(|it| it.is_due());
        let due_uids: BTreeSet<_> = due.clone().map(|it| &it.pod.uid).collect();
        self.retries.retain(|uid, _| due_uids.contains(uid));
        store.ledger.deletions.retain(|uid, it| it.confirmed || due_uids.contains(uid));

        let retry_at = |pod: &Pod| {
            let retry = self.retries.get(&pod.uid).filter(|it| it.was_ready == pod.ready);
            retry.map_or(Duration::ZERO, |it| it.at)
        };
        let free = due.filter(|it| !guards::waits_for_neighbour(&store.ledger, it.pod));
        let Some(decision) = free.min_by_key(|it| retry_at(it.pod)) else { return Ok(None) };
        let (pod, now) = (decision.pod, inputs.clock.now);
        let wait = retry_at(pod).max(self.next_attempt).saturating_sub(now);
        if !wait.is_zero() {
            return Ok(Some(wait));
        }
        self.next_attempt = now.saturating_add(self.node.settings.pace);

        let attempt = Attempt { node: self.node, store, inputs, decision };
        if let Some(hold) = attempt.run(&mut self.holds).await? {
            let since = store.ledger.held.get(&pod.uid).map_or(now, |held| held.since);
            store.ledger.held.insert(pod.uid.clone(), HeldPod { since, hold });
            let earlier = self.retries.remove(&pod.uid);
            let mut backoff =
                earlier.map_or_else(|| Backoff::up_to(LONGEST_RETRY), |it| it.backoff);
            let retry = Retry { at: now + backoff.pause(), backoff, was_ready: pod.ready };
            self.retries.insert(pod.uid.clone(), retry);
        }
        Ok(Some(Duration::ZERO))
    }
}
