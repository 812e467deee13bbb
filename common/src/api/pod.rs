//! The fields of a pod that Relight's daemons read, under their Kubernetes names.
//!
//! `k8s_openapi`'s `Pod` would parse every field, which costs memory and much code in each executable.
//! A field that is absent has its default.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: Option<String>,
    pub creation_timestamp: Option<String>,
    /// When the grace period of a deleted pod ends.
    pub deletion_timestamp: Option<String>,
    /// The kubelet sets this to 0 when it has finished with a deleted pod.
    pub deletion_grace_period_seconds: Option<i64>,
    pub labels: BTreeMap<String, String>,
    pub annotations: Annotations,
    pub owner_references: Vec<OwnerReference>,
    pub managed_fields: Vec<ManagedFields>,
}

/// When one client last changed the pod, by the API server's clock.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ManagedFields {
    pub subresource: String,
    pub time: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Annotations {
    /// Set on the mirror of a static pod. It is the UID by which the kubelet knows that pod.
    #[serde(rename = "kubernetes.io/config.mirror")]
    pub mirror: Option<String>,
    #[serde(rename = "relight.dev/recover")]
    pub recover: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct OwnerReference {
    pub kind: String,
    pub name: String,
    pub uid: String,
    pub controller: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub restart_policy: String,
    pub tolerations: Vec<Toleration>,
    pub volumes: Vec<Volume>,
    pub termination_grace_period_seconds: Option<i64>,
    pub init_containers: Vec<Container>,
    pub containers: Vec<Container>,
    pub resource_claims: Vec<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub restart_policy: Option<String>,
    pub resources: Resources,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub limits: BTreeMap<String, IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Toleration {
    pub key: String,
    pub operator: String,
    pub value: String,
    pub effect: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub name: String,
    pub csi: Option<VolumeSource>,
    pub persistent_volume_claim: Option<VolumeSource>,
    pub ephemeral: Option<VolumeSource>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSource {
    pub driver: String,
    pub claim_name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub phase: String,
    pub reason: String,
    #[serde(rename = "podIP")]
    pub pod_ip: String,
    pub conditions: Vec<Condition>,
    pub init_container_statuses: Vec<ContainerStatus>,
    pub container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub last_transition_time: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    #[serde(rename = "containerID")]
    pub id: String,
    pub restart_count: u64,
    pub state: ContainerState,
    pub last_state: ContainerState,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct ContainerState {
    pub waiting: Option<StateDetails>,
    pub running: Option<StateDetails>,
    pub terminated: Option<StateDetails>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct StateDetails {
    pub reason: String,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn fields_are_read_under_their_kubernetes_names_and_may_be_absent() {
        let Pod { metadata, spec, status } = serde_json::from_value(json!({
            "metadata": {
                "deletionGracePeriodSeconds": 0,
                "annotations": {"kubernetes.io/config.mirror": "hash", "other": "ignored"},
            },
            "status": {
                "podIP": "10.0.0.7",
                "containerStatuses": [{"containerID": "cri-o://c", "restartCount": 2}],
            },
        }))
        .unwrap();
        assert_eq!(metadata.deletion_grace_period_seconds, Some(0));
        assert_eq!(metadata.annotations.mirror.as_deref(), Some("hash"));
        let container = &status.container_statuses[0];
        assert_eq!((&*container.id, container.restart_count), ("cri-o://c", 2));
        assert!(status.pod_ip == "10.0.0.7" && spec.containers.is_empty());
    }
}
