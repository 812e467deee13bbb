//! What the API says of this node and its pods.

use common::api::{self, Credential};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use crate::ledger::PodName;

/// The kubelet's credential may list pods with this selector, and with no other.
pub fn on_node(node: &str) -> String {
    format!("spec.nodeName={node}")
}

/// Whether the Node object is this machine's, and has been heard from since it booted.
pub fn reports_boot(node: &Node, boot_id: &str) -> bool {
    let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
    info.is_some_and(|info| info.boot_id == boot_id)
}

pub async fn list_pods(credential: &Credential, node: &str) -> Result<Vec<PodFacts>, api::Error> {
    let pods = Api::<Pod>::all(credential.client().await?);
    let list = api::request(pods.list(&ListParams::default().fields(&on_node(node)))).await?;
    Ok(list.items.iter().map(PodFacts::from).collect())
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Nobody,
    /// It mirrors a static pod.
    Node,
    Job,
    Controller,
}

impl From<&Pod> for PodFacts {
    fn from(pod: &Pod) -> Self {
        let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        let owner = match controller.map(|owner| owner.kind.as_str()) {
            _ if pod.annotations().contains_key("kubernetes.io/config.mirror") => Owner::Node,
            Some("Node") => Owner::Node,
            Some("Job") => Owner::Job,
            Some(_) => Owner::Controller,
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
