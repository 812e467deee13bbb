//! Tests of the lab itself: it sets the node's cgroups up correctly, and leaves nothing on its
//! host.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use relight_lab::{Namespace, NodeKind, SCRIPT, command, wait};

crate::runner::tests! {
    OnNode: the_nodes_top_cgroup_holds_no_process, only_the_machine_can_set_its_clock;
    Alone: a_session_that_is_interrupted_or_fails_leaves_nothing;
}

/// If it held a process, the kubelet would get no controllers on a host with only cgroup v2.
fn the_nodes_top_cgroup_holds_no_process(namespace: &Namespace<'_>) -> Result<()> {
    let processes = namespace.lab.sh("cat $(findmnt -nfo TARGET -t cgroup2)/cgroup.procs")?;
    ensure!(processes.is_empty(), "it holds {processes}");
    Ok(())
}

/// The namespace node's clock is the host's. This reads the capabilities, and never tries to set it.
fn only_the_machine_can_set_its_clock(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    const CAP_SYS_TIME: u64 = 1 << 25;
    for process in ["1", "self"] {
        let set = lab.sh(&format!("awk '/^CapBnd/ {{print $2}}' /proc/{process}/status"))?;
        let can = u64::from_str_radix(&set, 16)? & CAP_SYS_TIME != 0;
        ensure!(can == (lab.kind == NodeKind::Machine), "process {process} may have {set}");
    }
    Ok(())
}

fn a_session_that_is_interrupted_or_fails_leaves_nothing() -> Result<()> {
    // The folder is fixed, so that a later run can find and remove the cluster if this one is
    // killed.
    let folder = relight_lab::Lab::stage()?.with_file_name("lab-under-test");
    let name = format!(
        "relight-lab-{}",
        command::sh(&format!("echo '{}' | cksum | cut -d' ' -f1", folder.display()))?
    );
    let leftovers = || {
        let find = "ip netns; losetup -a; cat /proc/mounts; ps -eo args; find /sys/fs/cgroup -type d -name 'relight-lab-*'; ls -d \"$LAB\"; true";
        let all = command::run(Command::new("sh").args(["-c", find]).env("LAB", &folder), b"")?;
        let is_ours = |line: &&str| {
            ["lab-under-test", "/left-by-a-test", &name].iter().any(|mark| line.contains(mark))
        };
        anyhow::Ok(all.lines().filter(is_ours).collect::<Vec<_>>().join("\n"))
    };
    let up = r#""$0" up && "$0" run sh -c 'truncate -s 1M /left-by-a-test && losetup -f /left-by-a-test'"#;

    for (then, interrupt_at) in [
        ("exit 7", None),
        ("sleep 600", Some("(/left-by-a-test)")),
        ("sleep 600", Some("kube-apiserver")),
    ] {
        let mut session = Command::new("env");
        session.args([
            "--default-signal",
            SCRIPT,
            "session",
            "sh",
            "-c",
            &format!("{up} && {then}"),
            SCRIPT,
        ]);
        let mut session =
            session.env("LAB", &folder).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let reached = interrupt_at.map(|marker| {
            let reached = wait::until("the lab has got that far", || {
                let seen = leftovers()?;
                ensure!(seen.contains(marker), "{seen}");
                Ok(())
            });
            kill(Pid::from_raw(session.id().cast_signed()), Signal::SIGINT)?;
            reached
        });
        let status = session.wait()?;
        reached.transpose()?;
        ensure!(
            status.code() == Some(if interrupt_at.is_some() { 130 } else { 7 }),
            "the session ended with {status}"
        );
        let left = leftovers()?;
        ensure!(left.is_empty(), "left behind:\n{left}");
    }
    Ok(())
}
