//! The `relight` command, from the setup of a stock node to its undoing.

use anyhow::{Result, ensure};
use relight_lab::manifests::{claim, mounting, pod};
use relight_lab::{DAEMONS, Lab, NODE, Namespace, wait};
use serde_json::{Value, json};

use crate::packages::run_install_page_section;

crate::runner::tests! {
    OnStockNode: it_sets_a_node_up_reports_on_it_and_undoes_the_setup;
}

const DATA: &str = "the only copy";

fn it_sets_a_node_up_reports_on_it_and_undoes_the_setup(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    lab.put_relight()?;
    set_up(lab)?;
    namespace.apply(&[claim("data", "16Mi"), mounting(pod("db"), "data")])?;
    namespace.await_ready(1)?;
    namespace.exec("db", &format!("echo {DATA} >/data/note; sync /data/note"))?;
    check_status(lab)?;
    check_boots_and_report(lab)?;
    undo(namespace)
}

fn set_up(lab: &Lab) -> Result<()> {
    lab.try_sh("relight status")?.expect(3, "NodeNotProtected")?;
    lab.try_sh("relight setup --dry-run")?.expect(0, "would lie in /var/lib/relight/volumes")?;
    lab.try_sh("relight status")?.expect(3, "NodeNotProtected")?;
    ensure!(lab.list("csidrivers")?.is_empty(), "the dry run changed the cluster");

    let said = lab.try_sh("relight setup")?.expect(0, "This kubeadm node is set up")?;
    said.expect(0, "in /var/lib/relight/volumes")?.expect(0, "Room for")?;
    let processes = format!("systemctl show -P MainPID {}", DAEMONS.join(" "));
    let before = lab.sh(&processes)?;
    lab.sh("relight setup")?;
    ensure!(lab.sh(&processes)? == before, "the second run restarted a daemon");
    Ok(())
}

fn check_status(lab: &Lab) -> Result<()> {
    let await_health = || wait::until("all is well", || lab.sh("relight status"));
    await_health()?;

    // The lab's API server is no pod. On a kubeadm node it would go down with the runtime.
    lab.sh("systemctl stop containerd")?;
    lab.set_api(false)?;
    let output = lab.try_sh("relight status -o json")?.expect(3, "ApiServerUnreachable")?;
    let status: Value = serde_json::from_str(&output.stdout)?;
    ensure!(status["problems"][0]["code"] == "RuntimeUnreachable", "{status:#}");
    ensure!(status["attention"].as_array().map(Vec::len) == Some(1), "{status:#}");

    lab.sh("cd /var/tmp; mkdir disk; mkfs.ext4 -q disk.img 8M; debugfs -wR 'ssv error_count 2' disk.img; mount disk.img disk")?;
    let output = lab
        .try_sh("relight status -o json")?
        .expect(3, "2 errors in the filesystem of /var/tmp/disk")?;
    let status: Value = serde_json::from_str(&output.stdout)?;
    ensure!(status["problems"][0]["code"] == "FilesystemDamaged", "{status:#}");

    lab.sh("umount /var/tmp/disk; systemctl start containerd")?;
    lab.set_api(true)?;
    await_health().map(drop)
}

fn check_boots_and_report(lab: &Lab) -> Result<()> {
    // A killed daemon leaves its sockets behind, and the next process records their removal as a repair.
    lab.sh("systemctl kill -s KILL csi-plugin")?;
    let boot_id = lab.sh("cat /proc/sys/kernel/random/boot_id")?;
    wait::until("this boot has a repair", || {
        let boots: Value = serde_json::from_str(&lab.sh("relight boots -o json")?)?;
        let this = &boots["items"][0];
        ensure!(boots["problems"] == json!([]) && this["boot_id"] == boot_id, "{boots:#}");
        ensure!(this["repairs"]["DeadSocket"].is_u64(), "{boots:#}");
        Ok(())
    })?;

    let all =
        lab.sh("relight report --file /root/report.tar.gz >&2; tar -xOzf /root/report.tar.gz")?;
    for evidence in ["PRETTY_NAME", "DeadSocket", "NRestarts=1", "csi-plugin[", "VFS-OPTIONS"] {
        ensure!(all.contains(evidence), "the report lacks {evidence}:\n{all}");
    }
    let credential: Value =
        serde_json::from_str(&lab.sh("cat /etc/relight/csi-plugin.kubeconfig")?)?;
    let token = credential["users"][0]["user"]["token"].as_str().unwrap_or_default();
    for secret in [token, DATA, "PRIVATE KEY", "client-key-data"] {
        ensure!(!all.contains(secret), "the report has {secret:?}");
    }
    Ok(())
}

fn undo(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    lab.try_sh("relight setup --undo")?
        .expect(3, &format!("VolumesInUse  {}/data", namespace.name))?;
    wait::until("csi-plugin still runs", || lab.sh("systemctl is-active csi-plugin"))?;
    namespace.kubectl("delete pod db")?;

    let node = || Ok::<_, anyhow::Error>(lab.get(&format!("node/{NODE}"))?.to_string());
    let conditions = ["RelightPodRecoveryProblem", "RelightOrphanReaperProblem"];
    wait::until("the daemons have written on the Node", || {
        let node = node()?;
        ensure!(
            conditions.iter().all(|it| node.contains(it)) && node.contains("last-boot"),
            "{node}"
        );
        Ok(())
    })?;
    run_install_page_section(lab, "Removing one daemon by hand")?;
    ensure!(conditions.map(|it| node().is_ok_and(|node| node.contains(it))) == [true, false]);

    lab.try_sh("relight setup --undo")?.expect(0, "VolumesKept")?;
    let left = node()?;
    ensure!(!left.contains("\"type\":\"Relight") && !left.contains("last-boot"), "{left}");
    ensure!(left.contains("\"type\":\"Ready\""), "the kubelet's conditions went too: {left}");
    lab.try_sh("relight status")?.expect(3, "NodeNotProtected")?;
    lab.sh(&format!("grep -aq '{DATA}' /var/lib/relight/volumes/live/*/image")).map(drop)
}
