//! What every task needs: the pool, the API server, and the requests that several tasks share.

use common::api::{self, Credential};
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim};
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::barrier::WatchBarrier;
use crate::driver::Driver;
use crate::names::DRIVER;

#[derive(Clone, Copy)]
pub struct Executor<'a> {
    pub driver: &'a Driver,
    pub credential: &'a Credential,
    pub barrier: &'a WatchBarrier,
}

impl Executor<'_> {
    /// Reads the PV again. It is `None` if the PV is gone, or another one has taken its name.
    pub async fn reread_pv(
        self,
        seen: &ObjectReference,
    ) -> Result<Option<PersistentVolume>, api::Error> {
        let pv =
            api::request(self.volumes().await?.get_opt(seen.name.as_deref().unwrap_or_default()))
                .await?;
        Ok(pv.filter(|pv| pv.metadata.uid == seen.uid))
    }

    pub async fn patch_metadata(self, pv: &str, metadata: Value) -> Result<(), api::Error> {
        let (volumes, patch) = (self.volumes().await?, json!({"metadata": metadata}));
        api::request(volumes.patch(pv, &PatchParams::default(), &Patch::Strategic(patch)))
            .await
            .map(drop)
    }

    pub async fn warn(
        self,
        object: &ObjectReference,
        reason: &str,
        message: &str,
    ) -> Result<bool, api::Error> {
        self.event(object, "Warning", reason, message).await
    }

    pub async fn event(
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

    pub async fn volumes(self) -> Result<Api<PersistentVolume>, api::Error> {
        Ok(Api::all(self.credential.client().await?))
    }

    pub async fn claims(self, namespace: &str) -> Result<Api<PersistentVolumeClaim>, api::Error> {
        Ok(Api::namespaced(self.credential.client().await?, namespace))
    }
}

pub fn ignore_not_found<T>(result: Result<T, api::Error>) -> anyhow::Result<()> {
    match result {
        Err(error) if error.code() != Some(404) => Err(error.into()),
        _ => Ok(()),
    }
}
