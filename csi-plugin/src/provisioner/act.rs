//! Carrying out the tasks that add something. Those that remove are in [`super::reclaim`].

use anyhow::{Context, ensure};
use common::api::{self, Credential};
use common::text;
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::CSIStorageCapacity;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::objects::{self, SELECTED_NODE};
use super::task::{Task, name_of};
use crate::driver::Driver;
use crate::error::Error;
use crate::names::{DRIVER, NAMESPACE, TOPOLOGY_KEY};
use crate::pool::{Claim, Pool, Record, VolumeId};
use crate::quantity;
use crate::volume::create::{self, Order};
use crate::volume::grow;
use crate::volume::wish::SizeRange;

#[derive(Clone, Copy)]
pub struct Hands<'a> {
    pub driver: &'a Driver,
    pub credential: &'a Credential,
}

impl Hands<'_> {
    /// A failure is also written on the object, where its owner will look.
    pub async fn carry_out(self, task: &Task) -> anyhow::Result<()> {
        let (result, object, reason) = match task {
            Task::Provision { claim, order, policy } => {
                (self.provision(claim, order, policy).await, claim, "ProvisioningFailed")
            }
            Task::Grow { claim, pv, id, size } => {
                (self.grow(claim, pv, id, *size).await, claim, "VolumeResizeFailed")
            }
            Task::Reclaim(pv) => (self.reclaim(pv).await, pv, "VolumeFailedDelete"),
            Task::Adopt { id, pv_uid, claim } => {
                return Ok(self.adopt(id, Some(pv_uid.clone()), claim.clone()).await?);
            }
            Task::Unpin(pv) => return self.unpin(pv).await,
            Task::Settle(id, claim) => return self.settle(id, claim).await,
            Task::Advertise { class, class_uid, bytes } => {
                return self.advertise(class, class_uid, *bytes).await;
            }
            Task::Refuse { object, reason, why } => {
                if self.warn(object, reason, why).await? {
                    tracing::warn!("{} waits: {why}", name_of(object));
                }
                return Ok(());
            }
        };
        // A conflict is settled by the retry, and an API server that is away takes no event.
        let worth_telling = |error: &&anyhow::Error| {
            error
                .downcast_ref::<api::Error>()
                .is_none_or(|error| error.code().is_some_and(|code| code != 409))
        };
        if let Some(error) = result.as_ref().err().filter(worth_telling) {
            // The failure itself is what gets logged and retried.
            let _ =
                self.warn(object, reason, &format!("node {}: {error:#}", self.driver.node())).await;
        }
        result
    }

    /// The volume comes first, so that there is never a PV without data.
    async fn provision(
        self,
        claim: &ObjectReference,
        order: &Order,
        policy: &str,
    ) -> anyhow::Result<()> {
        let (id, owner, node) = (
            VolumeId::for_name(&order.name),
            order.claim.clone().unwrap_or_default(),
            self.driver.node(),
        );
        let order = order.clone();
        let made = self
            .driver
            .change(&id, move |pool, id| Ok((create::create(pool, id, &order)?, pool.id)))
            .await;
        if let Err(Error::NoRoom(_)) = made {
            let retreat = json!({"metadata": {"resourceVersion": claim.resource_version, "annotations": {SELECTED_NODE: null}}});
            api::request(self.claims(&owner.namespace).await?.patch(
                &owner.name,
                &PatchParams::default(),
                &Patch::Merge(retreat),
            ))
            .await
            .context("it does not fit, and cannot be handed back to the scheduler")?;
        }
        let (volume, pool) = made?;

        let volumes = self.volumes().await?;
        let pv = serde_json::from_value(objects::persistent_volume(
            &volume, &owner, policy, pool, node,
        ))?;
        let pv = match api::request(volumes.create(&PostParams::default(), &pv)).await {
            Err(error) if error.code() == Some(409) => {
                api::request(volumes.get(id.as_str())).await?
            }
            result => result?,
        };
        ensure!(
            objects::handle(&pv, node).as_ref() == Some(&id),
            "the PV {id} exists, and is not this node's"
        );
        self.adopt(&id, pv.uid(), owner).await?;
        let size = quantity::exact(volume.record.capacity_bytes);
        let message = format!("made {id} on node {node}: {size}, {}", volume.record.backend.name());
        let _ = self.event(claim, "Normal", "ProvisioningSucceeded", &message).await;
        Ok(())
    }

    /// Notes in the volume's record which PV and claim it has.
    pub(super) async fn adopt(
        self,
        id: &VolumeId,
        pv_uid: Option<String>,
        claim: Claim,
    ) -> Result<(), Error> {
        let note = move |pool: &Pool, id: &VolumeId| {
            let Some(volume) = pool.find(id)? else { return Ok(()) };
            let record =
                Record { pv_uid, claim: Some(claim), provisional: false, ..volume.record.clone() };
            Ok(if record == volume.record { Ok(()) } else { volume.folder.save(&record) }?)
        };
        self.driver.change(id, note).await
    }

    /// The filesystem grows here too, so the kubelet has nothing left to do and no pod has to restart.
    async fn grow(
        self,
        claim: &ObjectReference,
        pv: &str,
        id: &VolumeId,
        size: u64,
    ) -> anyhow::Result<()> {
        let size = self
            .driver
            .change(id, move |pool, id| grow::grow(pool, id, SizeRange::at_least(size)))
            .await?;
        let (size, options) = (quantity::exact(size), PatchParams::default());
        let capacity = json!({"capacity": {"storage": size}});
        api::request(self.volumes().await?.patch(
            pv,
            &options,
            &Patch::Merge(json!({"spec": capacity})),
        ))
        .await?;

        let claims = self.claims(claim.namespace.as_deref().unwrap_or_default()).await?;
        let status = Patch::Merge(json!({"metadata": {"uid": claim.uid}, "status": capacity}));
        api::request(claims.patch_status(
            claim.name.as_deref().unwrap_or_default(),
            &options,
            &status,
        ))
        .await?;
        let _ = self
            .event(claim, "Normal", "VolumeResizeSuccessful", &format!("grew {id} to {size}"))
            .await;
        Ok(())
    }

    async fn advertise(self, class: &str, class_uid: &str, bytes: u64) -> anyhow::Result<()> {
        let node = self.driver.node();
        let name = format!("{node}.{class_uid}");
        let capacity = json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSIStorageCapacity",
            "metadata": {
                "name": name,
                "labels": {TOPOLOGY_KEY: node},
                // So that it goes when its class does.
                "ownerReferences": [{"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "name": class, "uid": class_uid}],
            },
            "storageClassName": class,
            "nodeTopology": {"matchLabels": {TOPOLOGY_KEY: node}},
            "capacity": quantity::exact(bytes),
        });
        let capacities =
            Api::<CSIStorageCapacity>::namespaced(self.credential.client().await?, NAMESPACE);
        api::request(capacities.patch(
            &name,
            &PatchParams::apply(DRIVER).force(),
            &Patch::Apply(capacity),
        ))
        .await?;
        tracing::debug!("class {class} has room for {}", text::size(bytes));
        Ok(())
    }

    async fn warn(
        self,
        object: &ObjectReference,
        reason: &str,
        message: &str,
    ) -> Result<bool, api::Error> {
        self.event(object, "Warning", reason, message).await
    }

    async fn event(
        self,
        object: &ObjectReference,
        kind: &str,
        reason: &str,
        message: &str,
    ) -> Result<bool, api::Error> {
        let event = api::Event {
            component: DRIVER,
            node: self.driver.node(),
            object,
            kind,
            reason,
            message,
        };
        event.write(self.credential).await
    }

    pub(super) async fn volumes(self) -> Result<Api<PersistentVolume>, api::Error> {
        Ok(Api::all(self.credential.client().await?))
    }

    pub(super) async fn claims(
        self,
        namespace: &str,
    ) -> Result<Api<PersistentVolumeClaim>, api::Error> {
        Ok(Api::namespaced(self.credential.client().await?, namespace))
    }
}
