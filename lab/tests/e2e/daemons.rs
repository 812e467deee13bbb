//! What the daemons do together, and what they all do alike.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use relight_lab::{DAEMONS, Lab, NODE, Namespace, SCRIPT, command, wait};

crate::runner::tests! {
    OnNode: each_has_a_status_and_logs_to_the_journal,
        the_readmes_kubectl_line_shows_a_problem_and_a_dead_daemon,
        a_host_name_that_is_set_late_is_taken_up,
        a_second_copy_exits_1_and_says_why,
        with_kvm_a_second_device_plugin_exits_1_too,
        a_clean_stop_removes_the_sockets_and_shows_and_a_kill_does_not_stop_the_next_start,
        they_are_ready_before_the_kubelet_with_the_api_down;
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
    }
    for daemon in DAEMONS.iter().filter(|daemon| **daemon != "runtime-recovery") {
        lab.try_sh(&format!("{daemon} status --kubelet-root /var/lib/kub"))?
            .expect(3, "Set RELIGHT_KUBELET_ROOT=/var/lib/kubelet in")?;
    }
    lab.try_sh("journalctl -o cat _SYSTEMD_UNIT=csi-plugin.service _TRANSPORT=journal PRIORITY=6")?
        .expect(0, "serving")?;
    Ok(())
}

/// Waits until the README's `kubectl` line prints `words`, or prints nothing if there are none.
fn await_readme_line(words: &str) -> Result<String> {
    let (_, rest) = include_str!("../../../README.md")
        .split_once("<!-- nodes-that-need-a-person -->\n```sh\n")
        .context("the README has lost its kubectl line")?;
    let (line, _) = rest.split_once("```").context("the README's kubectl line has no end")?;
    let script = format!("set -o pipefail; kubectl() {{ \"$0\" kubectl \"$@\"; }}; {line}");
    wait::until(&format!("the README's line prints {words:?}"), || {
        let output = command::run(Command::new("bash").args(["-c", &script, SCRIPT]), b"")?;
        ensure!(output.contains(words) && output.is_empty() == words.is_empty(), "{output:?}");
        Ok(output)
    })
}

fn the_readmes_kubectl_line_shows_a_problem_and_a_dead_daemon(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    for daemon in ["CsiPlugin", "OrphanReaper", "PluginWatcher", "PodRecovery", "RuntimeRecovery"] {
        let is_well = format!("--for=condition=Relight{daemon}Problem=False");
        lab.kubectl(&format!("wait node/{NODE} {is_well} --timeout=200s"))?;
    }
    await_readme_line("")?;

    lab.sh(
        "echo RELIGHT_DRY_RUN=true >/etc/relight/pod-recovery.env; systemctl restart pod-recovery",
    )?;
    let shown = await_readme_line(&format!("{NODE} DryRun: "))?;
    ensure!(shown.contains("/etc/relight/pod-recovery.env:1"), "{shown}");
    let command = shown.lines().find_map(|line| Some(line.split_once(" Run: ")?.1));
    lab.sh(&format!("rm /etc/relight/pod-recovery.env; {}", command.context("no command")?))?;
    await_readme_line("")?;

    // The test cannot wait for the heartbeat to grow old, so it sets that time back.
    lab.sh("systemctl stop orphan-reaper")?;
    let old = r#"{"status":{"conditions":[{"type":"RelightOrphanReaperProblem","lastHeartbeatTime":"2020-01-01T00:00:00Z"}]}}"#;
    lab.kubectl(&format!("patch node/{NODE} --subresource=status -p {old}"))?;
    await_readme_line("NoHeartbeat")?;
    lab.sh("systemctl start orphan-reaper")?;
    await_readme_line("").map(drop)
}

fn a_host_name_that_is_set_late_is_taken_up(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    const USERS_OF_THE_NAME: [&str; 5] =
        ["csi-plugin", "orphan-reaper", "plugin-watcher", "pod-recovery", "runtime-recovery"];
    // As in any boot but the first, the Node already has the driver's label with the right name.
    lab.await_log("csi-plugin", "the kubelet registered")?;
    lab.sh(&format!("hostname localhost; systemctl restart {}", USERS_OF_THE_NAME.join(" ")))?;
    lab.await_log("csi-plugin", "the kubelet refused")?;
    lab.sh(&format!("hostname {NODE}"))?;
    for daemon in USERS_OF_THE_NAME {
        // journald cannot tell the unit of a process that has already ended, so this goes by name.
        let find = format!("journalctl -qb -t {daemon} | grep 'since the host name has changed'");
        wait::until(&format!("{daemon} has restarted"), || lab.sh(&find))?;
    }
    wait::until("all is well", || {
        let alarms = lab.alarms()?;
        ensure!(alarms.is_empty(), "{alarms:?}");
        Ok(())
    })
}

fn a_second_copy_exits_1_and_says_why(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    check_second_copies(lab, &["csi-plugin", "pod-recovery"])
}

fn with_kvm_a_second_device_plugin_exits_1_too(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    lab.require_kvm()?;
    check_second_copies(lab, &["kvm-device-plugin"])
}

fn check_second_copies(lab: &Lab, daemons: &[&str]) -> Result<()> {
    for daemon in daemons {
        lab.try_sh(&format!("timeout 30 {daemon} run"))?
            .expect(1, "another copy is already running")?;
    }
    ensure!(
        lab.sh(SOCKETS)? == if lab.has_kvm { "4" } else { "2" },
        "the first copies lost a socket"
    );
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
    lab.await_log("csi-plugin", "Replaced the dead socket")?;
    ensure!(lab.sh(SOCKETS)? == sockets);
    Ok(())
}

fn they_are_ready_before_the_kubelet_with_the_api_down(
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
        ("runtime-recovery-databases", "containerd"),
        ("runtime-recovery", "kubelet"),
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
