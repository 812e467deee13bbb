//! What would make a restart do harm just now: a closed node, or an absent CSI driver.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use common::api::{self, Credential};
use common::grpc::socket;
use common::kubelet::{Kubelet, plugin_info};
use common::legacy::metrics;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Taint};
use k8s_openapi::api::storage::v1::CSINode;
use kube::Api;

use super::pod::Pod;

/// For this long one answer serves all pods.
const FRESH: Duration = Duration::from_secs(1);

pub struct Obstacles<'a> {
    credential: &'a Credential,
    kubelet: &'a Kubelet,
    name: &'a str,
    boot_id: &'a str,
    node: Option<(Instant, Node)>,
    drivers: Option<(Instant, BTreeSet<String>)>,
}

impl<'a> Obstacles<'a> {
    pub fn new(
        credential: &'a Credential,
        kubelet: &'a Kubelet,
        name: &'a str,
        boot_id: &'a str,
    ) -> Self {
        Self { credential, kubelet, name, boot_id, node: None, drivers: None }
    }

    /// Why `pod` must not be restarted now, with the way out. A pod that is `lifeless` has
    /// nothing to lose by a replacement that cannot come here.
    pub async fn find(&mut self, pod: &Pod, lifeless: bool) -> Result<Option<String>, api::Error> {
        let node = match self.node.take().filter(|(asked, _)| asked.elapsed() < FRESH) {
            Some(known) => known,
            None => (Instant::now(), super::node(self.credential, self.name).await?),
        };
        let (_, node) = self.node.insert(node);
        if !super::reports_boot(node, self.boot_id) {
            return Ok(Some(
                "the Node reports another boot; see whether another machine has its name".into(),
            ));
        }
        if let Some(taint) = barriers(node).find(|taint| !lifeless && !pod.tolerates(taint)) {
            return Ok(Some(format!(
                "the node is cordoned or tainted ({}), so the pod is left as it is; \
                 uncordon the node or remove the taint",
                taint.key
            )));
        }
        // A rejected pod has no volume left to unpublish.
        if pod.rejected.is_some() {
            return Ok(None);
        }
        for driver in drivers_of(self.credential, pod).await? {
            if !self.drivers().await?.contains(&driver) {
                return Ok(Some(format!(
                    "it waits for the CSI driver {driver}, without which it can neither start nor be deleted; start that driver"
                )));
            }
        }
        Ok(None)
    }

    /// The drivers that are registered. The CSINode alone may still list those of the last boot.
    async fn drivers(&mut self) -> Result<&BTreeSet<String>, api::Error> {
        let known = match self.drivers.take().filter(|(asked, _)| asked.elapsed() < FRESH) {
            Some(known) => known,
            None => {
                let nodes = Api::<CSINode>::all(self.credential.client().await?);
                let listed = api::request(nodes.get_opt(self.name)).await?;
                let listed = listed.into_iter().flat_map(|node| node.spec.drivers);
                let mut names: BTreeSet<_> = listed.map(|driver| driver.name).collect();
                let registry = self.kubelet.plugins_registry();
                if registry.is_dir() {
                    names = &names & &plugins_in(&registry).await;
                }
                (Instant::now(), names)
            }
        };
        Ok(&self.drivers.insert(known).1)
    }
}

/// The taints that keep new pods off the node.
fn barriers(node: &Node) -> impl Iterator<Item = Taint> {
    let spec = node.spec.clone().unwrap_or_default();
    // The taint follows the field a moment later.
    let cordon = (spec.unschedulable == Some(true)).then(|| Taint {
        key: "node.kubernetes.io/unschedulable".into(),
        effect: "NoSchedule".into(),
        ..Taint::default()
    });
    spec.taints
        .into_iter()
        .flatten()
        .chain(cordon)
        .filter(|taint| taint.effect != "PreferNoSchedule")
}

async fn drivers_of(credential: &Credential, pod: &Pod) -> Result<Vec<String>, api::Error> {
    let mut drivers = pod.drivers.clone();
    for claim in &pod.claims {
        let client = credential.client().await?;
        let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &pod.name.namespace);
        let claim = api::request(claims.get_opt(claim)).await?;
        if let Some(name) = claim.and_then(|claim| claim.spec?.volume_name) {
            let volume = api::request(Api::<PersistentVolume>::all(client).get_opt(&name)).await?;
            drivers.extend(volume.and_then(|volume| Some(volume.spec?.csi?.driver)));
        }
    }
    Ok(drivers)
}

/// The names of the plugins that answer in the kubelet's registry.
async fn plugins_in(registry: &Path) -> BTreeSet<String> {
    let (mut folders, mut sockets) = (vec![registry.to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(entry.path());
            } else if socket::is_served(&entry.path()).unwrap_or(false) {
                sockets.push(entry.path());
            }
        }
    }
    let ask = async |socket: PathBuf| metrics::asked("socket", plugin_info::ask(&socket)).await;
    let answers = futures::future::join_all(sockets.into_iter().map(ask)).await;
    answers.into_iter().flatten().map(|info| info.name).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{ApiServer, pod};

    async fn obstacle(node_spec: Value, boot_id: &str, pod: &Pod, lifeless: bool) -> String {
        let server = ApiServer::with(vec![
            (
                "/api/v1/nodes/n",
                json!({"spec": node_spec, "status": {"nodeInfo": {"bootID": "b"}}}),
            ),
            (
                "/api/v1/namespaces/openstack/persistentvolumeclaims/data",
                json!({"spec": {"volumeName": "pv"}}),
            ),
            ("/api/v1/persistentvolumes/pv", json!({"spec": {"csi": {"driver": "absent"}}})),
            (
                "/apis/storage.k8s.io/v1/csinodes/n",
                json!({"spec": {"drivers": [{"name": "present"}]}}),
            ),
        ]);
        let kubelet = Kubelet::at(server.folder.path());
        let mut obstacles = Obstacles::new(&server.credential, &kubelet, "n", boot_id);
        obstacles.find(pod, lifeless).await.unwrap().unwrap_or_default()
    }

    #[tokio::test]
    async fn a_closed_node_holds_a_live_pod_and_another_machines_node_holds_any() {
        let pod = pod("a", &[]);
        let taint = json!({"taints": [{"key": "k", "effect": "NoSchedule"}]});
        for closed in [json!({"unschedulable": true}), taint] {
            assert!(
                obstacle(closed.clone(), "b", &pod, false).await.contains("cordoned or tainted")
            );
            assert_eq!(obstacle(closed, "b", &pod, true).await, "");
        }
        assert!(obstacle(json!({}), "other", &pod, true).await.contains("another boot"));
    }

    #[tokio::test]
    async fn a_pod_is_held_while_the_driver_of_one_of_its_volumes_is_absent() {
        for (volume, is_held) in [
            (json!({"persistentVolumeClaim": {"claimName": "data"}}), true),
            (json!({"csi": {"driver": "absent"}}), true),
            (json!({"csi": {"driver": "present"}}), false),
        ] {
            let pod = pod("a", &[("/spec", json!({"volumes": [volume]}))]);
            let found = obstacle(json!({}), "b", &pod, true).await;
            assert_eq!(found.contains("the CSI driver absent"), is_held, "{volume}: {found}");
        }
    }
}
