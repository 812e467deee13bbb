//! All that the decisions need of a pod.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Taint;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::wire::{self, Toleration};

/// The reasons for which a kubelet turns a pod away, beside `OutOf...`.
const REJECTIONS: [&str; 9] = [
    "InvalidNodeInfo",
    "NodeAffinity",
    "NodePorts",
    "NodeShutdown",
    "Shutdown",
    "TaintToleration",
    "Terminated",
    "TopologyAffinityError",
    "UnexpectedAdmissionError",
];

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "wire::Pod")]
pub struct Pod {
    /// Only what a watch needs.
    meta: ObjectMeta,
    pub uid: String,
    pub name: PodName,
    pub labels: BTreeMap<String, String>,
    /// By the API server's clock, in a form that sorts. It is compared only with other pods'.
    pub created: String,
    /// A container has started more than once, as after a reboot.
    pub has_restarts: bool,
    /// Its controller.
    pub owner: Option<Owner>,
    pub mirror: bool,
    pub opted_out: bool,
    pub terminating: bool,
    /// It ran to its end, well or badly.
    pub finished: bool,
    /// It ran to its end, and did well.
    pub succeeded: bool,
    /// The kubelet's reason, if it turned the pod away or shut it down with the node.
    pub rejected: Option<String>,
    /// What kubectl shows as Unknown or Init:Unknown.
    pub unknown: bool,
    /// As the API server has it, which may be from the last boot.
    pub ready: bool,
    pub has_unmet_condition: bool,
    /// The IDs of its running containers.
    pub containers: Vec<String>,
    /// The drivers of its inline CSI volumes.
    pub drivers: Vec<String>,
    pub claims: Vec<String>,
    tolerations: Vec<Toleration>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub kind: String,
    pub name: String,
    pub uid: String,
}

impl fmt::Display for PodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl Pod {
    /// It runs, or is on its way to.
    pub fn is_alive(&self) -> bool {
        !self.terminating && !self.finished && self.rejected.is_none()
    }

    pub fn belongs_to(&self, owner: &str) -> bool {
        self.owner.as_ref().is_some_and(|own| own.uid == owner)
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        let fits = |wanted: &str, found: &str| wanted.is_empty() || wanted == found;
        self.tolerations.iter().any(|toleration| {
            fits(&toleration.key, &taint.key)
                && fits(&toleration.effect, &taint.effect)
                && (toleration.operator == "Exists"
                    || toleration.value == taint.value.as_deref().unwrap_or_default())
        })
    }
}

impl From<wire::Pod> for Pod {
    fn from(wire::Pod { metadata, spec, status }: wire::Pod) -> Self {
        let is_rejection =
            status.reason.starts_with("OutOf") || REJECTIONS.contains(&&*status.reason);
        // A container that stops cleanly at a shutdown makes even a pod that never ends Succeeded.
        let was_cut_short = status.phase == "Failed"
            || status.phase == "Succeeded" && spec.restart_policy == "Always";
        let rejected = (is_rejection && was_cut_short).then_some(status.reason);
        let ready = status.conditions.iter().any(|it| it.kind == "Ready" && it.status == "True");
        let containers = || status.init_container_statuses.iter().chain(&status.container_statuses);
        let is_unknown = |it: &wire::Container| {
            it.state.terminated.as_ref().is_some_and(|end| end.reason == "Unknown")
        };
        // These conditions are False when all is well.
        let is_unmet = |it: &wire::Condition| {
            it.status != "True"
                && !matches!(&*it.kind, "DisruptionTarget" | "AllContainersRestarting")
                && !it.kind.starts_with("PodResize")
        };
        let claim =
            |volume: &wire::Volume| match (&volume.persistent_volume_claim, &volume.ephemeral) {
                (Some(source), _) => Some(source.claim_name.clone()),
                (_, ephemeral) => {
                    ephemeral.as_ref().map(|_| format!("{}-{}", metadata.name, volume.name))
                }
            };
        let controller = metadata.owner_references.into_iter().find(|owner| owner.controller);
        let owner = controller.map(|it| Owner { kind: it.kind, name: it.name, uid: it.uid });
        Self {
            meta: ObjectMeta {
                uid: Some(metadata.uid.clone()),
                resource_version: metadata.resource_version,
                ..ObjectMeta::default()
            },
            mirror: metadata.annotations.mirror.is_some()
                || owner.as_ref().is_some_and(|it| it.kind == "Node"),
            owner,
            created: metadata.creation_timestamp.unwrap_or_default(),
            has_restarts: containers().any(|container| container.restarts > 0),
            opted_out: metadata
                .annotations
                .recover
                .is_some_and(|it| it.trim().eq_ignore_ascii_case("false")),
            terminating: metadata.deletion_timestamp.is_some(),
            finished: rejected.is_none() && matches!(&*status.phase, "Succeeded" | "Failed"),
            succeeded: rejected.is_none() && status.phase == "Succeeded",
            rejected,
            unknown: !ready && (status.phase == "Unknown" || containers().any(is_unknown)),
            ready,
            has_unmet_condition: status.conditions.iter().any(is_unmet),
            containers: containers()
                .filter(|container| container.state.running.is_some())
                .filter_map(|container| Some(container.id.split_once("://")?.1.to_owned()))
                .collect(),
            drivers: spec
                .volumes
                .iter()
                .filter_map(|it| Some(it.csi.as_ref()?.driver.clone()))
                .collect(),
            claims: spec.volumes.iter().filter_map(claim).collect(),
            tolerations: spec.tolerations,
            uid: metadata.uid,
            name: PodName { namespace: metadata.namespace, name: metadata.name },
            labels: metadata.labels,
        }
    }
}

impl kube::Resource for Pod {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Pod".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "pods".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}
