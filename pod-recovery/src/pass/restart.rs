//! Restarting the pods that are due: one at a time, each written down before it is asked for.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use common::backoff::Backoff;
use common::{logging, text};

use super::Recovery;
use crate::act;
use crate::decide::{Case, Clock, owners};
use crate::ledger::{Action, Fate, GateState, Hold};
use crate::look::pod::Pod;

const LONGEST_RETRY: Duration = Duration::from_secs(10);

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
        let Some((case, turn)) =
            due.iter().map(|case| (case, turn(case))).min_by_key(|(_, at)| *at)
        else {
            return Ok(None);
        };
        let turn = turn.max(self.memory.next_action);
        if turn > clock.now {
            return Ok(Some(turn.saturating_sub(clock.now)));
        }
        self.memory.next_action = clock.now.saturating_add(self.settings.pace);

        let uid = &case.pod.uid;
        let obstacle = self.obstacles.find(case.pod, case.lifeless).await;
        let hold =
            match obstacle.unwrap_or_else(|error| Some(format!("it cannot be checked: {error}"))) {
                Some(why) => Some(why),
                None => self.restart(case, pods, clock).await?,
            };
        if let Some(why) = hold {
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

    /// Returns why the API server would not do it.
    async fn restart(
        &mut self,
        case: &Case<'_>,
        pods: &[&Pod],
        clock: Clock,
    ) -> io::Result<Option<String>> {
        let Case { pod, rule, why, .. } = case;
        let action = Action {
            pod: pod.name.clone(),
            owner: pod.owner.clone(),
            rule: (*rule).into(),
            why: why.clone(),
            was_rejected: pod.rejected.is_some(),
            created: pod.created.clone(),
            at: clock.now,
            confirmed: false,
            announced: false,
            gone_at: None,
            result: Fate::Following,
        };
        if self.dry_run {
            tracing::info!("would restart {}: {why} ({})", pod.name, text::printable(rule));
            let result = Fate::Recovered(String::new());
            self.ledger
                .actions
                .insert(pod.uid.clone(), Action { confirmed: true, result, ..action });
            // No replacement will come to open the gate.
            if let Some(gate) = self.ledger.pass.as_mut().and_then(|pass| pass.gates.get_mut(*rule))
            {
                *gate = GateState::Open;
            }
            return Ok(None);
        }
        owners::count(&mut self.ledger, pod, pods, clock.now);
        self.ledger.actions.insert(pod.uid.clone(), action.clone());
        self.save()?;
        let Err(error) = act::restart(self.credential, pod).await else {
            let (verb, done) = if pod.ready { ("evict", "evicted") } else { ("delete", "deleted") };
            logging::change(verb, rule, &pod.name, format!("{done} {}: {why} ({rule})", pod.name));
            self.ledger.actions.insert(pod.uid.clone(), Action { confirmed: true, ..action });
            return Ok(None);
        };
        // Without a clear refusal it may have happened, and the watch will tell.
        if matches!(error.code(), Some(400..500)) {
            self.ledger.actions.remove(&pod.uid);
        }
        Ok(match error.code() {
            // It has changed, and is judged again once the watch has caught up.
            Some(404 | 409) => None,
            Some(429) if pod.ready => Some(format!(
                "its disruption budget allows no eviction; relax the budget, or delete the pod by hand ({error})"
            )),
            _ => Some(format!("its restart failed: {error}")),
        })
    }
}
