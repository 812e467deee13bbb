//! Following each restart in place until its pod is Ready again.

use std::collections::HashMap;
use std::time::Duration;

use super::Clock;
use crate::ledger::{InPlace, Ledger, Phase};
use crate::look::pod::Pod;

/// A pod that keeps falling back after this many restarts is not helped by them.
const MOST_IN_A_ROW: u32 = 3;
/// Restarts further apart than this have different causes.
const MEMORY: Duration = Duration::from_secs(3600);

/// Brings each restart's phase up to date. Returns when one may next change by itself.
pub fn follow(
    ledger: &mut Ledger,
    pods: &[&Pod],
    deadline: Duration,
    clock: Clock,
) -> Option<Duration> {
    let alive = pods.iter().filter(|pod| pod.is_alive());
    let alive: HashMap<_, _> = alive.map(|pod| (pod.uid.as_str(), *pod)).collect();
    let mut restarts = std::mem::take(&mut ledger.in_place);
    let mut waits = Vec::new();
    restarts.retain(|uid, restart| {
        // A pod that has been deleted, alone or with its owner, is no longer expected back.
        let Some(pod) = alive.get(uid.as_str()) else { return false };
        let is_back = ledger.is_up(pod)
            && !pod.containers.iter().any(|id| restart.old_containers.contains(id));
        let (period, clock) = match restart.phase {
            // This does not wait for news: a restart that was cut short long ago must not resume.
            Phase::Stopping => (
                deadline.saturating_add(pod.shutdown.grace),
                Clock { watched: Duration::MAX, ..clock },
            ),
            Phase::Starting | Phase::Failed if is_back => {
                (restart.phase, restart.since) = (Phase::Recovered, clock.now);
                return true;
            }
            Phase::Starting => (deadline, clock),
            Phase::Failed | Phase::Recovered => return true,
        };
        match clock.left(period, restart.since) {
            Some(left) => waits.push(left),
            None => {
                if restart.phase == Phase::Stopping {
                    restart
                        .error
                        .get_or_insert_with(|| "its sandbox was not removed in time".into());
                }
                restart.phase = Phase::Failed;
            }
        }
        true
    });
    ledger.in_place = restarts;
    waits.into_iter().min()
}

/// How many restarts in a row the pod has had.
pub fn in_a_row(restart: Option<&InPlace>, now: Duration) -> u32 {
    restart.filter(|it| now.saturating_sub(it.since) < MEMORY).map_or(0, |it| it.in_a_row)
}

/// Whether another restart in place would be in vain.
pub fn has_not_helped(restart: &InPlace) -> bool {
    restart.phase == Phase::Failed || restart.in_a_row >= MOST_IN_A_ROW
}

/// Forgives a pod that has been well for long enough.
pub fn forget_old_counts(ledger: &mut Ledger, now: Duration) {
    for (uid, restart) in &mut ledger.in_place {
        if !ledger.since.contains_key(uid) {
            restart.in_a_row = in_a_row(Some(restart), now);
        }
    }
}

/// Whether a pod that may be serving has to wait for a neighbour to come back.
///
/// A dry-run eviction reserves nothing in a disruption budget, so two pods in a row would both pass
/// it. A budget covers pods of one namespace, and we may not read which.
pub fn waits_for_neighbour(ledger: &Ledger, pod: &Pod) -> bool {
    let mut under_way = ledger.in_place.values().filter(|it| it.is_under_way());
    pod.ready && under_way.any(|it| it.was_ready && it.pod.namespace == pod.name.namespace)
}
