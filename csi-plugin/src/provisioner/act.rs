//! Carrying out the tasks that add something. Those that remove are in [`super::reclaim`].

use anyhow::Context as _;
use common::api::{self, Credential};
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim};
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::json;

use super::barrier::Barrier;
use super::binding::{Binding, Context};
use super::objects::{self, SELECTED_NODE};
use super::task::{Task, name_of};
use crate::driver::Driver;
use crate::error::Error;
use crate::names::DRIVER;
use crate::pool::VolumeId;
use crate::quantity;
use crate::volume::create::{self, Order};
use crate::volume::grow;
use crate::volume::wish::SizeRange;

#[derive(Clone, Copy)]
pub struct Executor<'a> {
    pub driver: &'a Driver,
    pub credential: &'a Credential,
    pub barrier: &'a Barrier,
}

impl Executor<'_> {
    /// A failure is also written on the object, where its owner will look.
    pub async fn carry_out(self, task: &Task) -> anyhow::Result<()> {
        let (result, object, reason) = match task {
            Task::Provision { claim, order, policy } => {
                (self.provision(claim, order, policy).await, claim, "ProvisioningFailed")
            }
            Task::Grow { claim, pv, id, size } => {
                (self.grow(claim, pv, id, *size).await, claim, "VolumeResizeFailed")
            }
            Task::Reclaim(binding) => {
                (self.reclaim(binding).await, &binding.pv, "VolumeFailedDelete")
            }
            Task::Keep(binding, why) => {
                (Err(Error::Blocked(why.clone()).into()), &binding.pv, "VolumeFailedDelete")
            }
            Task::Adopt(binding) => (self.adopt(binding).await, &binding.pv, "VolumeMismatch"),
            Task::Unpin(binding) => return self.unpin(binding).await,
            Task::Settle(id, claim) => return self.settle(id, claim).await,
            Task::Advertise { class, class_uid, bytes, published } => {
                return self.advertise(class, class_uid, *bytes, published).await;
            }
            Task::Withdraw(name) => return self.withdraw(name).await,
            Task::Refuse { object, reason, why } => {
                if self.warn(object, reason, why).await? {
                    tracing::warn!("{} waits: {why}", name_of(object));
                }
                return Ok(());
            }
        };
        // A conflict is settled by the retry, and an API server that is away takes no event.
        let worth_telling = |error: &&anyhow::Error| {
            // A pool that is unavailable is one problem, and not one for each PV.
            if let Task::Adopt(_) = task {
                return matches!(error.downcast_ref(), Some(Error::Blocked(_)));
            }
            error
                .downcast_ref::<api::Error>()
                .is_none_or(|error| error.code().is_some_and(|code| code != 409))
        };
        if let Some(error) = result.as_ref().err().filter(worth_telling) {
            if let Task::Reclaim(binding) | Task::Keep(binding, _) = task {
                self.note_refusal(binding, error).await;
            }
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
        // The fault is this node's, so another may do better. The other errors are the claim's own, or
        // say that its volume is here already.
        if let Err(Error::NoRoom(_) | Error::NoPool(_) | Error::Io(_)) = made {
            let retreat = json!({"metadata": {"resourceVersion": claim.resource_version, "annotations": {SELECTED_NODE: null}}});
            api::request(self.claims(&owner.namespace).await?.patch(
                &owner.name,
                &PatchParams::default(),
                &Patch::Merge(retreat),
            ))
            .await
            .context(
                "this node cannot make the volume, nor hand the claim back to the scheduler",
            )?;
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
        let binding = Binding::of(&pv, node, Context::default())
            .filter(|binding| binding.is_tied && binding.id == id)
            .with_context(|| format!("the PV {id} exists, and is not this node's"))?;
        self.adopt_first(binding).await?;
        let size = quantity::exact(volume.record.capacity_bytes);
        let message = format!("made {id} on node {node}: {size}, {}", volume.record.backend.name());
        let _ = self.event(claim, "Normal", "ProvisioningSucceeded", &message).await;
        Ok(())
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
            first_seen: None,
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
