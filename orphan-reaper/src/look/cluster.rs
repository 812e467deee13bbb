//! The second witness: the API server. Only the few fields that we need are parsed.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, ensure};
use common::api::pods::{self, Among};
use common::api::{self, Credential};
use common::time::Boot;
use kube::Client;
use kube::core::Request;
use kube::core::params::GetParams;
use serde::Deserialize;

/// For the kubelet to release a pod's volumes and report that, once the pod's grace period is over.
const TEARDOWN: Duration = Duration::from_secs(15);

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
    /// It was deleted and has stopped, and the kubelet should have let go of it by now.
    pub overdue: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    annotations: Annotations,
    /// When the grace period ends.
    deletion_timestamp: Option<String>,
    /// The kubelet sets it to 0 when it has finished. Only a finalizer keeps the pod after that.
    deletion_grace_period_seconds: Option<i64>,
}

impl Metadata {
    fn is_kubelet_late(&self) -> bool {
        let end = self.deletion_timestamp.as_ref().and_then(|it| humantime::parse_rfc3339(it).ok());
        self.deletion_grace_period_seconds != Some(0)
            && end.is_some_and(|end| end.elapsed().is_ok_and(|since| since > TEARDOWN))
    }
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
        let running = status.phase == "Running";
        let overdue = !running && metadata.is_kubelet_late();
        for folder in [metadata.uid].into_iter().chain(metadata.annotations.mirror) {
            let name = format!("{}/{}", metadata.namespace, metadata.name);
            known.insert(folder, Known { name, running, overdue });
        }
    }
    Ok(known)
}
