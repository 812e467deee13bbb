//! Nodes that differ from the lab's: a late join, other names and folders, and the default eviction limits.

use anyhow::{Context, Result, ensure};
use relight_lab::manifests::{KVM, OPEN_KVM, asking_for, claim, labelled, mounting, pod, workload};
use relight_lab::{DAEMONS, NODE, Namespace, wait};
use serde_json::Value;

crate::runner::tests! {
    OnStockNode: a_node_joins_later_and_its_name_and_kubelet_root_may_be_anything;
    LastOnNode: a_full_pool_stays_clear_of_the_default_eviction_thresholds;
}

/// Gives each daemon work, cuts the power, and checks that each has done that work.
fn survives_a_cut(namespace: &Namespace<'_>, root: &str) -> Result<()> {
    let (lab, has_kvm) = (namespace.lab, namespace.lab.has_kvm);
    let vm = if has_kvm { asking_for(pod("vm"), KVM) } else { pod("vm") };
    namespace.apply(&[
        claim("data", "16Mi"),
        workload("StatefulSet", &labelled(mounting(pod("db"), "data")), 1),
        vm,
    ])?;
    namespace.await_ready(2)?;
    namespace.exec("db-0", "echo kept >/data/file; sync /data/file")?;
    lab.sh(&format!(
        r#"cd {root}; : >cpu_manager_state; mkdir -p pods/dead-1/volume-subpaths/v/c/0; echo x >pods/dead-1/volume-subpaths/v/c/0/x
           python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("plugins_registry/dead")'"#
    ))?;
    lab.power_cycle()?;
    lab.await_log("pod-recovery", "1 recovered")?;
    namespace.await_ready(2)?;
    ensure!(namespace.exec("db-0", "cat /data/file")? == "kept");
    if has_kvm {
        namespace.exec("vm", OPEN_KVM)?;
    }
    lab.sh(&format!("orphan-reaper run --once --grace 0s; test ! -e {root}/pods/dead-1; test ! -e {root}/plugins_registry/dead"))?;
    lab.try_sh("orphan-reaper quarantine list")?.expect(0, "holds 2 items")?;
    for daemon in DAEMONS.iter().filter(|daemon| has_kvm || **daemon != "kvm-device-plugin") {
        wait::until(&format!("{daemon} reports no problem"), || {
            lab.sh(&format!("{daemon} status"))
        })?;
    }
    lab.sh("orphan-reaper quarantine purge --all")?;
    namespace.clear()
}

fn a_node_joins_later_and_its_name_and_kubelet_root_may_be_anything(
    namespace: &Namespace<'_>,
) -> Result<()> {
    const UNIT: &str = "/etc/systemd/system/kubelet.service";
    let (lab, all) = (namespace.lab, DAEMONS.join(" "));
    lab.put_relight()?;
    lab.sh(&format!("systemctl enable {all}; sync -f /"))?;
    lab.cut()?;
    lab.kubectl(&format!("delete node {NODE}"))?;
    lab.on_disk(&format!(
        "rm -r var/lib/kubelet; mv etc/kubernetes/kubelet.conf root/; echo another-name >etc/hostname
         sed -i 's/--node-ip/--hostname-override {NODE} &/' .{UNIT}
         printf 'RELIGHT_NODE_NAME={NODE}\\n' >etc/relight/relight.env"
    ))?;
    lab.boot_without(&["kubelet"])?;
    lab.await_log("pod-recovery", "kubelet.conf does not exist")?;
    lab.await_log("csi-plugin", "run `csi-plugin setup`")?;
    lab.sh("test $(hostname) = another-name; mv /root/kubelet.conf /etc/kubernetes/")?;
    lab.unmask_and_start("kubelet")?;
    lab.await_node()?;
    lab.sh("csi-plugin setup")?;
    lab.await_log("pod-recovery", "restarted in this boot")?;
    lab.await_log("csi-plugin", "provisioning the claims")?;
    // Without a healthy device, the plugin does not register.
    if lab.has_kvm {
        lab.await_log("kvm-device-plugin", "the kubelet registered")?;
    }
    lab.sh(&format!("test -z \"$(systemctl show {all} -P NRestarts | tr -d '0\\n')\"; sync -f /"))?;

    for (root, layout) in [
        ("/var/lib/kubelet", "mkdir -p data; mv var/lib/kubelet data/; ln -s /data/kubelet var/lib/kubelet".into()),
        ("/var/lib/kubelet", "rm var/lib/kubelet; mkdir var/lib/kubelet; echo /data/kubelet /var/lib/kubelet none bind >etc/fstab".into()),
        (
            "/data/kubelet",
            format!("rm etc/fstab; sed -i 's,--node-ip,--root-dir /data/kubelet &,' .{UNIT}
                     echo RELIGHT_KUBELET_ROOT=/data/kubelet >>etc/relight/relight.env"),
        ),
    ] {
        lab.sh("sync -f /")?;
        lab.cut()?;
        lab.on_disk(&layout)?;
        lab.boot()?;
        lab.await_node()?;
        if layout.contains("bind") {
            lab.sh("mountpoint /var/lib/kubelet")?;
        }
        survives_a_cut(namespace, root).context(layout)?;
    }
    Ok(())
}

fn a_full_pool_stays_clear_of_the_default_eviction_thresholds(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    // The restart has csi-plugin report its capacity anew.
    lab.sh(
        "sed -i /evictionHard/d /etc/kubernetes/kubelet.yaml; systemctl restart kubelet csi-plugin",
    )?;
    let room = wait::until("there is a capacity", || {
        let capacities = lab.get("csistoragecapacities -A")?;
        capacities["items"][0]["capacity"].as_str().map(String::from).context("there is none")
    })?;
    // Logs have used a little space since the capacity was reported.
    let mebibytes =
        lab.sh(&format!("numfmt --from auto --to-unit {} {room}", 1 << 20))?.parse::<u64>()? - 64;
    namespace.apply(&[claim("all", &format!("{mebibytes}Mi")), mounting(pod("db"), "all")])?;
    namespace.await_ready(1)?;

    // The kubelet's strictest default is 15% of the images' filesystem.
    let free = wait::until("the kubelet has seen the full pool", || {
        let summary: Value = serde_json::from_str(
            &lab.kubectl(&format!("get --raw /api/v1/nodes/{NODE}/proxy/stats/summary"))?,
        )?;
        let bytes = |name: &str| summary["node"]["fs"][name].as_f64().context("no figure");
        let free = bytes("availableBytes")? / bytes("capacityBytes")?;
        ensure!(free < 0.25, "{free} is free");
        Ok(free)
    })?;
    ensure!(free > 0.15, "only {free} is free");
    let pressure = |is| {
        lab.kubectl(&format!("wait node/{NODE} --for=condition=DiskPressure={is} --timeout=100s"))
    };
    pressure(false)?;
    // Filling the reserve does cause pressure, which shows that the check above can fail.
    lab.sh("fallocate -l $(($(df --output=size -B1 / | tail -1) / 10)) /root/ballast")?;
    pressure(true)?;
    lab.try_sh("relight status")?.expect(3, "DiskPressure")?;
    lab.await_condition("pod-recovery", "True", "DiskPressure", "")
}
