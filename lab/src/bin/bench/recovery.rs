//! Benchmarks of pod-recovery: how fast a mix of pods is Ready after a boot, and its memory.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use relight_lab::manifests::{choosy, job, labelled, pod, workload};
use relight_lab::{NODE, Namespace, spread, wait};
use serde_json::Value;

use crate::usage::Usage;

pub fn mix(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    let (mut times, mut baselines, mut lost) = (Vec::new(), Vec::new(), 0);
    let uid = |pod: &Value| pod["metadata"]["uid"].clone();
    let running = || namespace.list("pods -l app!=done,app!=rejected-bare");
    for _ in 0..5 {
        lab.kubectl(&format!("label --overwrite node {NODE} lab/fit=yes"))?;
        namespace.apply(&[
            workload("Deployment", &labelled(pod("web")), 2),
            workload("StatefulSet", &labelled(pod("db")), 1),
            labelled(pod("bare")),
            job(labelled(pod("done")), "Never", "true"),
            workload("Deployment", &choosy(pod("rejected")), 1),
            choosy(pod("rejected-bare")),
            workload("Deployment", &pod("bystander"), 1),
        ])?;
        namespace.kubectl("wait job/done --for=condition=complete --timeout=100s")?;
        namespace.await_app("rejected-bare")?;
        let before = wait::until("all are Ready", || {
            let pods = running()?;
            ensure!(pods.len() == 6);
            namespace.check_ready(&pods).map(|()| pods)
        })?;

        lab.sh("sync -f /")?;
        lab.cut()?;
        lab.kubectl(&format!("label node {NODE} lab/fit-"))?;
        let booted = Instant::now();
        lab.boot()?;
        wait::until("the bare pod is rejected", || {
            ensure!(namespace.get("pod/rejected-bare")?["status"]["phase"] == "Failed");
            Ok(())
        })?;
        lab.kubectl(&format!("label node {NODE} lab/fit=yes"))?;
        namespace.await_app("bystander")?;
        baselines.push(booted.elapsed().as_secs_f64());
        // pod-recovery logs this once the pods that it has restarted are Ready.
        lab.await_log("pod-recovery", "5 pods restarted in this boot")?;
        wait::until("only the rejected pod is new, and all six are Ready", || {
            let pods = running()?;
            let new = pods.iter().filter(|pod| !before.iter().any(|old| uid(old) == uid(pod)));
            ensure!(pods.len() == 6 && new.count() == 1);
            namespace.check_ready(&pods)
        })?;
        times.push(booted.elapsed().as_secs_f64());

        lab.try_sh("pod-recovery status")?.expect(3, "rejected-bare is stuck")?;
        lost += 3 - namespace.list("pods -l app!=web,app!=db,app!=rejected,app!=bystander")?.len();
        namespace.clear()?;
    }
    println!("  from boot to all Ready, s: {}", spread::of(times));
    println!("    the bystander and the rejection, s: {}", spread::of(baselines));
    println!("  pods lost for good: {lost}");
    Ok(())
}

pub fn memory(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    lab.sh("sed -i '/^maxPods/d; $a maxPods: 260' /etc/kubernetes/kubelet.yaml; systemctl restart kubelet")?;
    namespace.apply(&[
        workload("Deployment", &pod("app"), 245),
        workload("Deployment", &labelled(pod("web")), 5),
    ])?;
    wait::within(Duration::from_secs(900), "250 pods are Ready", || {
        std::thread::sleep(Duration::from_secs(5));
        namespace.ready_pods(250)
    })?;
    println!(
        "  after watching 250 pods start, MiB: {:.2}",
        Usage::of(lab, "pod-recovery")?.resident
    );
    lab.sh("systemctl stop pod-recovery; rm -r /run/relight/pod-recovery; systemctl start pod-recovery")?;
    lab.await_log("pod-recovery", "5 pods restarted in this boot")?;
    println!("  peak of a boot pass over them, MiB: {:.2}", Usage::of(lab, "pod-recovery")?.peak);
    Ok(())
}
