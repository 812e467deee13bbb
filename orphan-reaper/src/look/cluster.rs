//! Asks the API server for this node's pods, and for the volumes that it has in use.

use std::collections::HashMap;
use std::time::Duration;

use common::api::pod::{Metadata, Pod};
use common::api::pods::{self, Among};
use common::api::{self, Credential};
use common::problem::{CommonCode, Problem};
use common::time::Boot;
use kube::core::Request;
use kube::core::params::GetParams;
use serde::Deserialize;

/// The time that the kubelet gets to release a pod's volumes, after the pod's grace period.
const TEARDOWN_TIME: Duration = Duration::from_secs(15);
const EFFECT: &str = "no orphaned pod folder is removed";

#[derive(Debug, Default)]
pub struct Cluster {
    /// The node's pods, by the names of their folders.
    pub pods: HashMap<String, ApiPod>,
    /// The Node's `volumesInUse`.
    pub volumes_in_use: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct ApiPod {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub is_running: bool,
    /// It was deleted and has stopped, and the kubelet should have finished with it by now.
    pub is_deletion_overdue: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Node {
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    node_info: NodeInfo,
    volumes_in_use: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeInfo {
    #[serde(rename = "bootID")]
    boot_id: String,
}

/// Lists the pods of the Node `name`, after checking that it is this machine.
pub async fn ask(credential: &Credential, name: &str) -> Result<Cluster, Problem> {
    let client = credential.client().await.map_err(|error| error.problem(EFFECT))?;
    let get_node = async {
        let request = Request::new("/api/v1/nodes").get(name, &GetParams::default());
        client.request(request.map_err(kube::Error::BuildRequest)?).await
    };
    let Node { status } = api::request(get_node).await.map_err(|error| match error.code() {
        Some(404) => api::node_not_found(name),
        _ => error.problem(EFFECT),
    })?;
    // Cloned machines share a machine ID, but never a boot ID.
    if !Boot::now().is_ok_and(|boot| boot.id == status.node_info.boot_id) {
        return Err(Problem::error(
            CommonCode::NodeBootIdMismatch,
            name,
            format!("The Node {name} does not report this machine's boot ID, so {EFFECT}."),
            "Wait for the kubelet to start. If it runs, check RELIGHT_NODE_NAME in relight.env.",
        ));
    }
    let listed = pods::list(&client, Among::Node(name), |_| true).await;
    let listed = listed.map_err(|error| error.problem(EFFECT))?;
    let pods = listed.into_iter().flat_map(|Listed(folders)| folders).collect();
    Ok(Cluster { pods, volumes_in_use: status.volumes_in_use })
}

/// A pod under each name that its folder may have. Only this much is kept of each page of the list.
#[derive(Deserialize)]
#[serde(from = "Pod")]
struct Listed(Vec<(String, ApiPod)>);

impl From<Pod> for Listed {
    fn from(Pod { metadata, status, .. }: Pod) -> Self {
        let is_running = status.phase == "Running";
        let pod = ApiPod {
            name: format!("{}/{}", metadata.namespace, metadata.name),
            is_running,
            is_deletion_overdue: !is_running && is_kubelet_late(&metadata),
        };
        let folders = [metadata.uid].into_iter().chain(metadata.annotations.mirror);
        Self(folders.map(|folder| (folder, pod.clone())).collect())
    }
}

/// A grace period of 0 means that the kubelet has finished, and only a finalizer keeps the pod.
fn is_kubelet_late(pod: &Metadata) -> bool {
    let end = pod.deletion_timestamp.as_ref().and_then(|it| humantime::parse_rfc3339(it).ok());
    pod.deletion_grace_period_seconds != Some(0)
        && end.is_some_and(|end| end.elapsed().is_ok_and(|since| since > TEARDOWN_TIME))
}
