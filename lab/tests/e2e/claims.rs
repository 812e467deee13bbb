//! Tests of csi-plugin from the point of view of a claim's owner.

use anyhow::{Context, Result, ensure};
use relight_lab::manifests::{claim, class, mounting, pod, unprivileged, with};
use relight_lab::{Lab, NODE, Namespace, wait};
use serde_json::{Value, json};

crate::runner::tests! {
    OnNode: a_claim_gets_a_volume_with_a_real_limit_that_goes_with_it_and_can_come_back,
        modes_options_and_ephemeral_volumes_work_through_the_kubelet,
        read_write_once_pod_passes_from_pod_to_pod,
        a_host_path_moves_into_a_claim,
        a_claim_grows_under_its_pod,
        a_claim_that_cannot_be_served_says_why;
}

pub const POOL: &str = "/var/lib/relight/volumes";

pub fn set_policy(lab: &Lab, pvs: &str, policy: &str) -> Result<()> {
    let patch = json!({"spec": {"persistentVolumeReclaimPolicy": policy}});
    lab.kubectl(&format!("patch pv {pvs} -p {patch}")).map(drop)
}

fn a_claim_gets_a_volume_with_a_real_limit_that_goes_with_it_and_can_come_back(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&[claim("data", "32Mi"), mounting(pod("app"), "data")])?;
    namespace.await_ready(1)?;
    let id = namespace.volume_of("data")?;
    let rule = &lab.get(&format!("pv/{id}"))?["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
        [0]["matchExpressions"][0];
    ensure!(
        *rule == json!({"key": "topology.relight.dev/node", "operator": "In", "values": [NODE]})
    );

    let said = namespace.exec(
        "app",
        "echo kept >/data/file; ! dd if=/dev/zero of=/data/fill bs=1M count=40 2>&1",
    )?;
    ensure!(said.contains("No space left"), "{said}");
    ensure!(namespace.exec("app", "rm /data/fill; cat /data/file")? == "kept");

    let status: Value = serde_json::from_str(&lab.sh("csi-plugin status -o json")?)?;
    let item = &status["items"][0];
    let expected = json!([id, namespace.name, "data", "image", 32 << 20, true]);
    ensure!(
        json!(
            ["volume", "namespace", "claim", "backend", "sizeBytes", "hasPv"]
                .map(|field| &item[field])
        ) == expected,
        "{item}"
    );
    ensure!(item["usedBytes"].is_u64() && item["mounts"][0].is_string(), "{item}");

    namespace.clear()?;
    check_pool_is_empty(lab)?;

    let again = format!("csi-plugin recover {id} --claim {}/again", namespace.name);
    apply_output(namespace, &again)?;
    namespace.apply(&[mounting(pod("app"), "again")])?;
    namespace.await_ready(1)?;
    ensure!(namespace.exec("app", "cat /data/file")? == "kept");
    discard(namespace, &id)
}

fn apply_output(namespace: &Namespace<'_>, command: &str) -> Result<()> {
    let list: Value = serde_json::from_str(&namespace.lab.sh(command)?)?;
    namespace.apply(list["items"].as_array().context("it has printed no list")?)
}

fn check_pool_is_empty(lab: &Lab) -> Result<()> {
    let left = lab.sh(&format!(
        "find {POOL} -mindepth 2 ! -path '*/deleted/*'; losetup -a | grep {POOL} || true"
    ))?;
    ensure!(left.is_empty(), "{left}");
    Ok(())
}

/// Deletes a volume whose PV has policy Retain, and all else in the namespace.
fn discard(namespace: &Namespace<'_>, id: &str) -> Result<()> {
    let lab = namespace.lab;
    let revision = || {
        anyhow::Ok(
            lab.get(&format!("pv/{id}"))?["metadata"]["annotations"]["relight.dev/revision"]
                .clone(),
        )
    };
    wait::until("the PV is recorded", || revision()?.as_str().map(drop).context("it is not"))?;
    let before = revision()?;
    set_policy(lab, id, "Delete")?;
    wait::until("its policy is recorded", || {
        (revision()? != before).then_some(()).context("it is not")
    })?;
    namespace.clear()?;
    lab.sh(&format!("csi-plugin purge {id}")).and_then(|_| check_pool_is_empty(lab))
}

