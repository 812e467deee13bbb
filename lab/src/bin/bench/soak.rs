//! The soak test: an hour of pods, volumes and plugins that come and go. It fails if a daemon leaks
//! memory or file descriptors, logs more and more, or restarts.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use relight_lab::manifests::{
    KVM, asking_for, choosy, claim_of_kind, classes, pod, using_kind, with, workload,
};
use relight_lab::vendor::{Vendor, csi};
use relight_lab::writers::VOLUMES;
use relight_lab::{DAEMONS, Lab, NODE, Namespace, wait};
use serde_json::json;

use crate::orphans::orphan_with_data;
use crate::usage::Usage;

const PERIOD: Duration = Duration::from_secs(600);
const PERIODS: u32 = 6;

/// What one daemon uses at the end of a period.
struct Reading {
    usage: Usage,
    lines_per_turn: f64,
}

impl Reading {
    /// The margins allow for the allocator, and for calls that are under way.
    fn is_stable_since(&self, earlier: &Self) -> bool {
        self.usage.process == earlier.usage.process
            && self.usage.anonymous <= earlier.usage.anonymous + 1.0
            && self.usage.descriptors <= earlier.usage.descriptors + 4.0
            && self.lines_per_turn <= earlier.lines_per_turn * 1.25 + 0.5
    }
}

pub fn hour(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&classes())?;
    let (started, mut turn, mut logged) = (Instant::now(), 0, [0; DAEMONS.len()]);
    let mut readings: [Vec<Reading>; DAEMONS.len()] = Default::default();
    println!("  after each ten minutes: MiB resident, MiB of heap, descriptors, log lines a turn");
    for period in 1..=PERIODS {
        let before = turn;
        while started.elapsed() < PERIOD * period {
            churn(namespace, turn)?;
            turn += 1;
        }
        print!("  {} turns", turn - before);
        for (at, usage) in Usage::of_all(lab)?.into_iter().enumerate() {
            let (daemon, lines) = (DAEMONS[at], lab.journal(DAEMONS[at])?.lines().count());
            let lines_per_turn = (lines - logged[at]) as f64 / (turn - before) as f64;
            let Usage { resident, anonymous, descriptors, .. } = usage;
            print!(" | {daemon} {resident:.1}, {anonymous:.2}, {descriptors}, {lines_per_turn:.1}");
            logged[at] = lines;
            readings[at].push(Reading { usage, lines_per_turn });
        }
        println!();
        check_cleared(lab, before)?;
    }
    // Compare with the second period, because grace periods are still running in the first.
    for (daemon, all) in DAEMONS.iter().zip(readings) {
        ensure!(all[2..].iter().all(|it| it.is_stable_since(&all[1])), "{daemon} is not level");
        lab.sh(&format!("test $(systemctl show {daemon} -P NRestarts) = 0"))?;
    }
    Ok(())
}

/// Checks that earlier leftovers were cleared. A daemon that did nothing would pass the other
/// checks.
fn check_cleared(lab: &Lab, turns: usize) -> Result<()> {
    let names = lab.sh("ls /var/lib/kubelet/pods /var/lib/kubelet/plugins_registry")?;
    let turn = |name: &str| {
        name.strip_prefix("dead-").or(name.strip_prefix("driver-"))?.parse::<usize>().ok()
    };
    let left: Vec<_> =
        names.lines().filter(|name| turn(name).is_some_and(|it| it < turns)).collect();
    ensure!(left.is_empty(), "these are left from an earlier period: {left:?}");
    Ok(())
}

/// One turn, which gives each daemon some work. No name is used twice.
fn churn(namespace: &Namespace<'_>, turn: usize) -> Result<()> {
    let (lab, name) = (namespace.lab, format!("app-{turn}"));
    let (kind, size, _) = VOLUMES[turn % VOLUMES.len()];
    let app = using_kind(pod(&name), &name, kind);
    let app = if lab.has_kvm { asking_for(app, KVM) } else { app };
    // Its pods are rejected until the node has the label, and pod-recovery deletes those.
    let rejected = with(choosy(pod(&format!("rejected-{turn}"))), "spec.nodeName", json!(NODE));
    namespace.apply(&[
        claim_of_kind(&name, kind, size),
        app,
        workload("Deployment", &rejected, 1),
    ])?;
    wait::until("a pod has been rejected", || {
        ensure!(!namespace.list("pods --field-selector status.phase=Failed")?.is_empty());
        Ok(())
    })?;
    lab.kubectl(&format!("label node {NODE} lab/fit=yes"))?;

    let id = format!("driver-{turn}");
    let vendor = Vendor::start(lab, &[csi(&id)])?;
    vendor.await_count(&format!("{id} registered"), 1)?;
    vendor.kill()?;
    lab.sh(&orphan_with_data(turn))?;
    namespace.await_app(&name)?;
    namespace.await_app(&format!("rejected-{turn}"))?;
    if matches!(kind, "xfs" | "block") {
        namespace.apply(&[claim_of_kind(&name, kind, size + 8)])?;
        wait::until("the volume has grown", || {
            namespace.nudge(&name)?;
            let capacity = &namespace.get(&format!("pvc/{name}"))?["status"]["capacity"]["storage"];
            ensure!(*capacity == format!("{}Mi", size + 8), "it has {capacity}");
            Ok(())
        })?;
    }
    namespace.clear()?;
    lab.kubectl(&format!("label node {NODE} lab/fit-")).map(drop)
}
