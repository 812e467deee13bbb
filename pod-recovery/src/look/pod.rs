//! A pod, reduced to the facts that the decisions need.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use common::api::pod::{self as api, Toleration};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Taint;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

/// The reasons for which a kubelet rejects a pod or shuts it down, besides `OutOf...`.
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
const DEFAULT_GRACE: i64 = 30;

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "api::Pod")]
pub struct Pod {
    /// Only the fields that a watch needs.
    meta: ObjectMeta,
    pub uid: String,
    pub name: PodName,
    pub labels: BTreeMap<String, String>,
    /// In RFC 3339, which sorts as text. It is compared only with the times of other pods.
    pub created: String,
    /// A container has started more than once, as after a reboot.
    pub has_restarts: bool,
    /// The pod's controller.
    pub owner: Option<Owner>,
    pub mirror: bool,
    pub opted_out: bool,
    pub terminating: bool,
    /// The pod has succeeded or failed, other than by a rejection.
    pub finished: bool,
    pub succeeded: bool,
    /// The kubelet's reason, if it rejected the pod, shut it down with the node, or evicted it for good.
    pub rejected: Option<String>,
    /// When that happened, if the pod still shows it. It has the same form as `created`.
    pub rejected_at: Option<String>,
    /// The pod has lost its containers, as in a reboot, and the kubelet has not started them again.
    pub unknown: bool,
    /// What the containers' statuses give as a cause, if the pod is not Ready.
    pub why_down: Option<String>,
    /// This is the API server's view, which may be from the last boot. So are `containers` and `ip`.
    pub ready: bool,
    pub has_unmet_condition: bool,
    /// The IDs of the running containers.
    pub containers: Vec<String>,
    pub ip: String,
    /// The drivers of the inline CSI volumes.
    pub drivers: Vec<String>,
    pub claims: Vec<String>,
    /// The kubelet starts each container again, whatever its exit code.
    pub always_restarts: bool,
    /// The pod asks for an extended resource or has a resource claim.
    pub has_devices: bool,
    /// How long the containers get to stop.
    pub grace: Duration,
    /// The names of the containers that stop last.
    pub sidecars: Vec<String>,
    tolerations: Vec<Toleration>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

impl Pod {
    /// Whether the pod is meant to run.
    pub fn is_active(&self) -> bool {
        !self.terminating && !self.finished && self.rejected.is_none()
    }

    /// Whether it is a fault if the pod is down.
    pub fn should_stay_up(&self) -> bool {
        self.is_active() && self.always_restarts && !self.opted_out
    }

    /// Whether it keeps its own replacement from being made, which needs the same name.
    pub fn blocks_replacement(&self) -> bool {
        let is_stateful = self.owner.as_ref().is_some_and(|it| it.kind == "StatefulSet");
        self.terminating && is_stateful && !self.opted_out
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

impl From<api::Pod> for Pod {
    fn from(api::Pod { metadata, spec, status }: api::Pod) -> Self {
        let ready = condition(&status, "Ready").is_some_and(|it| it.status == "True");
        let controller = metadata.owner_references.iter().find(|owner| owner.controller).cloned();
        let owner = controller.map(|it| Owner { kind: it.kind, name: it.name, uid: it.uid });
        let recover = metadata.annotations.recover.as_deref();
        let opted_out = recover.is_some_and(|it| it.trim().eq_ignore_ascii_case("false"));
        let always_restarts = always_restarts(&spec);
        // A controller replaces a pod that the kubelet has evicted, as on a full disk. Any other is down for good.
        let is_evicted = status.reason == "Evicted" && status.phase == "Failed";
        let is_lost = is_evicted && owner.is_none() && always_restarts && !opted_out;
        let rejected = (is_lost || is_rejected(&spec, &status)).then(|| status.reason.clone());
        let containers = spec.init_containers.iter().chain(&spec.containers);
        let mut limits = containers.flat_map(|it| it.resources.limits.keys());
        let sidecars = spec.init_containers.iter();
        let sidecars = sidecars.filter(|it| it.restart_policy.as_deref() == Some("Always"));
        let grace = spec.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE);
        let inline_volumes = spec.volumes.iter().filter_map(|it| it.csi.as_ref());
        Self {
            has_restarts: statuses(&status).any(|it| it.restart_count > 0),
            mirror: metadata.annotations.mirror.is_some()
                || owner.as_ref().is_some_and(|it| it.kind == "Node"),
            owner,
            opted_out,
            terminating: metadata.deletion_timestamp.is_some(),
            finished: rejected.is_none() && matches!(&*status.phase, "Succeeded" | "Failed"),
            succeeded: rejected.is_none() && status.phase == "Succeeded",
            rejected_at: rejected.as_ref().and_then(|_| rejection_time(&metadata, &status)),
            rejected,
            unknown: !ready && (status.phase == "Unknown" || has_lost_its_containers(&status)),
            why_down: match metadata.deletion_timestamp {
                Some(_) => Some("it is still terminating".into()),
                None => why_down(&status),
            },
            ready,
            has_unmet_condition: status.conditions.iter().any(is_unmet),
            containers: statuses(&status)
                .filter(|it| it.state.running.is_some())
                .filter_map(|it| Some(it.id.split_once("://")?.1.to_owned()))
                .collect(),
            ip: status.pod_ip.clone(),
            drivers: inline_volumes.map(|it| it.driver.clone()).collect(),
            claims: spec.volumes.iter().filter_map(|it| claim_name(&metadata.name, it)).collect(),
            always_restarts,
            has_devices: !spec.resource_claims.is_empty() || limits.any(|name| name.contains('/')),
            grace: Duration::from_secs(grace.try_into().unwrap_or_default()),
            sidecars: sidecars.map(|it| it.name.clone()).collect(),
            tolerations: spec.tolerations,
            meta: ObjectMeta {
                uid: Some(metadata.uid.clone()),
                resource_version: metadata.resource_version,
                ..ObjectMeta::default()
            },
            uid: metadata.uid,
            name: PodName { namespace: metadata.namespace, name: metadata.name },
            labels: metadata.labels,
            created: metadata.creation_timestamp.unwrap_or_default(),
        }
    }
}

fn statuses(status: &api::Status) -> impl Iterator<Item = &api::ContainerStatus> {
    status.init_container_statuses.iter().chain(&status.container_statuses)
}

fn condition<'a>(status: &'a api::Status, kind: &str) -> Option<&'a api::Condition> {
    status.conditions.iter().find(|it| it.kind == kind)
}

