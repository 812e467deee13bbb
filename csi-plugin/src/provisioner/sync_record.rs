//! Keeps a volume's record up to date with its PV. [`super::binding`] has the rules.

use serde_json::json;

use super::binding::{Binding, PvAge, REVISION, RelatedFacts};
use super::executor::Executor;
use super::objects::{self, DELETION};
use crate::error::Result;
use crate::names::FINALIZER;
use crate::pool::{Mark, Pool, VolumeId};

impl Executor<'_> {
    /// Fails if the PV is older than its volume, or is bound and has none.
    pub(super) async fn sync_record(self, seen: &Binding) -> anyhow::Result<()> {
        let binding = seen.clone();
        if !self.driver.change(&seen.id, move |pool, id| mark_changes(pool, id, &binding)).await? {
            return Ok(());
        }
        // Read the PV and its claim again, because the watches may lag, and the record must only move
        // forward.
        let Some(pv) = self.reread_pv(seen).await? else { return Ok(()) };
        let mut related = RelatedFacts { is_claim_deleted: false, ..seen.related };
        if let Some(owner) = objects::owner(&pv) {
            let claim = self.get_claim(&owner.namespace, &owner.name).await?;
            related.is_claim_deleted = claim.is_none_or(|claim| {
                claim.metadata.uid != Some(owner.uid) || claim.metadata.deletion_timestamp.is_some()
            });
        }
        let Some(binding) = Binding::of(&pv, self.driver.node(), related) else { return Ok(()) };
        // The record comes first: if the annotation is lost, the PV looks too old and the data stays.
        let annotation =
            self.driver.change(&seen.id, move |pool, id| save_changes(pool, id, &binding));
        if let Some(annotation) = annotation.await? {
            // The policy may have been Retain so far. Without the finalizer, a PV that is deleted
            // before its claim would leave the data behind.
            let needs_finalizer =
                objects::has_policy_delete(&pv) && pv.metadata.deletion_timestamp.is_none();
            let metadata = json!({
                "uid": seen.uid(),
                "annotations": {REVISION: annotation, DELETION: null},
                // A strategic patch adds these to the list.
                "finalizers": if needs_finalizer { vec![FINALIZER] } else { vec![] },
            });
            self.patch_metadata(seen.name(), metadata).await?;
        }
        Ok(())
    }

    /// Saves the volume's first PV in its record. From then on, the volume cannot be discarded as unused.
    pub(super) async fn save_first_pv(self, binding: Binding) -> Result<()> {
        let id = binding.id.clone();
        let note = move |pool: &Pool, id: &VolumeId| match pool.find(id)? {
            Some(volume) if volume.record.pv_uid.is_none() => {
                Ok(volume.folder.save(&binding.first_record(&volume.record))?)
            }
            _ => Ok(()),
        };
        self.driver.change(&id, note).await
    }
}

/// Returns whether there is anything to write or to report.
///
/// A change that protects the data is marked first. The steps that save it need the API server and
/// free space, and a pod can use the volume while they fail.
fn mark_changes(pool: &Pool, id: &VolumeId, binding: &Binding) -> Result<bool> {
    let Some(volume) = pool.find(id)? else { return Ok(binding.problem(None).is_some()) };
    let (record, age) = (&volume.record, binding.age(&volume.record));
    if age == PvAge::Newer && binding.protects_more_than(record) {
        volume.folder.set_mark(Mark::UnrecordedChange, true)?;
    }
    Ok(match age {
        PvAge::Newer | PvAge::Older => true,
        PvAge::Same => record.has_unseen_use || binding.missing_annotation(record).is_some(),
        PvAge::Unknown => false,
    })
}

/// Saves what is new about the PV, and returns the annotation that the PV then needs.
fn save_changes(pool: &Pool, id: &VolumeId, binding: &Binding) -> Result<Option<String>> {
    let volume = pool.find(id)?;
    if volume.is_none() {
        pool.check_others_are_available()?;
    }
    if let Some(problem) = binding.problem(volume.as_ref().map(|volume| &volume.record)) {
        return Err(problem.into());
    }
    let Some(mut volume) = volume else { return Ok(None) };
    let age = binding.age(&volume.record);
    if age == PvAge::Newer {
        // A pod can use the volume again, even if the pool is too full for the record. The watches
        // cannot tell this: to them, a claim that has just gone looks like one that is not deleted.
        if binding.undoes_release(&volume.record) {
            volume.folder.set_mark(Mark::UnseenUse, true)?;
        }
        volume.record = binding.next_record(&volume.record);
        volume.folder.save(&volume.record)?;
        volume.folder.set_mark(Mark::UnrecordedChange, false)?;
    }
    if age != PvAge::Unknown {
        volume.folder.set_mark(Mark::UnseenUse, false)?;
    }
    Ok(binding.missing_annotation(&volume.record))
}
