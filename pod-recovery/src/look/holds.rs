//! Finds what would make a restart harmful just now: a cordon, a taint or a missing CSI driver.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use common::api::{self, Credential};
use common::kubelet::{plugin_info, plugin_registry};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Taint};
use k8s_openapi::api::storage::v1::CSINode;
use kube::Api;

use super::{Pod, ThisNode};
use crate::hold::{CORDON_TAINT, Cause, Hold};

/// For this long, one answer serves all pods.
const CACHE_TIME: Duration = Duration::from_secs(1);

pub struct HoldFinder<'a> {
    this: &'a ThisNode,
    node: Option<(Instant, Node)>,
    drivers: Option<(Instant, BTreeSet<String>)>,
}

impl<'a> HoldFinder<'a> {
    pub fn new(this: &'a ThisNode) -> Self {
        Self { this, node: None, drivers: None }
    }

    /// Why `pod` must not be restarted now. Taints do not hold a pod that `is_down`, as it has nothing to lose.
    pub async fn find(&mut self, pod: &Pod, is_down: bool) -> Result<Option<Hold>, api::Error> {
        let node = match self.node.take().filter(|(asked, _)| asked.elapsed() < CACHE_TIME) {
            Some(cached) => cached,
            None => (Instant::now(), self.this.get().await?),
        };
        let (_, node) = self.node.insert(node);
        if !self.this.is_boot_reported(node) {
            return Ok(Some(Hold::new(Cause::BootId, "the Node reports another boot")));
        }
        if let Some(taint) = blocking_taints(node).find(|taint| !is_down && !pod.tolerates(taint)) {
            return Ok(Some(Hold::tainted(&taint.key)));
        }
        // A rejected pod has no volume left to unpublish.
        if pod.rejected.is_some() {
            return Ok(None);
        }
        for driver in drivers_of(&self.this.credential, pod).await? {
            if !self.drivers().await?.contains(&driver) {
                let why = format!(
                    "it waits for the CSI driver {driver}, without which it can neither start nor be deleted"
                );
                return Ok(Some(Hold::new(Cause::CsiDriver, why)));
            }
        }
        Ok(None)
    }

    /// The drivers that are registered. The CSINode alone may still list those of the last boot.
    async fn drivers(&mut self) -> Result<&BTreeSet<String>, api::Error> {
        let ThisNode { name, credential, settings, .. } = self.this;
        let drivers = match self.drivers.take().filter(|(asked, _)| asked.elapsed() < CACHE_TIME) {
            Some(cached) => cached,
            None => {
                let nodes = Api::<CSINode>::all(credential.client().await?);
                let listed = api::request(nodes.get_opt(name)).await?;
                let listed = listed.into_iter().flat_map(|node| node.spec.drivers);
                let mut names: BTreeSet<_> = listed.map(|driver| driver.name).collect();
                if settings.kubelet.plugins_registry().is_dir() {
                    names = &names & &live_plugins(self.this).await;
                }
                (Instant::now(), names)
            }
        };
        Ok(&self.drivers.insert(drivers).1)
    }
}

/// The taints that keep new pods off the node.
fn blocking_taints(node: &Node) -> impl Iterator<Item = Taint> {
    let spec = node.spec.clone().unwrap_or_default();
    // A cordon sets this field first, and the taint comes a moment later.
    let cordon = (spec.unschedulable == Some(true)).then(|| Taint {
        key: CORDON_TAINT.into(),
        effect: "NoSchedule".into(),
        ..Taint::default()
    });
    let taints = spec.taints.into_iter().flatten().chain(cordon);
    taints.filter(|taint| taint.effect != "PreferNoSchedule")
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
async fn live_plugins(ThisNode { settings, reporter, .. }: &ThisNode) -> BTreeSet<String> {
    let sockets = plugin_registry::scan(&settings.kubelet).unwrap_or_default().sockets;
    let live = sockets.iter().filter(|socket| socket.is_live);
    let questions = live.map(|socket| reporter.time_socket_call(plugin_info::ask(&socket.path)));
    futures::future::join_all(questions).await.into_iter().flatten().map(|info| info.name).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{ApiServer, pod};

    async fn hold(node_spec: Value, boot_id: &str, pod: &Pod, is_down: bool) -> Option<Cause> {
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
        let mut this = server.node();
        this.boot.id = boot_id.into();
        HoldFinder::new(&this).find(pod, is_down).await.unwrap().map(|hold| hold.cause)
    }

    #[tokio::test]
    async fn a_cordon_or_taint_holds_a_running_pod_and_another_boot_id_holds_any() {
        let pod = pod("a", &[]);
        let taint = json!({"taints": [{"key": "k", "effect": "NoSchedule"}]});
        for spec in [json!({"unschedulable": true}), taint] {
            assert_eq!(hold(spec.clone(), "b", &pod, false).await, Some(Cause::Unschedulable));
            assert_eq!(hold(spec, "b", &pod, true).await, None);
        }
        assert_eq!(hold(json!({}), "other", &pod, true).await, Some(Cause::BootId));
    }

    #[tokio::test]
    async fn a_pod_is_held_while_the_driver_of_one_of_its_volumes_is_absent() {
        for (volume, expected) in [
            (json!({"persistentVolumeClaim": {"claimName": "data"}}), Some(Cause::CsiDriver)),
            (json!({"csi": {"driver": "absent"}}), Some(Cause::CsiDriver)),
            (json!({"csi": {"driver": "present"}}), None),
        ] {
            let pod = pod("a", &[("/spec", json!({"volumes": [volume]}))]);
            assert_eq!(hold(json!({}), "b", &pod, true).await, expected, "{volume}");
        }
    }
}
