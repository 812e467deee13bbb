//! The CSIStorageCapacity objects, which tell the scheduler how much room this node has.
//!
//! One must not outlive its Node, its class or this driver, or claims are sent where nobody serves
//! them. The garbage collector waits for all of an object's owners, so it can see to only one of
//! those: the Node, as no daemon may be left to do that. The daemon sees to the other two.

use std::time::Duration;

use anyhow::Context;
use common::api::{self, Credential};
use common::text;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::CSIStorageCapacity;
use kube::Api;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use serde_json::json;

use super::act::Executor;
use super::reclaim::gone_is_fine;
use crate::names::{DRIVER, NAMESPACE, TOPOLOGY_KEY};
use crate::quantity;

/// Well within the time that systemd gives the daemon to stop.
const WITHDRAW_TIMEOUT: Duration = Duration::from_secs(1);

/// What the cluster is known to have of one class's capacity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Published {
    /// It exists, and the Node with this UID owns it.
    OwnedBy(String),
    Missing,
    /// No Node owns it yet, or the capacities cannot be listed.
    Unowned,
}

pub fn name(node: &str, class_uid: &str) -> String {
    format!("{node}.{class_uid}")
}

/// Selects the capacities of `node`.
pub fn selector(node: &str) -> String {
    format!("{TOPOLOGY_KEY}={node}")
}

/// For a daemon that stops: new claims then go to other nodes.
pub async fn withdraw_all(credential: &Credential, node: &str) {
    let withdraw = async {
        let own = ListParams::default().labels(&selector(node));
        let capacities = capacities(credential).await?;
        api::request(capacities.delete_collection(&DeleteParams::default(), &own)).await
    };
    // At a shutdown the API server may have gone first. The scheduler avoids a node that is off.
    if !matches!(tokio::time::timeout(WITHDRAW_TIMEOUT, withdraw).await, Ok(Ok(_))) {
        tracing::debug!("could not withdraw the capacity of node {node}");
    }
}

impl Executor<'_> {
    pub(super) async fn advertise(
        self,
        class: &str,
        class_uid: &str,
        bytes: u64,
        published: &Published,
    ) -> anyhow::Result<()> {
        let node = self.driver.node();
        let node_uid = match published {
            Published::OwnedBy(uid) => Some(uid.clone()),
            Published::Missing | Published::Unowned => self.node_uid().await?,
        };
        let owner = match node_uid {
            Some(uid) => json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid}),
            None => {
                json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "name": class, "uid": class_uid})
            }
        };
        let name = name(node, class_uid);
        let capacity = json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSIStorageCapacity",
            "metadata": {"name": name, "labels": {TOPOLOGY_KEY: node}, "ownerReferences": [owner]},
            "storageClassName": class,
            "nodeTopology": {"matchLabels": {TOPOLOGY_KEY: node}},
            "capacity": quantity::exact(bytes),
        });
        api::request(capacities(self.credential).await?.patch(
            &name,
            &PatchParams::apply(DRIVER).force(),
            &Patch::Apply(capacity),
        ))
        .await?;
        tracing::debug!("class {class} has room for {}", text::size(bytes));
        Ok(())
    }

    pub(super) async fn withdraw(self, name: &str) -> anyhow::Result<()> {
        let capacities = capacities(self.credential).await?;
        gone_is_fine(api::request(capacities.delete(name, &DeleteParams::default())).await)
    }

    /// `None` if the credential may not read its Node, as until `setup` is repeated after an upgrade.
    async fn node_uid(self) -> anyhow::Result<Option<String>> {
        let (node, nodes) = (self.driver.node(), Api::<Node>::all(self.credential.client().await?));
        let found = match api::request(nodes.get_metadata_opt(node)).await {
            Err(error) if error.code() == Some(403) => return Ok(None),
            result => result?,
        };
        let found = found.with_context(|| {
            format!("there is no Node {node}; if it has joined under another name, set --node-name")
        })?;
        Ok(found.metadata.uid)
    }
}

async fn capacities(credential: &Credential) -> Result<Api<CSIStorageCapacity>, api::Error> {
    Ok(Api::namespaced(credential.client().await?, NAMESPACE))
}
