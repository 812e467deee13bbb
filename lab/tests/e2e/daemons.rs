//! What the five do together, and what they all do alike.

use anyhow::{Result, ensure};
use relight_lab::{DAEMONS, Namespace, wait};

crate::runner::tests! {
    OnNode: each_has_a_status_and_logs_to_the_journal,
        a_second_copy_exits_1_and_says_why,
        a_clean_stop_removes_the_sockets_and_shows_and_a_kill_does_not_stop_the_next_start,
        four_are_ready_before_the_kubelet_with_the_api_down;
}

const SOCKETS: &str =
    "cd /var/lib/kubelet; find plugins plugins_registry -type s -path '*relight*' | wc -l";

fn each_has_a_status_and_logs_to_the_journal(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    for daemon in DAEMONS {
        let code = if daemon == "kvm-device-plugin" && !lab.has_kvm { 3 } else { 0 };
        let json = wait::until("all is well", || {
            lab.try_sh(&format!("{daemon} status -o json"))?.expect(code, "summary")
        })?;
        ensure!(serde_json::from_str::<serde_json::Value>(&json.stdout)?["items"].is_array());
        ensure!(
            !lab.sh(&format!("systemctl show {daemon} -P StatusText"))?.is_empty(),
            "{daemon} has no status line"
        );
        lab.try_sh(&format!("{daemon} status --no-such-flag"))?.expect(2, "--no-such-flag")?;
        lab.try_sh(&format!("{daemon} status --kubelet-root /var/lib/kub"))?.expect(
            3,
            "no kubelet uses /var/lib/kub; set RELIGHT_KUBELET_ROOT=/var/lib/kubelet ",
        )?;
    }
    lab.try_sh("journalctl -o cat _SYSTEMD_UNIT=csi-plugin.service _TRANSPORT=journal PRIORITY=6")?
        .expect(0, "serving")?;
    Ok(())
}

fn a_second_copy_exits_1_and_says_why(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    lab.require_kvm()?;
    for daemon in ["csi-plugin", "kvm-device-plugin", "pod-recovery"] {
        lab.try_sh(&format!("timeout 30 {daemon} run"))?
            .expect(1, "another copy is already running")?;
    }
    ensure!(lab.sh(SOCKETS)? == "4", "the first copies lost a socket");
    Ok(())
}

fn a_clean_stop_removes_the_sockets_and_shows_and_a_kill_does_not_stop_the_next_start(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    let sockets = lab.sh(SOCKETS)?;
    ensure!(sockets != "0");
    lab.sh(&format!("systemctl stop {}", DAEMONS.join(" ")))?;
    for daemon in DAEMONS {
        lab.try_sh(&format!("systemctl show {daemon} -P Result"))?.expect(0, "success")?;
        lab.try_sh(&format!("{daemon} status"))?.expect(3, &format!("systemctl start {daemon}"))?;
    }
    ensure!(lab.sh(SOCKETS)? == "0");
    lab.sh(&format!("systemctl start {}; systemctl kill -s KILL csi-plugin", DAEMONS.join(" ")))?;
    wait::until("the daemon is back", || {
        lab.sh("test $(systemctl show csi-plugin -P NRestarts) = 1; systemctl is-active csi-plugin")
    })?;
    lab.await_log("csi-plugin", "replaced the dead socket")?;
    ensure!(lab.sh(SOCKETS)? == sockets);
    Ok(())
}

fn four_are_ready_before_the_kubelet_with_the_api_down(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    lab.cut()?;
    lab.set_api(false)?;
    lab.boot()?;
    wait::until("the kubelet has started", || lab.sh("systemctl is-active kubelet"))?;
    let time = |unit, event| -> Result<u64> {
        Ok(lab.sh(&format!("systemctl show {unit} -P {event}TimestampMonotonic"))?.parse()?)
    };
    for (daemon, before) in [
        ("csi-plugin", "kubelet"),
        ("kvm-device-plugin", "kubelet"),
        ("plugin-watcher", "kubelet"),
        ("orphan-reaper", "containerd"),
    ] {
        let ready = time(daemon, "ActiveEnter")?;
        ensure!(
            ready > 0 && ready <= time(before, "InactiveExit")?,
            "{daemon} was not ready before {before} started"
        );
    }
    // The kubelet needs the API server to register a CSI driver, and never tries again by itself.
    lab.await_log("csi-plugin", "the kubelet refused")?;
    lab.set_api(true)?;
    lab.await_log("csi-plugin", "the kubelet registered")?;
    lab.await_log("csi-plugin", "provisioning the claims")?;
    lab.await_log("pod-recovery", "restarted in this boot")?;
    lab.await_node()
}
