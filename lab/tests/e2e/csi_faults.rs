//! csi-plugin when the power, the API server or the cluster's memory fails.

use anyhow::{Result, ensure};
use relight_lab::manifests::{claim, class, mounting, pod, with};
use relight_lab::writers::Writers;
use relight_lab::{NODE, Namespace, wait};
use serde_json::json;

use crate::claims::{POOL, of_class, raw, volume_of};

crate::runner::tests! {
    OnNode: a_stateful_set_keeps_every_acknowledged_write_over_cuts,
        pods_do_not_notice_the_daemon_restart,
        only_a_released_pv_with_policy_delete_removes_data,
        a_volume_whose_pv_could_not_be_made_is_reused_or_discarded;
}

fn a_stateful_set_keeps_every_acknowledged_write_over_cuts(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let mut writers = Writers::start(namespace)?;
    for _ in 0..3 {
        let round = writers.cut_under_load()?;
        ensure!(round.lost == 0, "{round:?}");
    }
    writers.stop()
}

fn pods_do_not_notice_the_daemon_restart(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&[claim("data", "16Mi"), mounting(pod("app"), "data")])?;
    namespace.apply(&raw("raw"))?;
    namespace.await_ready(2)?;
    lab.sh("systemctl stop csi-plugin")?;
    namespace.exec("app", "echo kept | dd of=/data/file conv=fsync")?;
    namespace.exec("raw", "echo kept | dd of=/dev/data conv=fsync")?;

    // Without its credential, and under a kubelet that then publishes over the live mounts.
    lab.sh("mv /etc/relight/csi-plugin.kubeconfig /run/; systemctl start csi-plugin; systemctl restart kubelet")?;
    namespace.apply(&[mounting(pod("second"), "data")])?;
    for pod in namespace.await_ready(3)? {
        ensure!(pod["status"]["containerStatuses"][0]["restartCount"] == 0);
    }
    ensure!(
        namespace.exec("second", "cat /data/file")? == "kept"
            && namespace.exec("raw", "head -c 4 /dev/data")? == "kept"
    );
    lab.sh("mv /run/csi-plugin.kubeconfig /etc/relight/; sync -f /").map(drop)
}

fn only_a_released_pv_with_policy_delete_removes_data(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    let names = ["retained", "lost", "early"];
    namespace.apply(&[
        with(class("keep", json!({})), "reclaimPolicy", json!("Retain")),
        of_class(claim("retained", "16Mi"), "keep"),
        claim("lost", "16Mi"),
        claim("early", "16Mi"),
    ])?;
    namespace.apply(&names.map(|name| mounting(pod(name), name)))?;
    namespace.await_ready(3)?;
    for name in names {
        namespace.exec(name, &format!("echo {name} >/data/file"))?;
    }
    let [retained, lost, early] = [
        volume_of(namespace, names[0])?,
        volume_of(namespace, names[1])?,
        volume_of(namespace, names[2])?,
    ];
    namespace.kubectl("delete pods --all")?;

    // One PV vanishes while it is bound, as in a restore of an older etcd. Another is deleted before its claim.
    lab.kubectl(&format!("delete pv {lost} {early} --wait=false"))?;
    lab.kubectl(&format!(
        r#"patch pv {lost} --type=merge -p {{"metadata":{{"finalizers":null}}}}"#
    ))?;
    namespace.kubectl("delete pvc retained lost")?;
    lab.kubectl(&format!(
        "wait pv/{retained} --for=jsonpath={{.status.phase}}=Released --timeout=120s"
    ))?;
    lab.kubectl(&format!("delete pv {retained}"))?;
    lab.sh("systemctl restart csi-plugin")?;
    namespace.kubectl("delete pvc early")?;
    wait::until("the released volume has gone", || {
        lab.sh(&format!("test ! -e {POOL}/live/{early}"))
    })?;

    for id in [&retained, &lost] {
        lab.try_sh("csi-plugin status")?.expect(3, &format!("csi-plugin recover {id}"))?;
        lab.kubectl_with(
            &["apply", "-f", "-"],
            lab.sh(&format!("csi-plugin recover {id}"))?.as_bytes(),
        )?;
    }
    namespace.apply(&["retained", "lost"].map(|name| mounting(pod(name), name)))?;
    namespace.await_ready(2)?;
    for (name, id) in [("retained", retained), ("lost", lost)] {
        ensure!(namespace.exec(name, "cat /data/file")? == name);
        lab.kubectl(&format!(
            r#"patch pv {id} -p {{"spec":{{"persistentVolumeReclaimPolicy":"Delete"}}}}"#
        ))?;
    }
    namespace.clear()?;
    lab.kubectl("delete storageclass keep")?;
    lab.try_sh("csi-plugin status")?.expect(0, "0 volumes").map(drop)
}

fn a_volume_whose_pv_could_not_be_made_is_reused_or_discarded(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    let volumes = |count: usize| {
        wait::until(&format!("the pool has {count} volumes"), || {
            lab.sh(&format!("test $(ls {POOL}/live | wc -l) = {count}; ls -i {POOL}/live"))
        })
    };
    lab.kubectl(r#"patch clusterrole relight-csi-node --type=json -p [{"op":"replace","path":"/rules/0/verbs","value":["get","list","watch"]}]"#)?;
    let chosen = |name| {
        with(
            claim(name, "16Mi"),
            "metadata.annotations",
            json!({"volume.kubernetes.io/selected-node": NODE}),
        )
    };
    namespace.apply(&[chosen("wanted"), chosen("dropped")])?;
    volumes(2)?;
    namespace.await_event("wanted", "cannot create resource")?;

    lab.sh("sync -f /")?;
    lab.cut()?;
    namespace.kubectl("delete pvc dropped")?;
    lab.boot()?;
    let kept = volumes(1)?;
    lab.sh("csi-plugin setup")?;
    wait::until("the claim is bound", || volume_of(namespace, "wanted"))?;
    ensure!(volumes(1)? == kept, "the volume was made twice");
    lab.await_node()
}
