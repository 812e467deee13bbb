//! Gives up on an owner whose replacements keep failing.

use std::collections::HashMap;
use std::time::Duration;

use super::Inputs;
use crate::ledger::{Ledger, OwnerRecord, Owners};
use crate::look::Pod;

const MOST_ROUNDS: u32 = 3;
/// Failures that are further apart than this are taken to have different causes.
const RECORD_LIFETIME: Duration = Duration::from_secs(3600);

/// Groups pods by their owner's UID, so that no owner has to search them all.
pub fn pods_by_owner<'a>(pods: &[&'a Pod]) -> HashMap<&'a str, Vec<&'a Pod>> {
    let mut groups: HashMap<_, Vec<_>> = HashMap::new();
    for &pod in pods {
        if let Some(owner) = &pod.owner {
            groups.entry(owner.uid.as_str()).or_default().push(pod);
        }
    }
    groups
}

/// The UID of the pod's owner, and the record to keep for it when the pod is deleted.
pub fn after_deletion(ledger: &Ledger, inputs: Inputs, pod: &Pod) -> Option<(String, OwnerRecord)> {
    let owner = &pod.owner.as_ref()?.uid;
    let mut record = ledger.owners.get(owner).cloned().unwrap_or_default();
    record.last_deletion = inputs.clock.now;
    if !record.original_pods.contains(&pod.uid) {
        record.rounds = record.rounds.saturating_add(1);
        record.original_pods =
            inputs.pods.iter().filter(|it| it.belongs_to(owner)).map(|it| it.uid.clone()).collect();
    }
    Some((owner.clone(), record))
}

/// Resets the count of each owner that has made a Ready pod, and drops the records that have expired.
pub fn follow(ledger: &Ledger, inputs: Inputs) -> Owners {
    let (by_owner, short) = (pods_by_owner(inputs.pods), ledger.short_owners());
    let mut owners = ledger.owners.clone();
    owners.retain(|uid, record| {
        let own = by_owner.get(uid.as_str()).map_or(&[][..], Vec::as_slice);
        let (originals, new): (Vec<&Pod>, Vec<_>) =
            own.iter().partition(|pod| record.original_pods.contains(&pod.uid));
        if new.iter().any(|pod| ledger.is_up(pod)) {
            record.rounds = 0;
        }
        // A UID is never used again, so the pods that have gone can be forgotten.
        record.original_pods = originals.iter().map(|pod| pod.uid.clone()).collect();
        let is_recent = inputs.clock.now.saturating_sub(record.last_deletion) < RECORD_LIFETIME;
        short.contains(uid.as_str())
            || is_recent && (record.rounds > 0 || !originals.is_empty())
            || record.rounds >= MOST_ROUNDS && !own.is_empty()
    });
    owners
}

/// Why the pod is left alone, if it is one more replacement from an owner that keeps failing.
pub fn has_given_up(ledger: &Ledger, pod: &Pod) -> Option<String> {
    let owner = pod.owner.as_ref()?;
    let record = ledger.owners.get(&owner.uid)?;
    (record.rounds >= MOST_ROUNDS && !record.original_pods.contains(&pod.uid))
        .then(|| format!("the replacements from {owner} have failed {MOST_ROUNDS} times in a row"))
}