fn a_host_path_moves_into_a_claim(namespace: &Namespace<'_>) -> Result<()> {
    let (lab, old) = (namespace.lab, "/var/tmp/old-volume");
    let volumes = json!([{"name": "data", "hostPath": {"path": old, "type": "DirectoryOrCreate"}}]);
    namespace.apply(&[with(mounting(pod("old"), "none"), "spec.volumes", volumes)])?;
    namespace.await_ready(1)?;
    namespace.exec("old", "echo moved >/data/file")?;
    let import = format!("csi-plugin import {}/data --from {old}", namespace.name);
    lab.try_sh(&import)?.expect(1, "stop its pod")?;
    lab.try_sh(&format!("mkdir {old}/part; {import}/part"))?.expect(1, "stop its pod")?;

    namespace.clear()?;
    apply_output(namespace, &import)?;
    namespace.apply(&[mounting(pod("new"), "data")])?;
    namespace.await_ready(1)?;
    ensure!(namespace.exec("new", "cat /data/file")? == "moved");
    lab.sh(&format!("grep moved {old}/file; rm -r {old}"))?;
    discard(namespace, &namespace.volume_of("data")?)
}

pub fn of_class(claim: Value, class: &str) -> Value {
    with(claim, "spec.storageClassName", json!(class))
}

/// A claim for raw block, and a pod that has it as `/dev/data`.
pub fn raw(name: &str) -> [Value; 2] {
    let pod = with(mounting(pod(name), name), "spec.containers.0.volumeMounts", json!([]));
    let pod = with(
        pod,
        "spec.containers.0.volumeDevices",
        json!([{"name": "data", "devicePath": "/dev/data"}]),
    );
    [with(claim(name, "16Mi"), "spec.volumeMode", json!("Block")), pod]
}

fn modes_options_and_ephemeral_volumes_work_through_the_kubelet(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    let owner = with(
        unprivileged(mounting(pod("owner"), "files")),
        "spec.securityContext.fsGroup",
        json!(2000),
    );
    let reader = with(
        mounting(pod("reader"), "files"),
        "spec.volumes.0.persistentVolumeClaim.readOnly",
        json!(true),
    );
    let part = with(
        mounting(pod("part"), "files"),
        "spec.containers.0.volumeMounts.0.subPath",
        json!("sub"),
    );
    let template = json!({"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": claim("", "16Mi")["spec"]}}});
    namespace.apply(&[
        with(class("folders", json!({"backend": "directory"})), "mountOptions", json!(["noexec"])),
        of_class(claim("files", "1Mi"), "folders"),
        owner,
        with(mounting(pod("scratch"), ""), "spec.volumes.0", template),
    ])?;
    namespace.apply(&raw("raw"))?;
    namespace.await_ready(3)?;
    namespace.exec("owner", "mkdir /data/sub; echo shared >/data/sub/file; test $(stat -c %g /data/sub/file) = 2000; grep '/data .*noexec' /proc/mounts")?;
    namespace.exec("owner", "umask 077; mkdir /data/ssh; chmod g-s /data/ssh; : >/data/ssh/key")?;
    namespace.exec("scratch", "grep '/data ext4' /proc/mounts; echo x >/data/file")?;
    namespace.exec(
        "raw",
        "echo raw | dd of=/dev/data conv=fsync; test $(blockdev --getsize64 /dev/data) = 16777216",
    )?;

    namespace.apply(&[reader, part])?;
    namespace.await_ready(5)?;
    ensure!(
        namespace.exec("reader", "if touch /data/no; then exit 1; fi; cat /data/sub/file")?
            == "shared"
    );
    ensure!(namespace.exec("part", "cat /data/file")? == "shared");

    lab.power_cycle()?;
    namespace.await_ready(5)?;
    ensure!(
        namespace.exec("raw", "head -c 3 /dev/data")? == "raw"
            && namespace.exec("part", "cat /data/file")? == "shared"
    );
    let modes = namespace.exec("owner", "stat -c %a /data/ssh /data/ssh/key")?;
    ensure!(modes == "700\n600", "the pod's private files have the modes {modes}");
    wait::until("the kubelet has the volume's statistics", || {
        let metrics = lab.kubectl(&format!("get --raw /api/v1/nodes/{NODE}/proxy/metrics"))?;
        ensure!(
            metrics.lines().any(|line| line.starts_with("kubelet_volume_stats_capacity_bytes")
                && line.contains("scratch-data"))
        );
        Ok(())
    })?;

    namespace.clear()?;
    lab.kubectl("delete storageclass folders")?;
    check_pool_is_empty(lab)
}

