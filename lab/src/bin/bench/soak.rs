//! An hour of churn, in which no daemon is restarted.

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

pub fn hour(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&classes())?;
    let first = Usage::of_all(lab)?;
    let (started, mut turn, mut logged) = (Instant::now(), 0, [0; DAEMONS.len()]);
    println!("  at the end of each ten minutes: MiB, descriptors, and log lines a turn");
    for period in 1..=PERIODS {
        let before = turn;
        while started.elapsed() < PERIOD * period {
            churn(namespace, turn)?;
            turn += 1;
        }
        print!("  {} turns", turn - before);
        for (at, now) in Usage::of_all(lab)?.iter().enumerate() {
            let (daemon, lines) = (DAEMONS[at], lab.journal(DAEMONS[at])?.lines().count());
            ensure!(now.process == first[at].process, "{daemon} has been restarted");
            let rate = (lines - logged[at]) as f64 / (turn - before) as f64;
            print!(" | {daemon} {:.1}, {}, {rate:.1}", now.resident, now.descriptors);
            logged[at] = lines;
        }
        println!();
    }
    Ok(())
}

/// Work for each daemon, under names that are never used again.
fn churn(namespace: &Namespace<'_>, turn: usize) -> Result<()> {
    let (lab, name) = (namespace.lab, format!("app-{turn}"));
    let (kind, size, _) = VOLUMES[turn % VOLUMES.len()];
    let app = using_kind(pod(&name), &name, kind);
    let app = if Lab::why_no_kvm().is_none() { asking_for(app, KVM) } else { app };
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
