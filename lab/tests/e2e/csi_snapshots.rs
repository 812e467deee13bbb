//! Tests of snapshots, clones, backups and named pools through Kubernetes. They add CRDs, so they need a node of their own.

use anyhow::{Context, Result, ensure};
use relight_lab::database::Database;
use relight_lab::manifests::{claim, class, mounting, pod, with};
use relight_lab::{NODE, Namespace, snapshots, wait};
use serde_json::json;

use crate::claims::POOL;

crate::runner::tests! {
    OnStockNode: claims_are_cloned_backed_up_snapshotted_and_restored;
}

const MANUAL: &str = include_str!("../../../docs/csi-backup.md");
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

fn claims_are_cloned_backed_up_snapshotted_and_restored(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    lab.put_relight()?;
    lab.sh("csi-plugin setup; echo RELIGHT_NAMED_POOLS=fast=/fast >/etc/relight/csi-plugin.env")?;
    lab.sh(
        "mkdir /fast; truncate -s 200M /fast.img; mkfs.ext4 -q /fast.img; mount /fast.img /fast",
    )?;
    lab.sh("systemctl enable --now csi-plugin")?;
    namespace.apply(&[claim("data", "16Mi"), mounting(pod("app"), "data")])?;
    namespace.await_ready(1)?;
    namespace.exec("app", "echo first >/data/file")?;
    // The daemon has run without the snapshot API so far.
    lab.try_sh("csi-plugin status")?.expect(0, "1 volume")?;
    snapshots::install_api(lab)?;

    let source = json!({"kind": "PersistentVolumeClaim", "name": "data"});
    let clone = with(claim("clone", "16Mi"), "spec.dataSource", source);
    let clone = with(clone, "spec.storageClassName", json!("fast"));
    namespace.apply(&[
        class("fast", json!({"pool": "fast"})),
        clone,
        mounting(pod("clone"), "clone"),
    ])?;
    check_has_first(namespace, "clone")?;
    use_the_named_pool(namespace)?;
    back_up_as_the_manual_says(namespace)?;

    let content = snapshots::take(namespace, "s", "data")?;
    ensure!(content["status"]["restoreSize"] == 16 << 20, "{content}");
    namespace.exec("app", "echo second | dd of=/data/file conv=fsync")?;
    lab.power_cycle()?;
    namespace.apply(&[
        snapshots::restored("restored", "16Mi", "s"),
        mounting(pod("restored"), "restored"),
    ])?;
    check_has_first(namespace, "restored")?;
    only_a_sources_owner_and_node_get_it(namespace)?;

    // A second content keeps the snapshot, which goes with the last one.
    let handle = content["status"]["snapshotHandle"].as_str().context("it has no handle")?;
    snapshots::ask(namespace, "adopted", json!({"snapshotHandle": handle}))?;
    snapshots::delete(namespace, "s")?;
    lab.sh(&format!("test -e {POOL}/snapshots/{handle}"))?;
    snapshots::delete(namespace, "adopted")?;
    lab.try_sh("csi-plugin snapshots")?.expect(0, "0 snapshots")?;

    let database = Database::start(namespace)?.through_a_snapshot()?;
    ensure!(database.committed() > 0 && database.lost()? == 0, "committed rows are lost");
    Ok(())
}

fn check_has_first(namespace: &Namespace<'_>, pod: &str) -> Result<()> {
    let found =
        wait::until(&format!("the pod {pod} runs"), || namespace.exec(pod, "cat /data/file"))?;
    ensure!(found == "first", "{pod} has {found:?}");
    Ok(())
}

/// The claim `clone` is in it.
fn use_the_named_pool(namespace: &Namespace<'_>) -> Result<()> {
    let (lab, id) = (namespace.lab, namespace.volume_of("clone")?);
    let absent = with(claim("nowhere", "16Mi"), "spec.storageClassName", json!("absent"));
    namespace.apply(&[
        class("absent", json!({"pool": "absent"})),
        absent,
        mounting(pod("nowhere"), "nowhere"),
    ])?;
    namespace.await_event("nowhere", "enough free storage")?;
    wait::until("the volume is tracked", || {
        lab.sh(&format!("grep -q tracking /fast/live/{id}/volume.json"))
    })?;
    lab.try_sh("csi-plugin status")?.expect(0, "1 volume in /fast")?;
    snapshots::take(namespace, "of-clone", "clone")?;
    lab.sh("test -e /fast/snapshots/pool-fast.snapshot-*")?;
    snapshots::delete(namespace, "of-clone")?;
    namespace.kubectl("delete pod/clone pod/nowhere pvc/clone pvc/nowhere")?;
    wait::until("the PV has gone", || lab.kubectl(&format!("wait --for=delete pv/{id}")))?;
    lab.try_sh("csi-plugin deleted")?.expect(0, &id)?;
    lab.sh("test -z \"$(find /fast/live /fast/snapshots -mindepth 1)\"")?;
    lab.sh("rm /etc/relight/csi-plugin.env; systemctl restart csi-plugin; umount /fast").map(drop)
}

