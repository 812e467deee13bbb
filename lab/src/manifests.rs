//! Builds the Kubernetes manifests that the demo, the tests and the benchmarks apply.

use serde_json::{Value, json};

pub const RESTART_LABEL: &str = "restart-on-reboot";
pub const KVM: &str = "devices.relight.dev/kvm";
/// A shell command that succeeds only in a pod that can open `/dev/kvm`.
pub const OPEN_KVM: &str = "test -c /dev/kvm && exec 3<>/dev/kvm";

/// Sets the field at `path`, such as `spec.containers.0.image`, and returns the object.
pub fn with(mut object: Value, path: &str, value: Value) -> Value {
    *path.split('.').fold(&mut object, |inner, key| match key.parse::<usize>() {
        Ok(index) => &mut inner[index],
        Err(_) => &mut inner[key],
    }) = value;
    object
}

/// A bare pod that does nothing.
pub fn pod(name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {"terminationGracePeriodSeconds": 1, "containers": [{"name": "main", "image": "lab/busybox:1"}]},
    })
}

/// Adds the label that asks pod-recovery to restart the pod after each boot.
pub fn labelled(pod: Value) -> Value {
    with(pod, &format!("metadata.labels.{RESTART_LABEL}"), json!("true"))
}

/// Mounts `claim` on `/data`.
pub fn mounting(pod: Value, claim: &str) -> Value {
    let pod = with(
        pod,
        "spec.volumes",
        json!([{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]),
    );
    with(pod, "spec.containers.0.volumeMounts", json!([{"name": "data", "mountPath": "/data"}]))
}

/// Runs the pod as a user other than root, with no capabilities.
pub fn unprivileged(pod: Value) -> Value {
    let context = json!({"runAsUser": 1000, "runAsGroup": 1000, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    with(pod, "spec.containers.0.securityContext", context)
}

/// Requests one device of the extended resource `resource`.
pub fn asking_for(pod: Value, resource: &str) -> Value {
    with(pod, "spec.containers.0.resources.limits", json!({resource: 1}))
}

/// Mounts the node's programs and libraries, so that the pod can run `lab-probe`.
pub fn with_node_programs(pod: Value) -> Value {
    let folders =
        [("usr", "/usr", "/usr"), ("lib", "/usr/lib", "/lib"), ("lib64", "/usr/lib64", "/lib64")];
    let pod = with(
        pod,
        "spec.volumes",
        json!(folders.map(|(name, path, _)| json!({"name": name, "hostPath": {"path": path}}))),
    );
    with(
        pod,
        "spec.containers.0.volumeMounts",
        json!(
            folders
                .map(|(name, _, path)| json!({"name": name, "mountPath": path, "readOnly": true}))
        ),
    )
}

/// Adds the node selector `lab/fit=yes`. The kubelet rejects the pod if the Node lacks that label.
pub fn choosy(pod: Value) -> Value {
    with(pod, "spec.nodeSelector", json!({"lab/fit": "yes"}))
}

pub fn daemon_set(pod: &Value) -> Value {
    with(workload("DaemonSet", pod, 1), "spec.replicas", Value::Null)
}

/// A Job whose pod runs `script`.
pub fn job(pod: Value, restart_policy: &str, script: &str) -> Value {
    let pod = with(pod, "spec.containers.0.command", json!(["sh", "-c", script]));
    let pod = with(pod, "spec.restartPolicy", json!(restart_policy));
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": pod["metadata"]["name"]},
        "spec": {"template": {"metadata": {"labels": pod["metadata"]["labels"]}, "spec": pod["spec"]}},
    })
}

/// A Deployment or a StatefulSet of copies of `pod`.
pub fn workload(kind: &str, pod: &Value, replicas: u32) -> Value {
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": pod["metadata"]["name"]},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": pod["metadata"]["name"]}},
            "template": {"metadata": {"labels": pod["metadata"]["labels"]}, "spec": pod["spec"]},
        },
    })
}

pub fn claim(name: &str, size: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name},
        "spec": {"storageClassName": "relight-local", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}},
    })
}

pub fn class(name: &str, parameters: Value) -> Value {
    json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": name},
        "provisioner": "local.csi.relight.dev",
        "volumeBindingMode": "WaitForFirstConsumer",
        "allowVolumeExpansion": true,
        "parameters": parameters,
    })
}

/// The StorageClasses that [`claim_of_kind`] refers to.
pub fn classes() -> [Value; 3] {
    [
        class("xfs", json!({"backend": "image", "fsType": "xfs"})),
        class("ext4", json!({"backend": "image", "fsType": "ext4"})),
        class("directory", json!({"backend": "directory"})),
    ]
}

/// A claim for one `kind` of volume: `xfs`, `ext4`, `directory` or `block`.
pub fn claim_of_kind(name: &str, kind: &str, mebibytes: u64) -> Value {
    let claim = claim(name, &format!("{mebibytes}Mi"));
    match kind {
        "block" => with(claim, "spec.volumeMode", json!("Block")),
        _ => with(claim, "spec.storageClassName", json!(kind)),
    }
}

/// Attaches a claim from [`claim_of_kind`]: as `/dev/data` if it is `block`, or else on `/data`.
pub fn using_kind(pod: Value, claim: &str, kind: &str) -> Value {
    let mut pod = mounting(pod, claim);
    if kind != "block" {
        return pod;
    }
    // With a null there, a second `apply` would try to remove the mount of the pod's token.
    pod["spec"]["containers"][0].as_object_mut().map(|it| it.remove("volumeMounts"));
    with(
        pod,
        "spec.containers.0.volumeDevices",
        json!([{"name": "data", "devicePath": "/dev/data"}]),
    )
}
