//! Keeps a volume whose PV was lost for its claim, until that claim is applied again.

use common::api;
use common::problem::Problem;
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume};
use kube::ResourceExt;
use kube::api::{DeleteParams, PostParams, Preconditions};

use super::executor::{Executor, ignore_not_found};
use super::lost::PvStates;
use super::objects;
use crate::code::Code;
use crate::error::{Error, Result};
use crate::pool::{Claim, Pool, Pools, VolumeId};

/// An annotation on a PV that was made again. It has the UID of the namespace of the PV's claim.
const NAMESPACE_UID: &str = "relight.dev/namespace-uid";

/// A PV that was made again, and still waits for its claim.
#[derive(Debug)]
pub struct Reservation {
    pub pv: ObjectReference,
    pub namespace: String,
    pub namespace_uid: String,
}

impl Reservation {
    pub fn of(pv: &PersistentVolume) -> Option<Self> {
        let namespace_uid = pv.annotations().get(NAMESPACE_UID)?.clone();
        let claim = objects::claim_of(pv).filter(|it| it.uid.as_deref().is_none_or(str::is_empty));
        let namespace =
            claim.filter(|_| pv.metadata.deletion_timestamp.is_none())?.namespace.clone()?;
        Some(Self { pv: objects::reference(pv), namespace, namespace_uid })
    }
}

impl Executor<'_> {
    /// The policy is Retain, so that nothing that follows from the restore can delete the data.
    pub(super) async fn make_pv_again(self, id: &VolumeId) -> anyhow::Result<()> {
        let read = |pool: &Pool, id: &VolumeId| Ok((pool.get(id)?, pool.id));
        let (volume, pool) = self.driver.change(id, read).await?;
        let (Some(claim), Some(tracking)) = (&volume.record.claim, &volume.record.tracking) else {
            return Ok(());
        };
        // The new claim will have a UID of its own, so the PV is reserved by name.
        let claim = Claim { uid: String::new(), ..claim.clone() };
        let pv = objects::persistent_volume(&volume, &claim, "Retain", pool, self.driver.node());
        let mut pv: PersistentVolume = serde_json::from_value(pv)?;
        pv.annotations_mut().insert(NAMESPACE_UID.into(), tracking.namespace_uid.clone());
        api::request(self.volumes().await?.create(&PostParams::default(), &pv)).await?;

        let message = format!(
            "A restore of etcd had lost the PV {id}. It was made again with policy Retain, and waits for the claim {}/{}.",
            claim.namespace, claim.name
        );
        let repair = Problem::repaired(Code::PvRestored, id, message);
        self.driver.reporter().repaired("restore", "lost-pv", repair);
        Ok(())
    }

    /// Deletes the PV, and not its data, once its namespace is deleted. Kubernetes would bind it in
    /// any later namespace of that name.
    pub(super) async fn check_reservation(self, reservation: &Reservation) -> anyhow::Result<()> {
        let Reservation { pv, namespace, namespace_uid } = reservation;
        if self.namespace_uid(namespace).await?.as_ref() == Some(namespace_uid) {
            return Ok(());
        }
        let (uid, resource_version) = (pv.uid.clone(), pv.resource_version.clone());
        let unchanged =
            DeleteParams::default().preconditions(Preconditions { uid, resource_version });
        let name = pv.name.as_deref().unwrap_or_default();
        ignore_not_found(api::request(self.volumes().await?.delete(name, &unchanged)).await)?;
        let message =
            format!("deleted the PV {name} and kept its data: the namespace {namespace} has gone");
        self.driver.reporter().changed("withdraw", "namespace-deleted", name, message);
        Ok(())
    }

    /// Fails while a volume with no PV is tracked for a claim of this name. That lasts until
    /// [`Self::track_volumes`] has made the PV again, or has found that it must not.
    pub(super) async fn check_no_volume_is_lost(self, new: &Claim, pvs: &PvStates) -> Result<()> {
        let (new, pvs) = (new.clone(), PvStates::clone(pvs));
        let check = move |pools: &Pools| {
            let without_pv = pools.ids()?.into_iter().filter(|id| !pvs.contains_key(id));
            let is_namesake = |old: &Claim| old.namespace == new.namespace && old.name == new.name;
            let lost = without_pv.filter_map(|id| pools.find(&id).ok()?).find(|volume| {
                volume.record.tracking.is_some()
                    && volume.record.claim.as_ref().is_some_and(is_namesake)
            });
            lost.map_or(Ok(()), |volume| {
                Err(Error::Blocked(format!(
                    "the volume {} may hold its data, so it waits until the daemon has checked for a restore of etcd",
                    volume.id
                )))
            })
        };
        self.driver.read(check).await
    }
}
