//! Follows each pod from before the boot until it has come back, whether or not a rule matches it.
//!
//! Pods that arrive just after the boot are followed too. They make up for what the cut has interrupted,
//! and may need something that it has lost, such as an image. So are those that arrive just after disk
//! pressure, in which the kubelet deletes images.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::Inputs;
use crate::ledger::{Awaited, Ledger};
use crate::look::Pod;

/// The least time that a pod gets. For as long after the boot or disk pressure, new pods are followed.
const PATIENCE: Duration = Duration::from_secs(5 * 60);
/// A pod with no readiness probe is Ready for a moment before each crash, so it has to stay so for this long.
const STEADY: Duration = Duration::from_secs(60);

/// Returns the pods that are still awaited, and how long until one of them is overdue or is no longer so.
pub fn follow(ledger: &Ledger, inputs: Inputs) -> (BTreeMap<String, Awaited>, Option<Duration>) {
    let Some(pass) = &ledger.pass else { return Default::default() };
    let Inputs { clock, rules, deadline, .. } = inputs;
    let patience = PATIENCE.max(rules.grace.saturating_add(deadline));
    let pods = inputs.pods.iter().filter(|pod| pod.should_stay_up());
    let pods: HashMap<_, _> = pods.map(|pod| (&pod.uid, *pod)).collect();
    let is_new =
        |pod: &&Pod| !pass.first_list.contains(&pod.uid) && !pass.awaited.contains_key(&pod.uid);
    let mut new_pods: Vec<_> = pods.values().copied().filter(is_new).collect();

    let (mut awaited, mut waits) = (BTreeMap::new(), Vec::new());
    for (uid, old) in &pass.awaited {
        let (pod, mut entry) = if let Some(pod) = pods.get(uid) {
            (*pod, old.clone())
        } else if let Some(owner) = &old.owner {
            // The pod has ended, so its controller's next pod on this node is awaited in its place.
            let Some(next) = new_pods.extract_if(.., |pod| pod.belongs_to(owner)).next() else {
                // It may have been scaled away. So that is a fault only while the pod hangs in deletion.
                let hanging =
                    inputs.pods.iter().find(|it| it.uid == *uid && it.blocks_replacement());
                let left =
                    hanging.map(|it| clock.left(patience.saturating_add(it.grace), old.since));
                waits.extend(left.flatten());
                awaited
                    .insert(uid.clone(), Awaited { is_overdue: left == Some(None), ..old.clone() });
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
    if clock.now.saturating_sub(pass.began.max(inputs.pressure_ended)) < PATIENCE {
        for pod in new_pods.into_iter().filter(|pod| !pod.ready) {
            awaited.insert(pod.uid.clone(), Awaited::new(pod, clock.now));
            waits.push(patience);
        }
    }
    (awaited, waits.into_iter().min())
}
