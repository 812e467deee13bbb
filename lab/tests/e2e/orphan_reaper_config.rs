//! Tests of orphan-reaper after a change to the kubelet's settings, or damage to the network's.

use anyhow::{Result, ensure};
use relight_lab::{Namespace, NodeKind, damage, manifests, wait};

crate::runner::tests! {
    OnNode: state_that_the_kubelet_refuses_goes_when_no_pod_runs_and_so_do_its_temporary_files,
        an_emptied_network_configuration_is_restored_and_one_that_hides_it_is_set_aside;
}

fn state_that_the_kubelet_refuses_goes_when_no_pod_runs_and_so_do_its_temporary_files(
    namespace: &Namespace<'_>,
) -> Result<()> {
    const CONFIG: &str = "/etc/kubernetes/kubelet.yaml";
    const TEMPORARY: &str = "/var/lib/kubelet/.1501036925";
    const STATIC_POLICIES: &str = "cpuManagerPolicy: static\n\
        memoryManagerPolicy: Static\n\
        systemReserved: {cpu: 100m, memory: 100Mi}\n\
        reservedMemory: [{numaNode: 0, limits: {memory: 100Mi}}]\n";
    let lab = namespace.lab;
    ensure!(lab.kind == NodeKind::Namespace, "the machine has no cpusets; skip this test by name");
    let policies_are = |policy: &str| {
        lab.sh(&format!(
            r#"cd /var/lib/kubelet; for manager in cpu memory; do grep -i '"policyName":"{policy}"' ${{manager}}_manager_state; done"#
        ))
    };

    lab.sh(&format!("systemctl stop orphan-reaper; cp {CONFIG} /run/kubelet.yaml"))?;
    lab.sh_with(&format!("cat >>{CONFIG}; systemctl restart kubelet"), STATIC_POLICIES)?;
    lab.await_log("kubelet", "differs from state checkpoint policy")?;
    lab.sh("systemctl start orphan-reaper")?;
    wait::until("the kubelet has written new state", || policies_are("static"))?;
    namespace.apply(&[manifests::pod("app")])?;
    namespace.await_ready(1)?;

    // The kubelet refuses the way back too, and now a pod runs.
    lab.sh(&format!(": >{TEMPORARY}; cp /run/kubelet.yaml {CONFIG}; systemctl restart kubelet"))?;
    wait::until("the refusal is reported", || {
        let output = lab.try_sh("orphan-reaper run --once")?;
        output.expect(3, "RefusedKubeletState")?.expect(3, "1 running pod")
    })?;
    policies_are("static")?;
    lab.sh(&format!("test -e {TEMPORARY}"))?;

    lab.power_cycle()?;
    namespace.await_ready(1)?;
    policies_are("none")?;
    lab.try_sh("orphan-reaper quarantine list")?.expect(0, "memory_manager_state")?;
    lab.sh(&format!("test ! -e {TEMPORARY}; orphan-reaper quarantine purge --all")).map(drop)
}

fn an_emptied_network_configuration_is_restored_and_one_that_hides_it_is_set_aside(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    wait::until("the daemon has a copy", || {
        lab.sh("test -s /var/lib/relight-state/orphan-reaper.cni-config.json")
    })?;
    let whole = lab.sh("sync -f /; sha256sum /etc/cni/net.d/*")?;
    lab.cut()?;
    damage::empty(lab, &["etc/cni/net.d/*.conflist"])?;
    lab.on_disk(": >etc/cni/net.d/00-new.conf")?;
    lab.boot_without(&["orphan-reaper"])?;
    lab.await_log("kubelet", "cni plugin not initialized")?;

    lab.sh("echo RELIGHT_GRACE=1s >>/etc/relight/orphan-reaper.env")?;
    lab.unmask_and_start("orphan-reaper")?;
    lab.await_log("orphan-reaper", "from its last good copy")?;
    // Neither the runtime nor the kubelet is restarted.
    lab.await_node()?;
    let now = lab.sh("sha256sum /etc/cni/net.d/*")?;
    ensure!(now == whole, "the folder had {whole}, and has {now}");
    lab.try_sh("orphan-reaper quarantine list")?.expect(0, "00-new.conf")?;
    lab.sh("orphan-reaper quarantine purge --all; rm /etc/relight/orphan-reaper.env")?;
    lab.sh("systemctl restart orphan-reaper").map(drop)
}
