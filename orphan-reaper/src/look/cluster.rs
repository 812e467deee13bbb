//! The second witness: the API server. Only the few fields that we need are parsed.

use std::collections::HashMap;

use anyhow::{Context, ensure};
use common::api::{self, Credential};
use common::boot::Boot;
use kube::Client;
use kube::core::Request;
use kube::core::params::{GetParams, ListParams};
use serde::Deserialize;

const PAGE_SIZE: u32 = 50;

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
    #[serde(rename = "continue")]
    next_page: String,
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

/// No field has a default: an answer that is not a list must not pass for an empty one.
#[derive(Deserialize)]
struct Page {
    metadata: Metadata,
    items: Vec<Object>,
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
    Ok(Cluster { pods: pods(&client, name).await?, volumes_in_use: node.status.volumes_in_use })
}

/// With no resource version, the list is never older than the request.
async fn pods(client: &Client, node: &str) -> anyhow::Result<HashMap<String, Known>> {
    let mut pods = HashMap::new();
    let mut wanted =
        ListParams::default().fields(&format!("spec.nodeName={node}")).limit(PAGE_SIZE);
    loop {
        let request = Request::new("/api/v1/pods").list(&wanted)?;
        let page: Page = api::request(client.request(request)).await?;
        for Object { metadata, status } in page.items {
            for folder in [metadata.uid].into_iter().chain(metadata.annotations.mirror) {
                let name = format!("{}/{}", metadata.namespace, metadata.name);
                pods.insert(folder, Known { name, running: status.phase == "Running" });
            }
        }
        if page.metadata.next_page.is_empty() {
            return Ok(pods);
        }
        wanted = wanted.continue_token(&page.metadata.next_page);
    }
}
