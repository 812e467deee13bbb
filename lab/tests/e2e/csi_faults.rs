//! Tests of csi-plugin when the power fails, the API server refuses it, or the cluster loses objects.

use anyhow::{Result, ensure};
use relight_lab::manifests::{claim, class, mounting, pod, with};
use relight_lab::writers::Writers;
use relight_lab::{NODE, Namespace, wait};
use serde_json::json;

use crate::claims::{POOL, of_class, raw, set_policy};

crate::runner::tests! {
    OnNode: a_stateful_set_keeps_every_acknowledged_write_over_cuts,
        pods_do_not_notice_the_daemon_restart,
        only_a_released_pv_with_policy_delete_removes_data,
        a_volume_whose_pv_could_not_be_made_is_reused_or_discarded,
        a_pv_from_a_saved_manifest_or_with_a_twin_removes_nothing,
        growth_and_deletion_are_finished_after_a_cut_between_their_steps,
        a_cut_between_a_mount_and_the_start_of_the_watches_holds_up_no_deletion,
        a_claim_that_was_bound_by_hand_is_told_how_to_grow,
        volumes_come_back_from_an_earlier_pool_with_damage_and_a_pod_leaves_without_its_record;
    OnMachine: udev_takes_no_notice_of_what_is_inside_a_raw_volume;
}

fn a_stateful_set_keeps_every_acknowledged_write_over_cuts(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let writers = Writers::start(namespace)?;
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

    // Start it without its credential, and restart the kubelet, which then publishes the live mounts
    // again.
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
        namespace.volume_of(names[0])?,
        namespace.volume_of(names[1])?,
        namespace.volume_of(names[2])?,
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
        set_policy(lab, &id, "Delete")?;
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
    wait::until("the claim is bound", || namespace.volume_of("wanted"))?;
    ensure!(volumes(1)? == kept, "the volume was made twice");
    lab.await_node()
}

/// A claim `data` whose volume holds a file, and that no pod uses. Returns the volume.
fn filled(namespace: &Namespace<'_>, size: &str) -> Result<String> {
    namespace.apply(&[claim("data", size), mounting(pod("app"), "data")])?;
    namespace.await_ready(1)?;
    namespace.exec("app", "echo precious >/data/file")?;
    namespace.kubectl("delete pod app")?;
    namespace.volume_of("data")
}

fn a_pv_from_a_saved_manifest_or_with_a_twin_removes_nothing(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let (lab, id) = (namespace.lab, filled(namespace, "16Mi")?);
    let events = Namespace { lab, name: "default".into() };
    let mut saved = lab.get(&format!("pv/{id}"))?;
    saved["metadata"] = json!({"name": id, "annotations": saved["metadata"]["annotations"]});

    // The second PV has no label, and its node affinity uses another key.
    let twin = with(
        with(saved.clone(), "metadata", json!({"name": "twin"})),
        "spec.claimRef",
        json!(null),
    );
    let twin = with(
        twin,
        "spec.nodeAffinity.required.nodeSelectorTerms.0.matchExpressions.0.key",
        json!("kubernetes.io/hostname"),
    );
    namespace.apply(&[with(twin, "spec.persistentVolumeReclaimPolicy", json!("Retain"))])?;
    namespace.kubectl("delete pvc data")?;
    events.await_event(&id, "the PV twin has the same volume")?;
    lab.kubectl(&format!("delete pv {id}"))?;
    lab.kubectl("delete pv twin")?;

    namespace.apply(&[saved])?;
    events.await_event(&id, "never seen bound")?;
    namespace.apply(&[with(claim("data", "16Mi"), "spec.volumeName", json!(id))])?;
    events.await_event(&id, "still names this PV")?;

    // Follow the advice in the events.
    set_policy(lab, &id, "Retain")?;
    namespace.kubectl(&format!("delete pvc/data pv/{id}"))?;
    lab.kubectl_with(
        &["apply", "-f", "-"],
        lab.sh(&format!("csi-plugin recover {id}"))?.as_bytes(),
    )?;
    namespace.apply(&[mounting(pod("app"), "data")])?;
    namespace.await_ready(1)?;
    ensure!(namespace.exec("app", "cat /data/file")? == "precious");
    set_policy(lab, &id, "Delete")
}

