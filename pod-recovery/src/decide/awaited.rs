//! Follows each pod from before the boot until it has come back, whether or not a rule matches it.
//!
//! Pods that arrive just after the boot are followed too. They make up for what the cut has interrupted,
//! and may need something that it has lost, such as an image. So are those that are down during disk
//! pressure or just after it, since the kubelet deletes images.

use std::collections::HashMap;
use std::time::Duration;

use super::Inputs;
use crate::ledger::{Awaited, AwaitedPods, BootPass, Ledger, Pressure};

/// The least time that a pod gets. For as long after the boot or disk pressure, new pods are followed.
const PATIENCE: Duration = Duration::from_secs(5 * 60);
/// A pod with no readiness probe is Ready for a moment before each crash, so it has to stay so for this long.
const STEADY: Duration = Duration::from_secs(60);

/// Brings both lists of awaited pods up to date, and returns how long until a pod is overdue or is no longer so.
pub fn update(ledger: &mut Ledger, inputs: Inputs) -> Option<Duration> {
    let (now, mut waits) = (inputs.clock.now, Vec::new());
    if let Some(pass) = &ledger.pass {
        let awaited = follow(ledger, inputs, &pass.awaited, pass.began, &mut waits);
        ledger.pass = Some(BootPass { awaited, ..pass.clone() });
    }
    if inputs.has_disk_pressure {
        ledger.pressure.get_or_insert_default().ended = None;
    }
    if let Some(pressure) = &ledger.pressure {
        let ended = pressure.ended.unwrap_or(now);
        let awaited = follow(ledger, inputs, &pressure.awaited, ended, &mut waits);
        let ended = (!inputs.has_disk_pressure).then_some(ended);
        ledger.pressure = Some(Pressure { ended, awaited });
    }
    waits.into_iter().min()
}

/// Returns the pods of `before` that are still awaited, and those that are down just after `event`.
fn follow(
    ledger: &Ledger,
    inputs: Inputs,
    before: &AwaitedPods,
    event: Duration,
    waits: &mut Vec<Duration>,
) -> AwaitedPods {
    let Inputs { clock, rules, deadline, .. } = inputs;
    let patience = PATIENCE.max(rules.grace.saturating_add(deadline));
    let pods = inputs.pods.iter().filter(|pod| pod.should_stay_up());
    let pods: HashMap<_, _> = pods.map(|pod| (&pod.uid, *pod)).collect();
    let is_known = |uid| {
        ledger.pass.iter().any(|it| it.first_list.contains(uid) || it.awaited.contains_key(uid))
            || ledger.pressure.iter().any(|it| it.awaited.contains_key(uid))
    };
    let mut new_pods: Vec<_> = pods.values().copied().filter(|pod| !is_known(&pod.uid)).collect();

    let mut awaited = AwaitedPods::new();
    for (uid, old) in before {
        let (pod, mut entry) = if let Some(pod) = pods.get(uid) {
            (*pod, old.clone())
        } else if let Some(hanging) =
            inputs.pods.iter().find(|it| it.uid == *uid && it.blocks_replacement())
        {
            let left = clock.left(patience.saturating_add(hanging.grace), old.since);
            waits.extend(left);
            awaited.insert(uid.clone(), Awaited { is_overdue: left.is_none(), ..old.clone() });
            continue;
        } else if let Some(owner) = &old.owner {
            // The pod has ended, so its controller's next pod on this node is awaited in its place.
            let Some(next) = new_pods.extract_if(.., |pod| pod.belongs_to(owner)).next() else {
                // It may have been scaled away, so this is no fault.
                awaited.insert(uid.clone(), Awaited { is_overdue: false, ..old.clone() });
                continue;
            };
            (next, Awaited::new(next, clock.now))
        } else {
            continue;
        };
        let is_up = ledger.is_up(pod);
        let up_for = entry.up_since.map_or(Duration::ZERO, |it| clock.now.saturating_sub(it));
        // Each change of a pod causes a step. So unless the watch broke off, it was up until now.
        if up_for >= STEADY && (is_up || clock.watched >= up_for) {
            continue;
        }
        entry.up_since = is_up.then(|| entry.up_since.unwrap_or(clock.now));
        if is_up {
            waits.extend(entry.is_overdue.then(|| STEADY.saturating_sub(up_for)));
        } else if !entry.is_overdue {
            let left = clock.left(patience, entry.since);
            entry.is_overdue = left.is_none();
            waits.extend(left);
        }
        awaited.insert(pod.uid.clone(), entry);
    }
    if clock.now.saturating_sub(event) < PATIENCE {
        for pod in new_pods.into_iter().filter(|pod| !pod.ready) {
            awaited.insert(pod.uid.clone(), Awaited::new(pod, clock.now));
            waits.push(patience);
        }
    }
    awaited
}
