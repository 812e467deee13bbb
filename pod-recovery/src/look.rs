//! What the API says of this node and its pods.

use common::api::{self, Credential};
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use crate::ledger::PodName;

/// The kubelet's credential may list pods with this selector, and with no other.
fn on_node(node: &str) -> String {
    format!("spec.nodeName={node}")
}

/// Whether the Node object is this machine's, and has been heard from since it booted.
pub fn reports_boot(node: &Node, boot_id: &str) -> bool {
    let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
    info.is_some_and(|info| info.boot_id == boot_id)
}

/// The node's pods, if its Node has reported this boot.
pub async fn look(
    credential: &Credential,
    name: &str,
    boot_id: &str,
) -> Result<Option<Vec<PodFacts>>, api::Error> {
    let client = credential.client().await?;
    let node = api::request(Api::<Node>::all(client.clone()).get(name)).await?;
    if !reports_boot(&node, boot_id) {
        return Ok(None);
    }
    let pods =
        api::request(Api::<Pod>::all(client).list(&ListParams::default().fields(&on_node(name))))
            .await?;
    Ok(Some(pods.items.iter().map(|pod| PodFacts::new(pod, &node)).collect()))
}

/// Whether the scheduler would keep a pod like this one off the node.
fn is_shut_out(pod: &Pod, node: &Node) -> bool {
    let spec = node.spec.clone().unwrap_or_default();
    // The taint follows the field a moment later.
    let cordon = Taint {
        key: "node.kubernetes.io/unschedulable".into(),
        effect: "NoSchedule".into(),
        ..Taint::default()
    };
    let taints = spec
        .taints
        .into_iter()
        .flatten()
        .chain((spec.unschedulable == Some(true)).then_some(cordon));
    let tolerations =
        pod.spec.as_ref().and_then(|spec| spec.tolerations.as_deref()).unwrap_or_default();
    let is_tolerated = |taint: &Taint| {
        let fits = |wanted: &Option<String>, found: &str| {
            wanted.as_deref().is_none_or(|wanted| wanted.is_empty() || wanted == found)
        };
        tolerations.iter().any(|toleration| {
            let same_value = toleration.value.as_deref().unwrap_or_default()
                == taint.value.as_deref().unwrap_or_default();
            fits(&toleration.key, &taint.key)
                && fits(&toleration.effect, &taint.effect)
                && (toleration.operator.as_deref() == Some("Exists") || same_value)
        })
    };
    taints.filter(|taint| taint.effect != "PreferNoSchedule").any(|taint| !is_tolerated(&taint))
}

/// All that the decision needs of a pod.
#[derive(Clone, Debug)]
pub struct PodFacts {
    pub uid: String,
    pub name: PodName,
    pub labelled: bool,
    pub opted_out: bool,
    pub owner: Owner,
    pub finished: bool,
    pub terminating: bool,
    pub ready: bool,
    /// The node is cordoned or tainted, so a replacement could not come here.
    pub shut_out: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Nobody,
    /// It mirrors a static pod.
    Node,
    Job,
    /// One that is known to replace a pod that is deleted.
    Controller,
    /// Such as a VM or a pipeline's run, which may end with its pod.
    Other,
}

impl PodFacts {
    pub fn new(pod: &Pod, node: &Node) -> Self {
        let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        let owner = match controller.map(|owner| owner.kind.as_str()) {
            _ if pod.annotations().contains_key("kubernetes.io/config.mirror") => Owner::Node,
            Some("Node") => Owner::Node,
            Some("Job") => Owner::Job,
            Some("ReplicaSet" | "StatefulSet" | "DaemonSet" | "ReplicationController") => {
                Owner::Controller
            }
            Some(_) => Owner::Other,
            None => Owner::Nobody,
        };
        let status = pod.status.as_ref();
        let mut conditions =
            status.and_then(|status| status.conditions.as_ref()).into_iter().flatten();
        let recover = pod.annotations().get("relight.dev/recover");
        Self {
            uid: pod.uid().unwrap_or_default(),
            name: PodName { namespace: pod.namespace().unwrap_or_default(), name: pod.name_any() },
            labelled: pod.labels().get("restart-on-reboot").is_some_and(|value| value == "true"),
            opted_out: recover.is_some_and(|value| value.trim().eq_ignore_ascii_case("false")),
            owner,
            shut_out: is_shut_out(pod, node),
            finished: matches!(
                status.and_then(|status| status.phase.as_deref()),
                Some("Succeeded" | "Failed")
            ),
            terminating: pod.metadata.deletion_timestamp.is_some(),
            ready: conditions
                .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        }
    }
}
