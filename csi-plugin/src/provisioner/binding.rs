//! Telling whether a PV is older or newer than what its volume's record knows.
//!
//! A restored etcd brings back PVs as they once were, and one of those may ask for the deletion of
//! data that was written since. Nothing in Kubernetes shows a restore: resource versions may have
//! been bumped, and dates cannot be trusted. So the record counts the changes that bear on deletion,
//! and the count is copied to the PV as an annotation. A restore takes the PV's count back, and
//! leaves the record's.

use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume};
use kube::{Resource, ResourceExt};

use super::objects;
use crate::pool::{Claim, History, Record, VolumeId};

/// `COUNT@UID`. With the PV's UID in it, a copy in another PV's manifest means nothing.
pub const REVISION: &str = "relight.dev/revision";
/// Keeps the record well within its size limit. A PV that was forgotten counts as a new one.
const MOST_FORMER_PVS: usize = 100;

/// What other objects add to the meaning of a PV.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context {
    /// A second PV names the same volume.
    pub has_twin: bool,
    /// The PV's claim is Terminating, or has gone.
    pub is_claim_deleted: bool,
}

/// What one PV says about its volume.
#[derive(Clone, Debug)]
pub struct Binding {
    pub id: VolumeId,
    /// With the version that was judged, so that acting can insist on it.
    pub pv: ObjectReference,
    pub context: Context,
    pub is_bound: bool,
    /// Its node affinity is ours. We may neither annotate nor delete any other PV.
    pub is_tied: bool,
    claim: Option<Claim>,
    has_policy_delete: bool,
    is_released: bool,
    revision: u64,
}

/// A PV, compared with its volume's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Age {
    Same,
    Newer,
    Older,
    /// It is not the volume's PV, and has done nothing to become that.
    Unknown,
}

impl Binding {
    pub fn of(pv: &PersistentVolume, node: &str, context: Context) -> Option<Self> {
        let is_tied = objects::handle(pv, node).is_some();
        let revision = pv.annotations().get(REVISION).and_then(|value| value.split_once('@'));
        let revision = revision.filter(|(_, uid)| pv.metadata.uid.as_deref() == Some(uid));
        Some(Self {
            id: objects::possible_handle(pv, node)?,
            pv: ObjectReference { resource_version: pv.resource_version(), ..pv.object_ref(&()) },
            context,
            is_bound: objects::phase(pv) == "Bound",
            is_tied,
            claim: objects::owner(pv),
            has_policy_delete: is_tied && objects::has_policy_delete(pv),
            is_released: objects::phase(pv) == "Released" || context.is_claim_deleted,
            revision: revision.and_then(|(count, _)| count.parse().ok()).unwrap_or(0),
        })
    }

    pub fn name(&self) -> &str {
        self.pv.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.pv.uid.as_deref().unwrap_or_default()
    }

    pub fn age(&self, record: &Record) -> Age {
        let history = &record.history;
        let has_same_claim = claim_uid(&self.claim) == claim_uid(&record.claim);
        // Whether it would have the data deleted sooner than the record says.
        let is_nearer_deletion =
            self.has_policy_delete && (history.retained || (self.is_released && !history.released));

        if self.revision > record.revision() {
            // A person has accepted it, or the pool is what was restored.
            Age::Newer
        } else if record.pv_uid == self.pv.uid {
            let is_behind = self.is_tied && self.revision < record.revision();
            if is_behind && (!has_same_claim || is_nearer_deletion) {
                Age::Older
            } else if has_same_claim
                && (history.retained, history.released) == (self.retains(), self.is_released)
            {
                Age::Same
            } else {
                Age::Newer
            }
        } else if history.former_pv_uids.iter().any(|uid| uid == self.uid()) {
            Age::Older
        } else if !self.is_bound || self.context.has_twin {
            Age::Unknown
        } else if record.pv_uid.is_none()
            || !self.has_policy_delete
            || (has_same_claim && !is_nearer_deletion)
        {
            Age::Newer
        } else {
            Age::Older
        }
    }

    /// The record of a volume that gets its first PV. There is no earlier state, so nothing is counted.
    pub fn first_record(&self, old: &Record) -> Record {
        let history = History { retained: self.retains(), ..old.history.clone() };
        Record { pv_uid: self.pv.uid.clone(), provisional: false, history, ..old.clone() }
    }

    /// The record with this PV's state in it, for a PV that is [`Age::Newer`].
    pub fn next_record(&self, old: &Record) -> Record {
        let mut former_pv_uids = old.history.former_pv_uids.clone();
        former_pv_uids.extend(old.pv_uid.clone());
        former_pv_uids.retain(|uid| uid != self.uid());
        former_pv_uids.drain(..former_pv_uids.len().saturating_sub(MOST_FORMER_PVS));
        // A volume that has no claim keeps the last one's name, for `status` and `recover`.
        let last_claim = || old.claim.clone().map(|claim| Claim { uid: String::new(), ..claim });
        Record {
            claim: self.claim.clone().or_else(last_claim),
            pv_uid: self.pv.uid.clone(),
            provisional: false,
            history: History {
                revision: old.revision().max(self.revision).saturating_add(1),
                retained: self.retains(),
                released: self.is_released,
                former_pv_uids,
            },
            ..old.clone()
        }
    }

    /// The annotation that the PV lacks, if it is the record's own.
    pub fn missing_annotation(&self, record: &Record) -> Option<String> {
        (self.is_tied && record.pv_uid == self.pv.uid && self.revision != record.revision())
            .then(|| self.annotation(record.revision()))
    }

    /// What is wrong between this PV and its volume, and the way out. `None` is a volume that the
    /// node does not have.
    pub fn problem(&self, record: Option<&Record>) -> Option<String> {
        match record {
            None if self.is_bound && self.is_tied => Some(self.explain_missing()),
            Some(record) if self.age(record) == Age::Older => Some(self.explain_older(record)),
            _ => None,
        }
    }

    fn explain_missing(&self) -> String {
        let (id, claim) = (&self.id, claim_name(&self.claim));
        format!(
            "it is bound to the claim {claim}, but the volume {id} is not in the pool, so no pod can \
             mount it. Mount the disk that has it, or restore live/{id} in the pool from a backup. \
             If the data is gone for good, delete the claim"
        )
    }

    fn explain_older(&self, record: &Record) -> String {
        let (id, name, claim) = (&self.id, self.name(), claim_name(&record.claim));
        let policy = if record.history.retained { "Retain" } else { "Delete" };
        let accepted = self.annotation(record.revision().saturating_add(1));
        format!(
            "it is older than its volume, as after a restore of etcd, so the data stays. {id} was \
             last used by the claim {claim}, with policy {policy}. Set the PV's policy to Retain to \
             keep the data, or to Delete to let it go with the PV's claim. Then accept the PV: \
             kubectl annotate --overwrite pv {name} {REVISION}={accepted}"
        )
    }

    fn annotation(&self, revision: u64) -> String {
        format!("{revision}@{}", self.uid())
    }

    fn retains(&self) -> bool {
        !self.has_policy_delete || self.context.has_twin
    }
}

fn claim_uid(claim: &Option<Claim>) -> &str {
    claim.as_ref().map_or("", |claim| &claim.uid)
}

fn claim_name(claim: &Option<Claim>) -> String {
    claim.as_ref().map_or("(unknown)".into(), |claim| format!("{}/{}", claim.namespace, claim.name))
}
