//! Stands in for the snapshot-controller and its CRDs, which are in no package. It makes the objects that the real one does.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::manifests::{claim, with};
use crate::{Lab, Namespace, wait};

const GROUP: &str = "snapshot.storage.k8s.io";

pub fn install_api(lab: &Lab) -> Result<()> {
    for (kind, scope) in [("VolumeSnapshot", "Namespaced"), ("VolumeSnapshotContent", "Cluster")] {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{GROUP}"), "annotations": {"api-approved.kubernetes.io": "unapproved"}},
            "spec": {
                "group": GROUP,
                "scope": scope,
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}}],
            },
        });
        lab.kubectl_with(&["apply", "-f", "-"], definition.to_string().as_bytes())?;
        wait::until("the API server serves it", || lab.kubectl(&format!("get {plural}")))?;
    }
    Ok(())
}

/// Takes a snapshot of a claim, and waits until it is ready. Its content has the same name.
pub fn take(namespace: &Namespace<'_>, name: &str, claim: &str) -> Result<Value> {
    ask(namespace, name, source(namespace, claim)?)
}

/// Like [`take`], for a content with any `source`.
pub fn ask(namespace: &Namespace<'_>, name: &str, source: Value) -> Result<Value> {
    create_content(namespace, name, source)?;
    wait::until(&format!("the snapshot {name} is ready"), || {
        let content = namespace.get(&format!("volumesnapshotcontent/{name}"))?;
        ensure!(content["status"]["readyToUse"] == true, "{}", content["status"]);
        Ok(content)
    })
}

/// Like [`take`], and does not wait. It can be repeated.
pub fn begin(namespace: &Namespace<'_>, name: &str, claim: &str) -> Result<()> {
    create_content(namespace, name, source(namespace, claim)?)
}

fn source(namespace: &Namespace<'_>, claim: &str) -> Result<Value> {
    Ok(json!({"volumeHandle": namespace.volume_of(claim)?}))
}

fn create_content(namespace: &Namespace<'_>, name: &str, source: Value) -> Result<()> {
    let uid = bind(namespace, name, name)?;
    let mut content = object("VolumeSnapshotContent", name);
    content["metadata"]["finalizers"] =
        json!(["snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"]);
    content["spec"] = json!({
        "driver": "local.csi.relight.dev",
        "deletionPolicy": "Delete",
        "source": source,
        "volumeSnapshotRef": {"namespace": namespace.name, "name": name, "uid": uid},
    });
    namespace.apply(&[content])
}

/// Makes a VolumeSnapshot whose status names `content`, and returns its UID.
pub fn bind(namespace: &Namespace<'_>, name: &str, content: &str) -> Result<String> {
    namespace.apply(&[object("VolumeSnapshot", name)])?;
    let status = json!({"status": {"boundVolumeSnapshotContentName": content}});
    namespace.kubectl(&format!(
        "patch volumesnapshot {name} --subresource=status --type=merge -p {status}"
    ))?;
    let snapshot = namespace.get(&format!("volumesnapshot/{name}"))?;
    Ok(snapshot["metadata"]["uid"].as_str().context("it has no UID")?.into())
}

/// Returns once the content has gone.
pub fn delete(namespace: &Namespace<'_>, name: &str) -> Result<()> {
    release(namespace, name, "--timeout=120s")
}

/// Like [`delete`], and does not wait. It can be repeated.
pub fn begin_deletion(namespace: &Namespace<'_>, name: &str) -> Result<()> {
    release(namespace, name, "--wait=false")
}

fn release(namespace: &Namespace<'_>, name: &str, wait: &str) -> Result<()> {
    let released = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted=yes";
    let by_name = format!("--field-selector metadata.name={name}");
    namespace.kubectl(&format!("annotate volumesnapshotcontent {by_name} {released}"))?;
    namespace
        .kubectl(&format!("delete volumesnapshotcontent,volumesnapshot {by_name} {wait}"))
        .map(drop)
}

/// A claim that starts with the data of a snapshot.
pub fn restored(name: &str, size: &str, snapshot: &str) -> Value {
    let source = json!({"apiGroup": GROUP, "kind": "VolumeSnapshot", "name": snapshot});
    with(claim(name, size), "spec.dataSource", source)
}

fn object(kind: &str, name: &str) -> Value {
    json!({"apiVersion": format!("{GROUP}/v1"), "kind": kind, "metadata": {"name": name}})
}
