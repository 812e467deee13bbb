//! The lab leaves nothing on the machine that it ran on.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use relight_lab::{Namespace, SCRIPT, command, wait};

crate::runner::tests! {
    OnNode: the_nodes_top_cgroup_holds_no_process;
    Alone: a_session_that_is_interrupted_or_fails_leaves_nothing;
}

/// On a host with cgroup v2 alone, the kubelet would otherwise get no controllers.
fn the_nodes_top_cgroup_holds_no_process(namespace: &Namespace<'_>) -> Result<()> {
    let processes = namespace.lab.sh("cat $(findmnt -nfo TARGET -t cgroup2)/cgroup.procs")?;
    ensure!(processes.is_empty(), "it holds {processes}");
    Ok(())
}

fn a_session_that_is_interrupted_or_fails_leaves_nothing() -> Result<()> {
    // Not a temporary folder: a lab in one would be out of reach after a kill. A later run clears this one.
    let folder = relight_lab::Lab::stage()?.with_file_name("lab-under-test");
    let name = format!(
        "relight-lab-{}",
        command::sh(&format!("printf %s '{}' | cksum | cut -d' ' -f1", folder.display()))?
    );
    let traces = || {
        let find = "ip netns; losetup -a; cat /proc/mounts; ps -eo args; find /sys/fs/cgroup -type d -name 'relight-lab-*'; ls -d \"$LAB\"; true";
        let all = command::run(Command::new("sh").args(["-c", find]).env("LAB", &folder), b"")?;
        let ours = |line: &&str| {
            ["lab-under-test", "/left-by-a-test", &name].iter().any(|mark| line.contains(mark))
        };
        anyhow::Ok(all.lines().filter(ours).collect::<Vec<_>>().join("\n"))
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
        let reached = interrupt_at.map(|sign| {
            let reached = wait::until("the lab has got that far", || {
                let seen = traces()?;
                ensure!(seen.contains(sign), "{seen}");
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
        let left = traces()?;
        ensure!(left.is_empty(), "left behind:\n{left}");
    }
    Ok(())
}
