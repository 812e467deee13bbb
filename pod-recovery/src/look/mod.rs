//! Gathers facts about the node and its pods. Nothing here changes anything.

pub mod cluster;
pub mod holds;
pub mod pod;
pub mod runtime;

use std::collections::BTreeSet;

use common::api::pods::{self, Among};
use common::api::{self, Credential};
use k8s_openapi::api::core::v1::Node;
use kube::Api;

use self::pod::Pod;

pub async fn node(credential: &Credential, name: &str) -> Result<Node, api::Error> {
    api::request(Api::<Node>::all(credential.client().await?).get(name)).await
}

/// Whether the Node object is this machine's, and the kubelet has updated it since the boot.
pub fn reports_boot(node: &Node, boot_id: &str) -> bool {
    let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
    info.is_some_and(|info| info.boot_id == boot_id)
}

pub async fn pods_on(credential: &Credential, node: &str) -> Result<Vec<Pod>, api::Error> {
    pods::list(&credential.client().await?, Among::Node(node), |_| true).await
}

/// The containers that `pods` show as running, but that have no process. They are the last boot's.
///
/// Runtimes name a container's cgroup after its ID. Start times are no use, as the clock may be wrong.
pub fn dead_containers(pods: &[&Pod]) -> BTreeSet<String> {
    let mut dead: BTreeSet<_> =
        pods.iter().flat_map(|pod| pod.containers.iter().cloned()).collect();
    for process in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Ok(cgroups) = std::fs::read_to_string(process.path().join("cgroup")) {
            dead.retain(|id| !cgroups.contains(id.as_str()));
        }
    }
    dead
}
