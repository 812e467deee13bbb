//! orphan-reaper. Each test shows the harm first, so that it cannot pass for want of any.

use anyhow::{Result, ensure};
use relight_lab::damage::{self, CNI_LEASES, CNI_RESULTS};
use relight_lab::{Namespace, manifests, wait};

crate::runner::tests! {
    OnNode: empty_cni_files_strand_a_pod_and_an_address_until_they_are_removed,
        empty_kubelet_state_is_removed_also_from_a_node_that_is_already_stuck,
        nothing_is_removed_while_pods_run;
}

fn empty_cni_files_strand_a_pod_and_an_address_until_they_are_removed(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&[manifests::pod("app")])?;
    namespace.await_ready(1)?;
    lab.sh("sync -f /")?;
    lab.cut()?;
    let torn = damage::empty(lab, &[CNI_RESULTS, CNI_LEASES])?;
    lab.boot_without(&["orphan-reaper"])?;
    lab.await_log("kubelet", "cached result")?;
    ensure!(namespace.ready_pods(1).is_err(), "the pod is well without the reaper");

    lab.cut()?;
    lab.boot()?;
    namespace.await_ready(1)?;
    for file in torn {
        lab.sh(&format!("test ! -e {file}"))?;
    }
    Ok(())
}

fn empty_kubelet_state_is_removed_also_from_a_node_that_is_already_stuck(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    lab.cut()?;
    lab.on_disk("for name in cpu_manager memory_manager dra_manager allocated_pods actuated_pods; do : >var/lib/kubelet/${name}_state; done")?;
    lab.boot_without(&["orphan-reaper"])?;
    wait::until("the kubelet has crashed twice", || {
        lab.sh("test $(systemctl show kubelet -P NRestarts) -ge 2")
    })?;

    // A pass that meets the kubelet in one of its short lives only reports.
    wait::until("a pass has removed them", || lab.sh("orphan-reaper run --once"))?;
    lab.await_node()?;
    lab.sh("rm /run/systemd/system/orphan-reaper.service; systemctl daemon-reload; systemctl start orphan-reaper").map(drop)
}

fn nothing_is_removed_while_pods_run(namespace: &Namespace<'_>) -> Result<()> {
    const STATE: &str = "/var/lib/kubelet/cpu_manager_state";
    let lab = namespace.lab;
    namespace.apply(&[manifests::pod("app")])?;
    namespace.await_ready(1)?;
    lab.sh(&format!("cp {STATE} /run/saved; : >{STATE}"))?;
    for (stop, why) in [
        ("true", "the kubelet runs"),
        ("systemctl stop kubelet", "1 running pod"),
        ("systemctl stop containerd", "is mounted"),
    ] {
        lab.try_sh(&format!("{stop}; orphan-reaper run --once"))?.expect(3, why)?;
    }
    lab.sh(&format!("test -e {STATE}; cp /run/saved {STATE}; systemctl start containerd kubelet"))
        .map(drop)
}
