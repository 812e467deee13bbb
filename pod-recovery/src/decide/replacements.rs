//! Works out which pod has taken a deleted pod's place.
//!
//! Kubernetes does not record that, and the kubelet's credential may not read an owner's replica count.
//! So each deleted pod is paired with a later pod of the same owner, and no pod is paired twice. An
//! owner that is short of pods then has a deletion that is left without a partner.

use std::collections::{HashMap, HashSet};

use super::owners::pods_by_owner;
use crate::ledger::{Deletion, DeletionState, Ledger, Replacement};
use crate::look::Pod;
use crate::look::cluster::Cluster;

/// A pod that may be a replacement: one on this node, or a rejected one that we have deleted.
struct Candidate<'a> {
    uid: &'a str,
    name: &'a str,
    created: &'a str,
    was_rejected: bool,
    rejected_at: Option<&'a str>,
    /// `None` if we have deleted it.
    pod: Option<&'a Pod>,
}

impl<'a> Candidate<'a> {
    fn present(pod: &'a Pod) -> Self {
        let Pod { uid, name, created, rejected, rejected_at, .. } = pod;
        let (was_rejected, rejected_at) = (rejected.is_some(), rejected_at.as_deref());
        Self { uid, name: &name.name, created, was_rejected, rejected_at, pod: Some(pod) }
    }

    fn deleted(uid: &'a str, deletion: &'a Deletion) -> Self {
        let Deletion { pod, created, was_rejected, rejected_at, .. } = deletion;
        let (was_rejected, rejected_at) = (*was_rejected, rejected_at.as_deref());
        Self { uid, name: &pod.name, created, was_rejected, rejected_at, pod: None }
    }

    /// Sorts pods from oldest to newest. Timestamps have whole seconds, and an owner can make several
    /// pods in one, so those that were rejected sooner come first.
    fn order(&self) -> (&'a str, bool, Option<&'a str>, &'a str) {
        (self.created, !self.was_rejected, self.rejected_at, self.uid)
    }
}

pub struct Pairing<'a> {
    ledger: &'a Ledger,
    cluster: &'a Cluster,
    local: HashMap<&'a str, Vec<&'a Pod>>,
    /// The UIDs of the pods that replace another.
    taken: HashSet<String>,
}

impl<'a> Pairing<'a> {
    pub fn new(ledger: &'a Ledger, pods: &[&'a Pod], cluster: &'a Cluster) -> Self {
        let taken = ledger.deletions.values().filter_map(|deletion| match &deletion.state {
            DeletionState::Recovered(uid) => Some(uid.clone()),
            _ => Some(deletion.replacement.as_ref()?.uid.clone()),
        });
        Self { ledger, cluster, local: pods_by_owner(pods), taken: taken.collect() }
    }

    /// Finds the replacement of the deleted pod `uid`. It comes with its `Pod`, unless we deleted it too.
    pub fn pair(
        &mut self,
        uid: &'a str,
        deletion: &'a Deletion,
    ) -> Option<(Replacement, Option<&'a Pod>)> {
        if let Some(current) = &deletion.replacement {
            if self.ledger.has_deleted(&current.uid) {
                return Some((current.clone(), None));
            }
            self.taken.remove(&current.uid);
        }
        let found = self.find_local(uid, deletion).or_else(|| self.find_remote(deletion))?;
        self.taken.insert(found.uid.into());
        Some((Replacement { uid: found.uid.into(), name: found.name.into() }, found.pod))
    }

    fn find_local(&self, uid: &'a str, deletion: &'a Deletion) -> Option<Candidate<'a>> {
        let owner = deletion.owner.as_ref()?;
        let is_usable = |pod: &&Pod| {
            let has_failed = pod.finished && !pod.succeeded;
            pod.uid != uid && !pod.terminating && !has_failed && !self.ledger.has_deleted(&pod.uid)
        };
        let own = self.local.get(owner.uid.as_str()).into_iter().flatten().copied();
        let mut own = own.filter(is_usable).map(Candidate::present);
        if owner.kind == "StatefulSet" {
            return own.find(|it| it.name == deletion.pod.name);
        }
        if deletion.was_rejected {
            let deleted = self.ledger.deletions.iter().filter(|(_, other)| {
                other.was_rejected && other.confirmed && other.owner_uid() == Some(&owner.uid)
            });
            let all = own.chain(deleted.map(|(uid, other)| Candidate::deleted(uid, other)));
            return self.find_for_rejected(&Candidate::deleted(uid, deletion), &owner.uid, all);
        }
        // The current partner stays, even when a new round of deletions has made it an original pod.
        let is_current = |uid| deletion.replacement.as_ref().is_some_and(|it| it.uid == uid);
        own.filter(|it| !self.taken.contains(it.uid))
            .filter(|it| is_current(it.uid) || self.is_new(&owner.uid, it))
            .min_by_key(|it| (!is_current(it.uid), it.order()))
    }

    /// An owner replaces a rejected pod at once, often before we see it, so this has to go by dates.
    fn find_for_rejected(
        &self,
        rejected: &Candidate<'a>,
        owner: &str,
        candidates: impl Iterator<Item = Candidate<'a>>,
    ) -> Option<Candidate<'a>> {
        let follows_rejection = |it: &Candidate<'_>| {
            rejected.rejected_at.is_some_and(|at| it.created >= at) && it.order() > rejected.order()
        };
        let is_certain = |it: &Candidate<'_>| follows_rejection(it) || self.is_new(owner, it);
        let is_likely = |it: &Candidate<'_>| match it.pod.filter(|_| !it.was_rejected) {
            // A pod that has lived through the reboot is a sibling. Without a boot pass that proves
            // nothing, since the rejection may be many boots old.
            Some(pod) => {
                it.created > rejected.created && !(pod.has_restarts && self.ledger.wants_boot_pass)
            }
            // Without the time of the rejection, assume that one replica was rejected again and again.
            None => rejected.rejected_at.is_none() && it.order() > rejected.order(),
        };
        candidates
            .filter(|it| !self.taken.contains(it.uid) && (is_certain(it) || is_likely(it)))
            .min_by_key(|it| (!is_certain(it), it.order()))
    }

    /// Whether the pod has come to this node since the owner's last round of deletions began.
    fn is_new(&self, owner: &str, candidate: &Candidate<'_>) -> bool {
        let record = self.ledger.owners.get(owner);
        candidate.pod.is_some() && record.is_none_or(|it| !it.original_pods.contains(candidate.uid))
    }

    /// Any of the owner's pods on other nodes may be the replacement, so one that is not Ready is chosen first.
    fn find_remote(&self, deletion: &Deletion) -> Option<Candidate<'a>> {
        let owner = deletion.owner.as_ref().filter(|owner| owner.kind != "DaemonSet")?;
        let local = self.local.get(owner.uid.as_str()).map_or(&[][..], Vec::as_slice);
        let is_remote = |pod: &Pod| !local.iter().any(|it| it.uid == pod.uid);
        (self.cluster.pods.get(&owner.uid)?.iter())
            .filter(|pod| pod.is_active() && is_remote(pod) && !self.taken.contains(&pod.uid))
            .min_by_key(|pod| pod.ready)
            .map(Candidate::present)
    }
}
