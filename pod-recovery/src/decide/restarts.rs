//! Follows each restart in place until its pod is Ready again.

use std::time::Duration;

use super::{Clock, Inputs};
use crate::ledger::{Ledger, Phase, Restart, Restarts};

/// A pod that fails again after this many restarts is not helped by them.
const MOST_IN_A_ROW: u32 = 3;
/// Restarts that are further apart than this are taken to have different causes.
const COUNT_LIFETIME: Duration = Duration::from_secs(3600);

/// Returns the restarts with their new phases, and how long until the next deadline.
///
/// A pod that has been deleted or has finished is not expected back, so its restart is left out.
pub fn follow(ledger: &Ledger, inputs: Inputs) -> (Restarts, Option<Duration>) {
    let Inputs { pods, deadline, clock, .. } = inputs;
    let (mut restarts, mut waits) = (Restarts::new(), Vec::new());
    for pod in pods.iter().filter(|pod| pod.is_active()) {
        let Some(mut restart) = ledger.restarts.get(&pod.uid).cloned() else { continue };
        let is_back = ledger.is_up(pod)
            && !pod.containers.iter().any(|id| restart.old_containers.contains(id));
        let left = match restart.phase {
            // This does not wait for fresh statuses, or a restart that was interrupted long ago would resume.
            Phase::Stopping => {
                Clock::at(clock.now).left(deadline.saturating_add(pod.grace), restart.since)
            }
            Phase::Starting | Phase::Failed if is_back => {
                (restart.phase, restart.since) = (Phase::Recovered, clock.now);
                None
            }
            Phase::Starting => clock.left(deadline, restart.since),
            Phase::Failed | Phase::Recovered => None,
        };
        if restart.is_in_progress() && left.is_none() {
            if restart.phase == Phase::Stopping {
                restart.error.get_or_insert_with(|| "its sandbox was not removed in time".into());
            }
            restart.phase = Phase::Failed;
        }
        // The count expires only while the pod is in no bad state.
        if !ledger.timers.contains_key(&pod.uid) {
            restart.in_a_row = in_a_row(Some(&restart), clock.now);
        }
        waits.extend(left);
        restarts.insert(pod.uid.clone(), restart);
    }
    (restarts, waits.into_iter().min())
}

/// How many restarts in a row a pod has had, given its last one.
pub fn in_a_row(last: Option<&Restart>, now: Duration) -> u32 {
    last.filter(|it| now.saturating_sub(it.since) < COUNT_LIFETIME).map_or(0, |it| it.in_a_row)
}

pub fn has_not_helped(restart: &Restart) -> bool {
    restart.phase == Phase::Failed || restart.in_a_row >= MOST_IN_A_ROW
}
