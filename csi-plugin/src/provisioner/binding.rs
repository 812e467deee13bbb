//! Telling whether a PV is older or newer than what its volume's record knows.
//!
//! A restored etcd brings back PVs as they once were, and one of those may ask for the deletion of
//! data that was written since. Nothing in Kubernetes shows a restore: resource versions may have
//! been bumped, and dates cannot be trusted. So the record counts the changes that bear on deletion,
//! and the count is copied to the PV as an annotation. A restore takes the PV's count back, and
//! leaves the record's.

use common::problem::Problem;
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume};
use kube::ResourceExt;

use super::objects;
use crate::code::Code;
use crate::pool::{Claim, History, Record, VolumeId};

/// The annotation's value is `COUNT@UID`. The UID makes it void if the manifest is copied to another
/// PV.
pub const REVISION: &str = "relight.dev/revision";
/// This keeps the record well within its size limit. A PV that has dropped off the list counts as a
/// new one.
const MAX_FORMER_PVS: usize = 100;

/// Facts about a PV that come from other objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RelatedFacts {
    /// A second PV names the same volume.
    pub has_duplicate: bool,
    /// The PV's claim is Terminating, or has gone.
    pub is_claim_deleted: bool,
}

/// What one PV says about its volume.
#[derive(Clone, Debug)]
pub struct Binding {
    pub id: VolumeId,
    /// This includes the resource version that the decision was based on.
    pub pv: ObjectReference,
    pub related: RelatedFacts,
    pub is_bound: bool,
    /// The PV's node affinity names this node alone. The credential can annotate or delete no other
    /// PV.
    pub is_local: bool,
    claim: Option<Claim>,
    has_policy_delete: bool,
    is_released: bool,
    revision: u64,
}

/// A PV, compared with its volume's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PvAge {
    Same,
    Newer,
    Older,
    /// It is not the volume's recorded PV, and it is unbound or has a duplicate.
    Unknown,
}

impl Binding {
    pub fn of(pv: &PersistentVolume, node: &str, related: RelatedFacts) -> Option<Self> {
        let is_local = objects::handle(pv, node).is_some();
        let revision = pv.annotations().get(REVISION).and_then(|value| value.split_once('@'));
        let revision = revision.filter(|(_, uid)| pv.metadata.uid.as_deref() == Some(uid));
        Some(Self {
            id: objects::possible_handle(pv, node)?,
            pv: objects::reference(pv),
            related,
            is_bound: objects::phase(pv) == "Bound",
            is_local,
            claim: objects::owner(pv),
            has_policy_delete: is_local && objects::has_policy_delete(pv),
            is_released: objects::phase(pv) == "Released" || related.is_claim_deleted,
            revision: revision.and_then(|(count, _)| count.parse().ok()).unwrap_or(0),
        })
    }

    pub fn name(&self) -> &str {
        self.pv.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.pv.uid.as_deref().unwrap_or_default()
    }

    /// The binding of a new volume's PV, if that names volume `id` and this node alone.
    pub fn first(pv: &PersistentVolume, node: &str, id: &VolumeId) -> Option<Self> {
        Self::of(pv, node, RelatedFacts::default()).filter(|it| it.is_local && it.id == *id)
    }

    /// Compares this PV with what the record last saw.
    pub fn age(&self, record: &Record) -> PvAge {
        if self.revision > record.revision() {
            // An operator has accepted the PV, or it is the pool that was restored from a backup.
            PvAge::Newer
        } else if self.is_refused_by_mark(record) {
            PvAge::Older
        } else if record.pv_uid == self.pv.uid {
            self.age_of_recorded_pv(record)
        } else {
            self.age_of_other_pv(record)
        }
    }

    /// For the PV that the record names. A lower revision alone is harmless, because the annotation is
    /// written after the record. It counts only if the PV would also put the data at risk.
    fn age_of_recorded_pv(&self, record: &Record) -> PvAge {
        let is_behind = self.is_local && self.revision < record.revision();
        let is_unchanged = self.has_same_claim(record)
            && record.history.retained == self.retains()
            && record.history.released == self.is_released;
        if is_behind && self.puts_data_at_risk(record) {
            PvAge::Older
        } else if is_unchanged {
            PvAge::Same
        } else {
            PvAge::Newer
        }
    }

    /// For any other PV. It can become the volume's PV once it is bound and is the only one.
    fn age_of_other_pv(&self, record: &Record) -> PvAge {
        let is_first_pv = record.pv_uid.is_none();
        if record.history.former_pv_uids.iter().any(|uid| uid == self.uid()) {
            PvAge::Older
        } else if !self.is_bound || self.related.has_duplicate {
            PvAge::Unknown
        } else if !is_first_pv && self.has_policy_delete && self.puts_data_at_risk(record) {
            PvAge::Older
        } else {
            PvAge::Newer
        }
    }

    /// Whether it names another claim than the record, or would have the data deleted sooner.
    fn puts_data_at_risk(&self, record: &Record) -> bool {
        let is_newly_released = self.is_released && !record.history.released;
        let deletes_sooner =
            self.has_policy_delete && (record.history.retained || is_newly_released);
        !self.has_same_claim(record) || deletes_sooner
    }

    fn has_same_claim(&self, record: &Record) -> bool {
        claim_uid(&self.claim) == claim_uid(&record.claim)
    }

    fn has_same_pv_and_claim(&self, record: &Record) -> bool {
        record.pv_uid == self.pv.uid && self.has_same_claim(record)
    }

    /// Whether the PV has a change that a restore must not take back: a new claim, a new PV, or Retain.
    pub fn protects_more_than(&self, record: &Record) -> bool {
        self.has_new_owner_or_retain(record) && record.pv_uid.is_some() && !self.is_released
    }

