//! Restarting the pods that are due: one at a time, each written down before it is asked for.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use common::legacy::safe_mode;
use common::time::Backoff;
use common::{api, text};

use super::Recovery;
use crate::decide::{Case, Clock, guards, in_place};
use crate::ledger::{GateState, Hold};
use crate::look::pod::Pod;
use crate::rules::Method;

pub(super) const LONGEST_RETRY: Duration = Duration::from_secs(10);

impl Recovery<'_> {
    /// Drops the retries and the unanswered requests of pods that are no longer due.
    pub(super) fn forget_all_but(&mut self, due: &[&Case<'_>]) {
        let due: BTreeSet<_> = due.iter().map(|case| &case.pod.uid).collect();
        self.memory.retries.retain(|uid, _| due.contains(uid));
        self.ledger.actions.retain(|uid, action| action.confirmed || due.contains(uid));
    }

    /// Tries one pod, so that the next is judged on fresh news. Returns when to try again.
    pub(super) async fn restart_next(
        &mut self,
        due: &[&Case<'_>],
        pods: &[&Pod],
        clock: Clock,
    ) -> io::Result<Option<Duration>> {
        let turn = |case: &Case<'_>| match self.memory.retries.get(&case.pod.uid) {
            Some((at, _, was_ready)) if *was_ready == case.pod.ready => *at,
            _ => Duration::ZERO,
        };
        let free = due.iter().filter(|case| !in_place::waits_for_neighbour(&self.ledger, case.pod));
        let Some((case, turn)) = free.map(|case| (case, turn(case))).min_by_key(|(_, at)| *at)
        else {
            return Ok(None);
        };
        let turn = turn.max(self.memory.next_action);
        if turn > clock.now {
            return Ok(Some(turn.saturating_sub(clock.now)));
        }
        self.memory.next_action = clock.now.saturating_add(self.settings.pace);

        let uid = &case.pod.uid;
        if let Some(why) = self.restart(case, pods, clock).await? {
            let since = self.ledger.held.get(uid).map_or(clock.now, |hold| hold.since);
            self.ledger.held.insert(uid.clone(), Hold { since, why });
            let earlier = self.memory.retries.remove(uid);
            let mut backoff =
                earlier.map_or_else(|| Backoff::up_to(LONGEST_RETRY), |(_, it, _)| it);
            self.memory
                .retries
                .insert(uid.clone(), (clock.now + backoff.pause(), backoff, case.pod.ready));
        }
        Ok(Some(Duration::ZERO))
    }

    /// Returns why it has to wait.
    async fn restart(
        &mut self,
        case: &Case<'_>,
        pods: &[&Pod],
        clock: Clock,
    ) -> io::Result<Option<String>> {
        if let Some(hold) = guards::held_by_safe_mode(case, safe_mode::reason().as_deref()) {
            return Ok(Some(hold));
        }
        match (self.obstacles.find(case.pod, case.lifeless).await, case.method) {
            (Err(error), _) => Ok(Some(format!("it cannot be checked: {error}"))),
            (Ok(Some(obstacle)), _) => Ok(Some(obstacle)),
            (Ok(None), Method::InPlace) => self.restart_in_place(case, clock).await,
            (Ok(None), Method::Delete) => self.delete(case, pods, clock).await,
        }
    }

    /// For `--dry-run`.
    pub(super) fn pretend(&mut self, Case { pod, rule, why, .. }: &Case<'_>, verb: &str) {
        tracing::info!("would {verb} {}: {why} ({})", pod.name, text::printable(rule));
        // No pod will come up to open the gate.
        if let Some(gate) = self.ledger.pass.as_mut().and_then(|pass| pass.gates.get_mut(*rule)) {
            *gate = GateState::Open;
        }
    }
}

/// Why a pod is held, if the API server answered its deletion or eviction with `error`.
pub(super) fn hold_for(error: &api::Error, pod: &Pod) -> Option<String> {
    match error.code() {
        // It has changed, and is judged again once the watch has caught up.
        Some(404 | 409) => None,
        Some(429) if pod.ready => Some(format!(
            "its disruption budget allows no disruption; relax the budget, or delete the pod by hand ({error})"
        )),
        _ => Some(format!("its restart failed: {error}")),
    }
}
