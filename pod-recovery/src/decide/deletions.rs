//! Follows each deletion until the pod's replacement is Ready.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::Inputs;
use super::replacements::Pairing;
use crate::ledger::{Deletion, DeletionState, Deletions, Ledger};
use crate::look::cluster::Cluster;
use crate::look::{Owner, Pod};

/// A replacement that has not come to this node by then has probably gone to another.
const SCHEDULING_TIME: Duration = Duration::from_secs(15);
/// Beyond this number, the oldest of the finished deletions are forgotten.
const MOST_DELETIONS: usize = 1000;

/// Returns the deletions with their new states, and how long until the next deadline.
pub fn follow(ledger: &Ledger, inputs: Inputs, cluster: &Cluster) -> (Deletions, Option<Duration>) {
    let Inputs { pods, deadline, clock, .. } = inputs;
    let is_open = |it: &Deletion| match it.state {
        DeletionState::NotSeen => clock.now.saturating_sub(it.at) < deadline,
        _ => it.awaits_replacement(),
    };
    let by_uid: HashMap<_, _> = pods.iter().map(|&pod| (&pod.uid, pod)).collect();
    let mut pairing = Pairing::new(ledger, pods, cluster);
    let follower = Follower { ledger, inputs, cluster };
    let (mut deletions, mut waits) = (ledger.deletions.clone(), Vec::new());

    for (uid, recorded) in ledger.deletions.iter().filter(|(_, it)| is_open(it)) {
        let (mut deletion, old_pod) = (recorded.clone(), by_uid.get(uid));
        // The daemon may have died between the request and its answer.
        deletion.confirmed |= old_pod.is_none_or(|pod| pod.terminating);
        if old_pod.is_none() {
            deletion.gone_at.get_or_insert(clock.now);
        }
        if deletion.confirmed {
            let found = pairing.pair(uid, recorded);
            let (state, wait) = match &found {
                Some((_, Some(replacement))) => follower.with_replacement(&deletion, replacement),
                Some((_, None)) => (DeletionState::Superseded, None),
                None => follower.without_replacement(&deletion),
            };
            (deletion.state, deletion.replacement) = (state, found.map(|(it, _)| it));
            waits.extend(wait);
        }
        deletions.insert(uid.clone(), deletion);
    }
    while deletions.len() > MOST_DELETIONS {
        let finished = deletions.iter().filter(|(_, it)| !is_open(it));
        let Some((oldest, _)) = finished.min_by_key(|(_, it)| it.at) else { break };
        deletions.remove(&oldest.clone());
    }
    (deletions, waits.into_iter().min())
}

/// The owners of the deleted pods that have no replacement on this node, each with its namespace.
pub fn owners_to_look_up<'a>(ledger: &'a Ledger, pods: &[&Pod]) -> Vec<(&'a str, &'a Owner)> {
    let local: HashSet<_> = pods.iter().map(|pod| &pod.uid).collect();
    let owners: HashMap<_, _> = (ledger.deletions.values())
        .filter(|it| it.awaits_replacement() && it.gone_at.is_some())
        .filter(|it| it.replacement.as_ref().is_none_or(|pod| !local.contains(&pod.uid)))
        .filter_map(|it| Some((it.owner_uid()?, (it.pod.namespace.as_str(), it.owner.as_ref()?))))
        .collect();
    owners.into_values().collect()
}

/// A deletion's new state, and how long until that changes if nothing else does.
type Next = (DeletionState, Option<Duration>);

struct Follower<'a> {
    ledger: &'a Ledger,
    inputs: Inputs<'a>,
    cluster: &'a Cluster,
}

impl Follower<'_> {
    fn with_replacement(&self, deletion: &Deletion, replacement: &Pod) -> Next {
        if self.ledger.is_up(replacement) || replacement.succeeded {
            return (DeletionState::Recovered(replacement.uid.clone()), None);
        }
        self.wait(deletion, format!("its replacement {} is not Ready", replacement.name.name))
    }

    /// This is also the case after somebody else has deleted a replacement that was not Ready.
    fn without_replacement(&self, deletion: &Deletion) -> Next {
        let Some(gone_at) = deletion.gone_at else {
            return self.wait(deletion, "it is still terminating".into());
        };
        let Some(owner) = &deletion.owner else { return (DeletionState::NotSeen, None) };
        let Inputs { pods, deadline, clock, .. } = self.inputs;
        let has_newer_version =
            pods.iter().any(|pod| self.ledger.is_up(pod) && is_newer(pod, deletion, owner));
        if has_newer_version || self.cluster.deleted_owners.contains(&owner.uid) {
            return (DeletionState::Unwanted, None);
        }
        if deletion.state != DeletionState::NotSeen && self.would_see_replacement(deletion, owner) {
            return self.wait(deletion, format!("no replacement has come from {owner}"));
        }
        match (&deletion.state, clock.left(SCHEDULING_TIME.min(deadline), gone_at)) {
            (DeletionState::Waiting, Some(left)) => (DeletionState::Waiting, Some(left)),
            _ => (DeletionState::NotSeen, None),
        }
    }

    /// Whether seeing no replacement means that the workload is one pod short.
    fn would_see_replacement(&self, deletion: &Deletion, owner: &Owner) -> bool {
        match owner.kind.as_str() {
            // A Job may have finished or given up, and reports that itself.
            "Job" => false,
            "DaemonSet" => !deletion.was_misplaced,
            _ => !self.cluster.has_other_nodes || self.cluster.pods.contains_key(&owner.uid),
        }
    }

    /// Waits until the deadline. After that, the deletion stays overdue until it is resolved.
    fn wait(&self, deletion: &Deletion, what_is_missing: String) -> Next {
        let is_overdue = matches!(deletion.state, DeletionState::Overdue(_));
        match self.inputs.clock.left(self.inputs.deadline, deletion.at) {
            Some(left) if !is_overdue => (DeletionState::Waiting, Some(left)),
            _ => (DeletionState::Overdue(what_is_missing), None),
        }
    }
}

/// Whether `pod` belongs to a later version of `owner`. That is an owner of the same name, or the next
/// ReplicaSet of the same Deployment, whose name differs only in its last part.
fn is_newer(pod: &Pod, deletion: &Deletion, owner: &Owner) -> bool {
    fn workload(owner: &Owner) -> (&str, &str) {
        let deployment = owner.name.rsplit_once('-').filter(|_| owner.kind == "ReplicaSet");
        (&owner.kind, deployment.map_or(&owner.name, |(name, _hash)| name))
    }
    let is_other_version = |it: &Owner| it.uid != owner.uid && workload(it) == workload(owner);
    pod.name.namespace == deletion.pod.namespace
        && pod.created > deletion.created
        && pod.owner.as_ref().is_some_and(is_other_version)
}
