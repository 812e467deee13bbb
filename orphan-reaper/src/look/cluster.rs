//! The second witness: the API server. Only the few fields that we need are parsed.

use std::collections::HashMap;

use anyhow::{Context, ensure};
use common::api::pods::{self, Among};
use common::api::{self, Credential};
use common::boot::Boot;
use kube::Client;
use kube::core::Request;
use kube::core::params::GetParams;
use serde::Deserialize;

#[derive(Debug, Default)]
pub struct Cluster {
    /// The node's pods, by the names of their folders.
    pub pods: HashMap<String, Known>,
    /// The Node's `volumesInUse`.
    pub volumes_in_use: Vec<String>,
}

#[derive(Debug)]
pub struct Known {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub running: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
struct Annotations {
    /// The name of a static pod's folder.
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    node_info: NodeInfo,
    volumes_in_use: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeInfo {
    #[serde(rename = "bootID")]
    boot_id: String,
}

/// The pods of the Node `name`, once that has proved to be this machine.
pub async fn ask(credential: &Credential, name: &str) -> anyhow::Result<Cluster> {
    let client = credential.client().await?;
    let request = Request::new("/api/v1/nodes").get(name, &GetParams::default())?;
    let node: Object = match api::request(client.request(request)).await {
        Err(error) if matches!(error.code(), Some(403 | 404)) => {
            return Err(error).with_context(|| format!("--node-name {name} seems to be wrong"));
        }
        answer => answer?,
    };
    // Cloned machines share a machine ID, but never a boot ID.
    ensure!(
        node.status.node_info.boot_id == Boot::now()?.id,
        "the Node {name} does not report this machine's boot ID, so either the kubelet has not \
         come up yet or --node-name is wrong"
    );
    Ok(Cluster {
        pods: by_folder(&client, name).await?,
        volumes_in_use: node.status.volumes_in_use,
    })
}

async fn by_folder(client: &Client, node: &str) -> anyhow::Result<HashMap<String, Known>> {
    let mut known = HashMap::new();
    for Object { metadata, status } in pods::list(client, Among::Node(node), |_| true).await? {
        for folder in [metadata.uid].into_iter().chain(metadata.annotations.mirror) {
            let name = format!("{}/{}", metadata.namespace, metadata.name);
            known.insert(folder, Known { name, running: status.phase == "Running" });
        }
    }
    Ok(known)
}