/// The daemon is stopped between two steps by taking away its right to the second.
fn growth_and_deletion_are_finished_after_a_cut_between_their_steps(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let (lab, id) = (namespace.lab, filled(namespace, "300Mi")?);
    let cut_before = |rule: usize, verbs: &str, start: &dyn Fn() -> Result<()>| {
        lab.kubectl(&format!(r#"patch clusterrole relight-csi-node --type=json -p [{{"op":"replace","path":"/rules/{rule}/verbs","value":[{verbs}]}}]"#))?;
        lab.power_cycle()?;
        lab.await_log("csi-plugin", "provisioning the claims")?;
        start()?;
        lab.await_log("csi-plugin", "is forbidden")?;
        lab.cut()?;
        lab.boot()?;
        lab.sh("csi-plugin setup")
    };
    for (rule, verbs, size) in [(0, r#""get","list","watch""#, "400Mi"), (2, r#""get""#, "500Mi")] {
        cut_before(rule, verbs, &|| namespace.apply(&[claim("data", size)]))?;
        namespace.kubectl(&format!(
            "wait pvc/data --for=jsonpath={{.status.capacity.storage}}={size} --timeout=120s"
        ))?;
    }
    cut_before(0, r#""get","list","watch","patch""#, &|| {
        namespace.kubectl("delete pvc data").map(drop)
    })?;
    namespace.clear()?;
    lab.sh(&format!("test ! -e {POOL}/live/{id}"))?;
    lab.await_node()
}

/// At a boot the kubelet often reaches the API server before the daemon's watches do. Here they are kept from starting.
fn a_cut_between_a_mount_and_the_start_of_the_watches_holds_up_no_deletion(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    let let_watch_classes = |verbs: &str| {
        lab.kubectl(&format!(r#"patch clusterrole relight-csi-node --type=json -p [{{"op":"test","path":"/rules/4/resources","value":["storageclasses"]}},{{"op":"replace","path":"/rules/4/verbs","value":[{verbs}]}}]"#))
    };
    namespace.apply(&[claim("data", "16Mi"), mounting(pod("app"), "data")])?;
    namespace.apply(&raw("raw"))?;
    namespace.await_ready(2)?;
    let_watch_classes(r#""get""#)?;
    lab.power_cycle()?;
    lab.await_log("csi-plugin", "refuses the credential (403)")?;
    wait::until("both volumes are mounted again", || {
        namespace.exec("app", "true").and(namespace.exec("raw", "true"))
    })?;

    lab.sh("sync -f /")?;
    lab.cut()?;
    namespace.kubectl("delete pods --all --force")?;
    namespace.kubectl("delete pvc --all")?;
    let_watch_classes(r#""list","watch""#)?;
    lab.boot()?;
    wait::until("both volumes are deleted", || {
        lab.try_sh("csi-plugin status")?.expect(0, "0 volumes")
    })?;
    lab.await_node()
}

fn a_claim_that_was_bound_by_hand_is_told_how_to_grow(namespace: &Namespace<'_>) -> Result<()> {
    let (lab, id) = (namespace.lab, filled(namespace, "300Mi")?);
    set_policy(lab, &id, "Retain")?;
    namespace.kubectl("delete pvc data")?;
    lab.kubectl(&format!(r#"patch pv {id} --type=merge -p {{"spec":{{"claimRef":null}}}}"#))?;
    let heir = |size| with(claim("heir", size), "spec.volumeName", json!(id));
    namespace.apply(&[heir("300Mi")])?;
    wait::until("the pool names the new claim", || {
        lab.try_sh("csi-plugin status")?.expect(0, " heir ")
    })?;
    wait::until("the claim is bound, and so may ask for more", || {
        namespace.apply(&[heir("400Mi")])
    })?;
    namespace.await_event("heir", "to let it grow, annotate it")?;
    namespace.kubectl("annotate pvc heir volume.kubernetes.io/selected-node=node1")?;
    namespace
        .kubectl("wait pvc/heir --for=jsonpath={.status.capacity.storage}=400Mi --timeout=120s")?;
    set_policy(lab, &id, "Delete")
}

/// Several faults in one power cut. `csi-contract` tests each of them alone.
fn volumes_come_back_from_an_earlier_pool_with_damage_and_a_pod_leaves_without_its_record(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&[claim("old", "16Mi"), mounting(pod("old"), "old")])?;
    namespace.await_ready(1)?;
    namespace.exec("old", "echo precious >/data/file; sync")?;
    lab.sh("echo RELIGHT_POOL=/second >/etc/relight/csi-plugin.env; systemctl restart csi-plugin")?;
    namespace.apply(&[claim("broken", "16Mi"), mounting(pod("broken"), "broken")])?;
    namespace.apply(&raw("new"))?;
    namespace.await_ready(3)?;
    let broken = format!("second/live/{}/image", namespace.volume_of("broken")?);

    lab.sh("sync -f /")?;
    lab.cut()?;
    lab.on_disk(&format!(
        "truncate -s 0 var/lib/kubelet/plugins/*/pools.json
         dd if=/dev/zero of={broken} bs=4k count=1 conv=notrunc"
    ))?;
    lab.boot()?;
    namespace.await_event("broken", &format!("e2fsck -fy -B 4096 -b 2048 /{broken}"))?;
    let status = lab.try_sh("csi-plugin status")?.expect(3, "VolumeNeedsRepair")?.stdout;
    ensure!(status.matches("e2fsck").count() == 1, "one fault counts as two:\n{status}");
    wait::until("the other two pods run", || {
        namespace.exec("new", "test -b /dev/data")?;
        namespace.exec("old", "grep precious /data/file")
    })?;

    // The kubelet would drop the third record by itself, if it took the failed mount as final.
    let old = namespace.volume_of("old")?;
    lab.sh(&format!("cd /var/lib/kubelet; rm pods/*/volumes/kubernetes.io~csi/{old}/vol_data.json plugins/kubernetes.io/csi/volumeDevices/*/data/vol_data.json"))?;
    namespace.kubectl("delete pods --all --wait=false")?;
    // The restart avoids the wait for the next sweep.
    lab.sh("systemctl restart csi-plugin")?;
    namespace.clear()?;
    lab.await_log("csi-plugin", "Wrote the kubelet's lost")?;
    lab.sh("rm /etc/relight/csi-plugin.env; systemctl restart csi-plugin")?;
    lab.try_sh("csi-plugin status")?.expect(0, "2 deleted volumes in the earlier pool /second")?;
    lab.sh("ls /second/deleted | xargs -n 1 csi-plugin purge")?;
    wait::until("the empty pool is let go", || {
        lab.sh("test -z \"$(grep /second /var/lib/kubelet/plugins/*/pools.json)\"")
    })?;
    lab.sh("rm -r /second; sync -f /")?;
    lab.try_sh("csi-plugin status")?.expect(0, "0 volumes").map(drop)
}

/// The rules of LVM, mdadm and btrfs all act on the `ID_FS_TYPE` that udev's probe finds.
fn udev_takes_no_notice_of_what_is_inside_a_raw_volume(namespace: &Namespace<'_>) -> Result<()> {
    namespace.apply(&raw("raw"))?;
    namespace.await_ready(1)?;
    // The volume's own device, the kubelet's on top of it, and for comparison one that is not ours.
    let found = namespace.lab.sh(&format!(
        r#"device_of() {{ losetup -n -O NAME -j "$1"; }}
           ours=$(device_of {POOL}/live/{id}/image)
           kubelets=$(losetup -n -O NAME,BACK-FILE | grep volumeDevices/{id}/dev/ | cut -d ' ' -f 1)
           truncate -s 16M /var/tmp/other; other=$(losetup -f --show /var/tmp/other)
           for device in $ours $other; do mkfs.ext4 -q -L guest $device >&2; done
           for device in $ours $kubelets $other; do
             blockdev --flushbufs $device; udevadm trigger --settle $device
             printf '[%s]' $(udevadm info -q property $device | sed -n 's/^ID_FS_TYPE=//p')
           done
           losetup -d $other; rm /var/tmp/other"#,
        id = namespace.volume_of("raw")?
    ))?;
    ensure!(found == "[][][ext4]", "{found}");
    Ok(())
}
