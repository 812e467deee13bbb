//! `reaper-trial LIVE_POD_UID FIRST_SEED LAST_SEED`: orphan-reaper on random pod folders.
//!
//! It runs on the lab node, against the real runtime and API server, but on a kubelet root
//! of its own. The reaper is killed at random changes, and mounts appear while it works.
#![allow(clippy::indexing_slicing, clippy::print_stdout, reason = "this is a test")]

mod inventory;
mod trees;

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use relight_lab::{command, stepper};
use rustix::mount::{UnmountFlags, unmount};

use crate::inventory::Inventory;
use crate::trees::{Builder, Expected};

const ROOT: &str = "/var/lib/reaper-trial";
/// The trial has its own history of repairs, which the service would otherwise send as events.
const STATE: &str = "/run/reaper-trial";

fn main() -> Result<()> {
    ensure!(
        Path::new("/.is-a-lab-node").exists(),
        "this mounts things, so it runs only in the lab"
    );
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [live, first, last] = arguments.as_slice() else { bail!("give a pod's UID and two seeds") };
    let mut kills = 0;
    for seed in first.parse()?..=last.parse()? {
        kills +=
            trial(seed, live).with_context(|| format!("seed {seed}; the files are in {ROOT}"))?;
        while let Some(mount) =
            common::disk::mountinfo::read()?.iter().rfind(|it| it.point.starts_with(ROOT))
        {
            unmount(&mount.point, UnmountFlags::DETACH)?;
        }
        command::sh(&format!("rm -rf {ROOT} {STATE}"))?;
    }
    ensure!(kills > 0, "the reaper was never interrupted");
    println!("nothing lost in {kills} kills");
    Ok(())
}

/// Returns how often the reaper was killed at work.
fn trial(seed: u64, live: &str) -> Result<usize> {
    let root = Path::new(ROOT);
    let mut builder = Builder::new(seed, root);
    let unmounting = seed.is_multiple_of(2);
    let line = format!(
        "RELIGHT_STATE_DIR={STATE} exec orphan-reaper run --once --grace 0s --kubelet-root {ROOT}/kubelet --cni-root {ROOT}/cni \
         --quarantine {ROOT}/quarantine {}",
        if unmounting { "--unmount" } else { "" }
    );
    if seed.is_multiple_of(3) {
        // Every mount then has a copy under the root's other name.
        fs_err::create_dir_all(root.join("disk"))?;
        trees::bind(&root.join("disk"), &root.join("disk"))?;
        rustix::mount::mount_change(
            root.join("disk"),
            rustix::mount::MountPropagationFlags::SHARED,
        )?;
        trees::bind(&root.join("disk"), &root.join("kubelet"))?;
    }
    let mut pods = Vec::new();
    let orphans = (0..6).map(|number| (format!("dead-{number}"), true));
    for (name, is_orphan) in orphans.chain([(live.into(), false), ("5a71c".into(), false)]) {
        let pod = root.join("kubelet/pods").join(name);
        pods.push((builder.pod(&pod, is_orphan)?, is_orphan, pod));
    }
    let late = builder.outside()?;
    let before = Inventory::of(root)?;
    let run = |more: &str| {
        command::attempt(Command::new("sh").args(["-c", &format!("{line} {more}")]), b"")
    };

    let planned = run("--dry-run")?;
    ensure!(Inventory::of(root)? == before, "the dry run changed something");
    let (mut kills, mut disturbed) = (0, Vec::new());
    let is_uninterrupted = seed % 5 == 1;
    for _ in 0..if is_uninterrupted { 0 } else { 4 } {
        let kill_at = builder.rng.usize(..40);
        let mount_at = builder.rng.usize(..=kill_at);
        let points = builder.rng.choose_multiple(&builder.scratch, 3);
        traced(&line, |change, reaper| {
            for point in points.iter().filter(|point| change == mount_at && point.is_dir()) {
                disturbed.extend(trees::bind(&late, point).ok().map(|()| (*point).clone()));
            }
            kills += usize::from(change == kill_at && killpg(reaper, Signal::SIGKILL).is_ok());
        })?;
        for point in disturbed.drain(..) {
            // With --unmount the reaper may have been first.
            let _ = unmount(&point, UnmountFlags::DETACH);
        }
        Inventory::of(root)?.check_against(&before, root)?;
    }

    let done = run("")?;
    let after = Inventory::of(root)?;
    after.check_against(&before, root)?;
    ensure!(matches!(done.code, Some(0 | 3)), "{done:#?}");
    let pods_that_go = pods.iter().filter(|(expected, ..)| *expected == Expected::Goes).count();
    for (expected, is_orphan, pod) in pods {
        let goes =
            expected == Expected::Goes || expected == Expected::GoesWithUnmount && unmounting;
        ensure!(pod.exists() != goes, "{pod:?} should be {expected:?}: {}", done.stderr);
        ensure!(
            goes || unmounting && is_orphan || after.under(&pod) == before.under(&pod),
            "{pod:?} was touched"
        );
    }
    if is_uninterrupted {
        let (planned, done) = (logged_changes(&planned.stderr), logged_changes(&done.stderr));
        // A dry run cannot see what a mount hides.
        let is_exact = if unmounting { planned.is_subset(&done) } else { planned == done };
        ensure!(
            is_exact && planned.len() >= pods_that_go,
            "the dry run said {planned:#?}, and the run {done:#?}"
        );
    }
    Ok(kills)
}

fn traced(line: &str, mut before_change: impl FnMut(usize, Pid)) -> Result<()> {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("read -r _; {line}")]).process_group(0);
    let mut child = shell.stdin(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let pid = Pid::from_raw(child.id().try_into()?);
    stepper::attach(pid)?;
    drop(child.stdin.take());
    stepper::follow(pid, |change| before_change(change, pid));
    Ok(())
}

/// The changes in a log, without their tense and the quarantine's IDs.
fn logged_changes(log: &str) -> BTreeSet<String> {
    let change = |line: &str| {
        let line = line.split_once(" INFO ")?.1;
        let line = line
            .replacen("would detach", "Detached", 1)
            .replacen("would remove", "Removed", 1)
            .replacen("would move", "Moved", 1);
        Some(match line.split_once(" to quarantine as ") {
            Some((start, rest)) => format!("{start} to quarantine,{}", rest.split_once(',')?.1),
            None => line,
        })
    };
    log.lines().filter_map(change).collect()
}