    fn has_new_owner_or_retain(&self, record: &Record) -> bool {
        !self.has_same_pv_and_claim(record) || (self.retains() && !record.history.retained)
    }

    /// Whether the record has the claim as deleted and the cluster does not, as after a restore.
    pub fn undoes_release(&self, record: &Record) -> bool {
        record.history.released && !self.is_released
    }

    /// Whether the record already has the PV's revision, its UID, its claim and any Retain.
    pub fn is_known_to(&self, record: &Record) -> bool {
        self.revision == record.revision() && !self.has_new_owner_or_retain(record)
    }

    /// A marked record may lack the volume's latest claim, so the revisions alone prove nothing.
    fn is_refused_by_mark(&self, record: &Record) -> bool {
        let asks_for_deletion = self.has_policy_delete && self.is_released;
        // The daemon has seen a change, and this PV does not have it.
        let is_rolled_back = !self.retains() && self.has_same_pv_and_claim(record);
        (record.has_unseen_use && asks_for_deletion)
            || (record.has_unrecorded_change && (asks_for_deletion || is_rolled_back))
    }

    /// The record of a volume that gets its first PV. There is no earlier state, so the revision
    /// stays as it is.
    pub fn first_record(&self, old: &Record) -> Record {
        let history = History { retained: self.retains(), ..old.history.clone() };
        Record { pv_uid: self.pv.uid.clone(), provisional: false, history, ..old.clone() }
    }

    /// The record with this PV's state in it, for a PV that is [`PvAge::Newer`].
    pub fn next_record(&self, old: &Record) -> Record {
        let mut former_pv_uids = old.history.former_pv_uids.clone();
        former_pv_uids.extend(old.pv_uid.clone());
        former_pv_uids.retain(|uid| uid != self.uid());
        former_pv_uids.drain(..former_pv_uids.len().saturating_sub(MAX_FORMER_PVS));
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
            // A new claim may be in another namespace, and a deleted one must not be bound again.
            tracking: old
                .tracking
                .clone()
                .filter(|_| self.has_same_claim(old) && !self.is_released),
            ..old.clone()
        }
    }

    /// The annotation that the PV needs, if it is the record's PV and its own is out of date.
    pub fn missing_annotation(&self, record: &Record) -> Option<String> {
        (self.is_local && record.pv_uid == self.pv.uid && self.revision != record.revision())
            .then(|| self.annotation(record.revision()))
    }

    /// The mismatch between this PV and its volume, if any. `record` is `None` if the node does not
    /// have the volume.
    pub fn problem(&self, record: Option<&Record>) -> Option<Problem> {
        match record {
            None if self.is_bound && self.is_local => Some(self.explain_missing()),
            Some(record) if self.age(record) == PvAge::Older => Some(self.explain_older(record)),
            _ => None,
        }
    }

    fn explain_missing(&self) -> Problem {
        let (id, name, claim) = (&self.id, self.name(), claim_name(&self.claim));
        let setting = id
            .pool()
            .map(|pool| format!("Check that RELIGHT_NAMED_POOLS has {pool}. "))
            .unwrap_or_default();
        Problem::error(
            Code::VolumeMissing,
            name,
            format!(
                "The PV {name} is bound to the claim {claim}, but the volume {id} is not in the pool, so no pod can mount it."
            ),
            format!(
                "{setting}If `csi-plugin deleted` lists it, run `csi-plugin recover {id} >/dev/null`. Otherwise mount the disk that has it, or restore live/{id} in the pool from a backup. If the data is gone for good, delete the claim."
            ),
        )
    }

    fn explain_older(&self, record: &Record) -> Problem {
        let (id, name, claim) = (&self.id, self.name(), claim_name(&record.claim));
        let policy = if record.history.retained { "Retain" } else { "Delete" };
        let accepted = self.annotation(record.revision().saturating_add(1));
        let (verb, since) = if record.has_unseen_use || record.has_unrecorded_change {
            ("may be", " The daemon could not record what has happened to it since.")
        } else {
            ("is", "")
        };
        let message = format!(
            "The PV {name} {verb} older than its volume, as after a restore of etcd, so it deletes \
             nothing. {id} was last used by the claim {claim}, with policy {policy}.{since}"
        );
        let accept = format!("kubectl annotate --overwrite pv {name} {REVISION}={accepted}");
        let is_for_other_claim = self.is_released || claim_name(&self.claim) != claim;
        let (remedy, command) = if is_for_other_claim
            && record.tracking.as_ref().is_some_and(|it| it.held)
        {
            let remedy = format!(
                "The command gives the volume back to {claim}. To keep the PV as it is instead, and give that claim an empty volume, choose the PV's policy and run `{accept}`."
            );
            (remedy, format!("csi-plugin recover {id} | kubectl apply -f -"))
        } else {
            let remedy = "Set the PV's policy to Retain to keep the data, or to Delete to let it go with the PV's claim. Then accept the PV.";
            (remedy.into(), accept)
        };
        Problem::error(Code::PvOutdated, name, message, remedy).with_command(command)
    }

    fn annotation(&self, revision: u64) -> String {
        format!("{revision}@{}", self.uid())
    }

    fn retains(&self) -> bool {
        !self.has_policy_delete || self.related.has_duplicate
    }
}

fn claim_uid(claim: &Option<Claim>) -> &str {
    claim.as_ref().map_or("", |claim| &claim.uid)
}

fn claim_name(claim: &Option<Claim>) -> String {
    claim.as_ref().map_or("(unknown)".into(), |claim| format!("{}/{}", claim.namespace, claim.name))
}