fn read_write_once_pod_passes_from_pod_to_pod(namespace: &Namespace<'_>) -> Result<()> {
    let exclusive = with(claim("data", "16Mi"), "spec.accessModes", json!(["ReadWriteOncePod"]));
    namespace.apply(&[exclusive, mounting(pod("first"), "data")])?;
    namespace.await_ready(1)?;
    namespace.exec("first", "echo handed >/data/file")?;
    namespace.apply(&[mounting(pod("second"), "data")])?;
    namespace.await_event("second", "ReadWriteOncePod")?;
    namespace.kubectl("delete pod first")?;
    namespace.await_ready(1)?;
    ensure!(namespace.exec("second", "cat /data/file")? == "handed");
    Ok(())
}

fn a_claim_grows_under_its_pod(namespace: &Namespace<'_>) -> Result<()> {
    namespace.apply(&[claim("data", "300Mi"), mounting(pod("app"), "data")])?;
    namespace.await_ready(1)?;
    ensure!(namespace.exec("app", "echo kept >/data/file; fallocate -l 400M /data/large").is_err());

    namespace.apply(&[claim("data", "600Mi")])?;
    namespace
        .kubectl("wait pvc/data --for=jsonpath={.status.capacity.storage}=600Mi --timeout=120s")?;
    ensure!(namespace.exec("app", "fallocate -l 400M /data/large; cat /data/file")? == "kept");
    ensure!(
        namespace.lab.get(&format!("pv/{}", namespace.volume_of("data")?))?["spec"]["capacity"]["storage"]
            == "600Mi"
    );
    ensure!(namespace.await_ready(1)?[0]["status"]["containerStatuses"][0]["restartCount"] == 0);

    namespace.apply(&[claim("data", "1Ti")])?;
    namespace.await_event("data", "no room")?;
    // A resize that fails must not keep the next pod from its data.
    namespace.kubectl("delete pod app")?;
    namespace.apply(&[mounting(pod("next"), "data")])?;
    namespace.await_ready(1)?;
    namespace.exec("next", "test -s /data/file").map(drop)
}

fn a_claim_that_cannot_be_served_says_why(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    let chosen = json!({"volume.kubernetes.io/selected-node": NODE});
    namespace.apply(&[
        class("typo", json!({"backnd": "image"})),
        with(class("eager", json!({})), "volumeBindingMode", json!("Immediate")),
        with(claim("many", "1Mi"), "spec.accessModes", json!(["ReadWriteMany"])),
        with(
            claim("clone", "1Mi"),
            "spec.dataSource",
            json!({"kind": "PersistentVolumeClaim", "name": "many"}),
        ),
        of_class(claim("typo", "1Mi"), "typo"),
        of_class(claim("eager", "1Mi"), "eager"),
        // This is as if the scheduler had chosen the node from an out-of-date capacity.
        with(claim("late", "1Ti"), "metadata.annotations", chosen),
        claim("huge", "1Ti"),
    ])?;
    namespace.apply(&["many", "clone", "typo", "huge"].map(|name| mounting(pod(name), name)))?;
    for (name, words) in [
        ("many", "ReadWriteMany is not supported"),
        ("clone", "the claim many, is not bound yet"),
        ("typo", "\"backnd\" is unknown"),
        ("eager", "needs WaitForFirstConsumer"),
        ("late", "no room for 1Ti"),
        ("huge", "enough free storage"),
    ] {
        namespace.await_event(name, words)?;
    }
    ensure!(
        namespace.get("pvc/late")?["metadata"]["annotations"]["volume.kubernetes.io/selected-node"]
            .is_null()
    );
    ensure!(lab.list("pv")?.is_empty(), "a PV was made");
    check_pool_is_empty(lab)?;
    lab.kubectl("delete storageclass typo eager")?;
    wait::until("their capacities have gone", || {
        ensure!(lab.list("csistoragecapacities -A")?.len() == 1);
        Ok(())
    })
}