fn back_up_as_the_manual_says(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    lab.put_restic()?;
    let manual = MANUAL.replace("shop/", &format!("{}/", namespace.name));
    let block = |words: &str| {
        let found = manual.split("```").skip(1).step_by(2).find(|it| it.contains(words));
        Ok::<_, anyhow::Error>(
            found.and_then(|it| it.split_once('\n')).context("the manual lacks it")?.1,
        )
    };
    for unit in ["backup.service", "backup.timer"] {
        lab.sh_with(
            &format!("cat >/etc/systemd/system/{unit}"),
            block(&format!("/system/{unit}"))?,
        )?;
    }
    let settings = "RESTIC_REPOSITORY=/var/backups/restic RESTIC_PASSWORD=secret";
    lab.sh(&format!("printf '%s\n' {settings} >/etc/restic.env; {settings} restic init"))?;
    lab.sh("systemctl enable --now backup.timer; systemctl start backup.service")?;
    let restore = block("restic dump")?.replace("| kubectl apply -f -", "");
    let list = lab.sh(&format!("export {settings}; {restore}"))?;
    lab.kubectl_with(&["apply", "-f", "-"], list.as_bytes())?;
    namespace.apply(&[mounting(pod("from-backup"), "data-restored")])?;
    check_has_first(namespace, "from-backup")
}

fn only_a_sources_owner_and_node_get_it(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    let on = |node: &str, claim| with(claim, "metadata.annotations", json!({SELECTED_NODE: node}));
    let other = Namespace::create(lab, "other")?;
    snapshots::bind(&other, "s", "s")?;
    let volume = &namespace.get("pvc/data")?["spec"]["volumeName"];
    let source = json!({"kind": "PersistentVolumeClaim", "name": "pretender"});
    other.apply(&[
        on(NODE, snapshots::restored("thief", "16Mi", "s")),
        with(claim("pretender", "16Mi"), "spec.volumeName", volume.clone()),
        on(NODE, with(claim("second-thief", "16Mi"), "spec.dataSource", source)),
    ])?;
    namespace.apply(&[on(
        NODE,
        with(snapshots::restored("raw", "16Mi", "s"), "spec.volumeMode", json!("Block")),
    )])?;
    other.await_event("thief", "does not own the VolumeSnapshotContent")?;
    other.await_event("second-thief", "does not own the PV")?;
    namespace.await_event("raw", "its volume mode is not that of its source")?;

    // The scheduler has chosen a second node, which has a daemon and a pool of its own.
    lab.sh(
        "mkdir -p /var/lib/two/kubelet; cd /var/lib/two
        csi-plugin setup --node-name two --node-kubeconfig $PWD/kubeconfig
        systemd-run --unit two -E RELIGHT_STATE_DIR=$PWD/state -E RELIGHT_STATUS_DIR=$PWD/status \
          csi-plugin run --node-name two --kubeconfig $PWD/kubeconfig --pool $PWD/pool --kubelet-root $PWD/kubelet",
    )?;
    namespace.apply(&[on("two", snapshots::restored("astray", "16Mi", "s"))])?;
    namespace.kubectl("wait pvc/astray --for=jsonpath={.status.phase}=Bound --timeout=120s")?;
    ensure!(namespace.get("pvc/astray")?["metadata"]["annotations"][SELECTED_NODE] == NODE);
    lab.sh("systemctl stop two")?;

    let kubectl =
        "/opt/kubernetes/kubectl patch volumesnapshotcontent s --dry-run=server --type=merge";
    let (own, two) = ("/etc/relight/csi-plugin.kubeconfig", "/var/lib/two/kubeconfig");
    for (credential, patch) in [
        (two, json!({"metadata": {"labels": {"topology.relight.dev/node": "two"}}})),
        (own, json!({"spec": {"deletionPolicy": "Retain"}})),
        (own, json!({"metadata": {"finalizers": null}})),
    ] {
        lab.try_sh(&format!("{kubectl} --kubeconfig {credential} -p '{patch}'"))?
            .expect(1, "ValidatingAdmissionPolicy")?;
    }
    Ok(())
}