/// The kubelet's reasons take turns while it tries again. The result stays the same meanwhile,
/// because each change of a problem is logged, and written to the Node.
fn why_down(status: &api::Status) -> Option<String> {
    const HAS_FAILED: &str = "a container has failed";
    let mut ends =
        statuses(status).flat_map(|it| [&it.state.terminated, &it.last_state.terminated]);
    let is_failure =
        |end: &api::StateDetails| matches!(&*end.reason, "Error" | "OOMKilled" | "StartError");
    let mut reasons = statuses(status).filter_map(|it| Some(&*it.state.waiting.as_ref()?.reason));
    let why = match reasons.find(|it| !matches!(*it, "" | "PodInitializing")) {
        Some("ErrImagePull" | "ImagePullBackOff") => "an image cannot be pulled",
        Some("CrashLoopBackOff" | "RunContainerError") => HAS_FAILED,
        Some(reason) => reason,
        None => ends.any(|end| end.as_ref().is_some_and(is_failure)).then_some(HAS_FAILED)?,
    };
    Some(why.into())
}

fn is_unmet(condition: &api::Condition) -> bool {
    let is_normally_false = condition.kind.starts_with("PodResize")
        || matches!(&*condition.kind, "DisruptionTarget" | "AllContainersRestarting");
    condition.status != "True" && !is_normally_false
}

fn is_rejected(spec: &api::Spec, status: &api::Status) -> bool {
    // If its containers exit cleanly at a shutdown, even a pod that should run for ever is Succeeded.
    let was_interrupted =
        status.phase == "Failed" || status.phase == "Succeeded" && spec.restart_policy == "Always";
    was_interrupted && (status.reason.starts_with("OutOf") || REJECTIONS.contains(&&*status.reason))
}

fn rejection_time(metadata: &api::Metadata, status: &api::Status) -> Option<String> {
    if matches!(&*status.reason, "Shutdown" | "Terminated") {
        return condition(status, "Ready")?.last_transition_time.clone();
    }
    // A rejection writes a status without containers. If it has some, it has been written again since.
    let writes = metadata.managed_fields.iter().filter(|it| it.subresource == "status");
    writes.filter_map(|it| it.time.clone()).max().filter(|_| statuses(status).next().is_none())
}

fn has_lost_its_containers(status: &api::Status) -> bool {
    // Only containerd gives this reason. CRI-O wipes its containers at a boot, or says "Error".
    let has_unknown_reason = statuses(status)
        .any(|it| it.state.terminated.as_ref().is_some_and(|end| end.reason == "Unknown"));
    let has_run = statuses(status)
        .any(|it| it.state.terminated.is_some() || it.last_state.terminated.is_some());
    let has_no_sandbox = matches!(&*status.phase, "Pending" | "Running")
        && condition(status, "PodReadyToStartContainers").is_some_and(|it| it.status == "False");
    // While an init container runs, the others still show how the reboot ended them.
    let is_running = statuses(status).any(|it| it.state.running.is_some());
    !is_running && (has_unknown_reason || has_run && has_no_sandbox)
}

fn always_restarts(spec: &api::Spec) -> bool {
    let has_policy = |it: &api::Container, policy| it.restart_policy.as_deref() == Some(policy);
    spec.restart_policy == "Always"
        && spec.containers.iter().all(|it| it.restart_policy.is_none() || has_policy(it, "Always"))
        && !spec.init_containers.iter().any(|it| has_policy(it, "Never"))
}

fn claim_name(pod: &str, volume: &api::Volume) -> Option<String> {
    let named = volume.persistent_volume_claim.as_ref().map(|it| it.claim_name.clone());
    named.or_else(|| volume.ephemeral.as_ref().map(|_| format!("{pod}-{}", volume.name)))
}

impl k8s_openapi::Resource for Pod {
    type Scope = NamespaceResourceScope;

    const API_VERSION: &str = "v1";
    const GROUP: &str = "";
    const KIND: &str = "Pod";
    const URL_PATH_SEGMENT: &str = "pods";
    const VERSION: &str = "v1";
}

impl k8s_openapi::Metadata for Pod {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.meta
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}
