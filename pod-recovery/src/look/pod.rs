//! All that the decisions need of a pod.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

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

/// Kubernetes' default for `terminationGracePeriodSeconds`.
const USUAL_GRACE: i64 = 30;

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
    /// It has lost its containers, as in a reboot, and the kubelet has not started them again.
    pub unknown: bool,
    /// As the API server has it, which may be from the last boot.
    pub ready: bool,
    pub has_unmet_condition: bool,
    /// The IDs of its running containers.
    pub containers: Vec<String>,
    /// The drivers of its inline CSI volumes.
    pub drivers: Vec<String>,
    pub claims: Vec<String>,
    /// The kubelet starts each of its containers again, however that ended.
    pub always_restarts: bool,
    /// It asks for an extended resource or has a resource claim.
    pub has_devices: bool,
    pub shutdown: Shutdown,
    tolerations: Vec<Toleration>,
}

/// How a pod's containers are to be stopped.
#[derive(Clone, Debug)]
pub struct Shutdown {
    pub grace: Duration,
    /// The names of those that stop last.
    pub sidecars: Vec<String>,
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
        // Only containerd gives that reason. CRI-O wipes its containers at a boot, or says "Error".
        let has_lost_its_sandbox = matches!(&*status.phase, "Pending" | "Running")
            && status
                .conditions
                .iter()
                .any(|it| it.kind == "PodReadyToStartContainers" && it.status == "False")
            && containers()
                .any(|it| it.state.terminated.is_some() || it.last_state.terminated.is_some());
        // While an init container runs, the others still show how the reboot ended them.
        let is_dead = containers().all(|it| it.state.running.is_none())
            && (has_lost_its_sandbox || containers().any(is_unknown));
        let is_always = |policy: &str| policy == "Always";
        let mut limits = spec
            .init_containers
            .iter()
            .chain(&spec.containers)
            .flat_map(|it| it.resources.limits.keys());
        let sidecars = spec
            .init_containers
            .iter()
            .filter(|it| it.restart_policy.as_deref().is_some_and(is_always));
        let grace = spec.termination_grace_period_seconds.unwrap_or(USUAL_GRACE);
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
            unknown: !ready && (status.phase == "Unknown" || is_dead),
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
            always_restarts: is_always(&spec.restart_policy)
                && spec
                    .containers
                    .iter()
                    .all(|it| it.restart_policy.as_deref().is_none_or(is_always))
                && spec
                    .init_containers
                    .iter()
                    .all(|it| it.restart_policy.as_deref() != Some("Never")),
            has_devices: !spec.resource_claims.is_empty() || limits.any(|name| name.contains('/')),
            shutdown: Shutdown {
                grace: Duration::from_secs(grace.try_into().unwrap_or_default()),
                sidecars: sidecars.map(|it| it.name.clone()).collect(),
            },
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
