//! Keeping a volume's record in step with its PV. [`super::binding`] has the rules.

use common::api;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::act::Executor;
use super::binding::{Age, Binding, Context, REVISION};
use super::objects::{self, DELETION};
use crate::error::{Error, Result};
use crate::names::FINALIZER;
use crate::pool::{Pool, VolumeId};

impl Executor<'_> {
    /// Fails if the PV is older than its volume, or is bound and has none.
    pub(super) async fn adopt(self, seen: &Binding) -> anyhow::Result<()> {
        let binding = seen.clone();
        let in_step = self.driver.change(&seen.id, move |pool, id| is_in_step(pool, id, &binding));
        if in_step.await? {
            return Ok(());
        }
        // The watches may lag, also behind each other, and the record must only move forward.
        let Some(pv) = self.fresh(&seen.pv).await? else { return Ok(()) };
        let mut context = Context { is_claim_deleted: false, ..seen.context };
        if let Some(owner) = objects::owner(&pv) {
            let claims = self.claims(&owner.namespace).await?;
            let claim = api::request(claims.get_opt(&owner.name)).await?;
            context.is_claim_deleted = claim.is_none_or(|claim| {
                claim.metadata.uid != Some(owner.uid) || claim.metadata.deletion_timestamp.is_some()
            });
        }
        let Some(binding) = Binding::of(&pv, self.driver.node(), context) else { return Ok(()) };
        // The record comes first: if the annotation is lost, the PV looks too old and the data stays.
        let annotation = self.driver.change(&seen.id, move |pool, id| record(pool, id, &binding));
        if let Some(annotation) = annotation.await? {
            // The policy may have been Retain so far. Without the finalizer, a PV that is deleted
            // before its claim would leave the data behind.
            let pin = objects::has_policy_delete(&pv) && pv.metadata.deletion_timestamp.is_none();
            let metadata = json!({
                "uid": seen.uid(),
                "annotations": {REVISION: annotation, DELETION: null},
                // A strategic patch adds these to the list.
                "finalizers": if pin { vec![FINALIZER] } else { vec![] },
            });
            self.patch_metadata(seen.name(), metadata).await?;
        }
        Ok(())
    }

    /// Ends the time in which the volume may be discarded as never used.
    pub(super) async fn adopt_first(self, binding: Binding) -> Result<()> {
        let id = binding.id.clone();
        let note = move |pool: &Pool, id: &VolumeId| match pool.find(id)? {
            Some(volume) if volume.record.pv_uid.is_none() => {
                Ok(volume.folder.save(&binding.first_record(&volume.record))?)
            }
            _ => Ok(()),
        };
        self.driver.change(&id, note).await
    }

    pub(super) async fn patch_metadata(self, pv: &str, metadata: Value) -> Result<(), api::Error> {
        let (volumes, patch) = (self.volumes().await?, json!({"metadata": metadata}));
        api::request(volumes.patch(pv, &PatchParams::default(), &Patch::Strategic(patch)))
            .await
            .map(drop)
    }
}

/// Whether there is nothing to write and nothing to report.
fn is_in_step(pool: &Pool, id: &VolumeId, binding: &Binding) -> Result<bool> {
    Ok(match pool.find(id)? {
        None => binding.problem(None).is_none(),
        Some(volume) => {
            matches!(binding.age(&volume.record), Age::Same | Age::Unknown)
                && binding.missing_annotation(&volume.record).is_none()
        }
    })
}

/// Saves what is new about the PV, and returns the annotation that it then lacks.
fn record(pool: &Pool, id: &VolumeId, binding: &Binding) -> Result<Option<String>> {
    let volume = pool.find(id)?;
    if volume.is_none() {
        pool.check_others_are_available()?;
    }
    if let Some(problem) = binding.problem(volume.as_ref().map(|volume| &volume.record)) {
        return Err(Error::Blocked(problem));
    }
    let Some(mut volume) = volume else { return Ok(None) };
    if binding.age(&volume.record) == Age::Newer {
        volume.record = binding.next_record(&volume.record);
        volume.folder.save(&volume.record)?;
    }
    Ok(binding.missing_annotation(&volume.record))
}
