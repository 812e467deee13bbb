//! Benchmarks of all the daemons together: memory, processor time, API requests and added boot
//! time.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use common::time::BUSY_BOOT;
use relight_lab::audit::Audit;
use relight_lab::manifests::{KVM, asking_for, claim, labelled, mounting, pod, workload};
use relight_lab::{DAEMONS, Namespace, NodeKind, spread};

use crate::usage::Usage;
use crate::wear;

const WINDOW: Duration = Duration::from_secs(120);
const WINDOWS: usize = 5;
const PODS: usize = 20;
/// The daemons put off their first write to the Node until the boot is no longer busy. This covers that write.
const BOOT: Duration = BUSY_BOOT.saturating_mul(2);

/// Twenty pods, of which five have a volume, one has KVM and one is labelled.
fn populate(namespace: &Namespace<'_>) -> Result<()> {
    let mut objects = vec![workload("Deployment", &labelled(pod("web")), 1)];
    objects.push(if namespace.lab.has_kvm { asking_for(pod("vm"), KVM) } else { pod("vm") });
    for name in (0..5).map(|number| format!("db-{number}")) {
        objects.extend([claim(&name, "300Mi"), mounting(pod(&name), &name)]);
    }
    objects.push(workload("Deployment", &pod("app"), 13));
    namespace.apply(&objects)?;
    namespace.await_ready(PODS).map(drop)
}

pub fn idle(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    let daemons = lab.kind.daemons();
    populate(namespace)?;
    if lab.kind == NodeKind::Namespace {
        // Restore the kubelet's default. This one asks for volume statistics 30 times as often, to
        // speed up the tests.
        lab.sh("sed -i /^volumeStatsAggPeriod/d /etc/kubernetes/kubelet.yaml")?;
    }
    lab.cut_after("sync -f /")?;
    let (mut audit, booted) = (Audit::from_now()?, Instant::now());
    lab.boot()?;
    lab.await_log("pod-recovery", "restarted in this boot")?;
    namespace.await_ready(PODS)?;
    sleep(BOOT.saturating_sub(booted.elapsed()));
    print_requests(&format!("in the first {} s of a boot", BOOT.as_secs()), &mut audit)?;

    if lab.kind == NodeKind::Machine {
        // The snapshot that the new pods and the boot call for is no idle work.
        lab.sh("etcd-recovery snapshot")?;
    }
    let idle_since = Instant::now();
    let (mut samples, mut loads) = (vec![Usage::of_all(lab)?], Vec::new());
    for _ in 0..WINDOWS {
        let started = Instant::now();
        sleep(WINDOW);
        let (now, before) = (Usage::of_all(lab)?, samples.last().context("there is no sample")?);
        let share = |at: usize| {
            100.0 * (now[at].seconds - before[at].seconds) / started.elapsed().as_secs_f64()
        };
        loads.push((0..daemons.len()).map(share).collect::<Vec<_>>());
        samples.push(now);
    }
    for (at, daemon) in daemons.iter().enumerate() {
        let written = samples.windows(2).map(|pair| pair[1][at].written - pair[0][at].written);
        println!(
            "  {daemon}: {} MiB; {} thousandths of a core; wrote {:.2} MiB in all",
            spread::of(samples.iter().map(|sample| sample[at].resident)),
            spread::of(loads.iter().map(|load| 10.0 * load[at])),
            written.sum::<f64>()
        );
    }
    let total = |field: fn(&Usage) -> f64| {
        spread::of(samples.iter().map(|all| all.iter().map(field).sum()))
    };
    println!("  all daemons, MiB: {}", total(|usage| usage.resident));
    println!(
        "    with shared pages divided among their users: {}",
        total(|usage| usage.proportional)
    );
    println!("    baseline, the kubelet: {:.2}", Usage::of(lab, "kubelet")?.resident);
    println!(
        "  all daemons, % of a core: {}",
        spread::of(loads.iter().map(|load| load.iter().sum()))
    );
    let changes = print_requests("in ten idle minutes", &mut audit)?;
    if lab.kind == NodeKind::Machine {
        let written = |sample: &[Usage]| sample.iter().map(|it| it.written).sum::<f64>();
        let own = written(&samples[WINDOWS]) - written(&samples[0]);
        wear::print_daily(lab, idle_since.elapsed(), own, changes)?;
    }
    for resource in ["pods", "nodes", "persistentvolumes", "persistentvolumeclaims"] {
        let list = lab.kubectl(&format!("get --raw /api/v1/{resource}"))?;
        let count = lab.list(&format!("{resource} -A"))?.len().max(1);
        println!("  bytes for each of the {resource} in a list: {}", list.len() / count);
    }
    Ok(())
}

/// Returns how many of Relight's requests have changed an object.
fn print_requests(when: &str, audit: &mut Audit) -> Result<usize> {
    let mut changes = 0;
    let mut counts = BTreeMap::<String, BTreeMap<String, usize>>::new();
    for record in audit.take()? {
        let text = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
        // A watch is recorded as it starts and as it ends.
        if record["verb"] == "watch" && record["stage"] != "ResponseStarted" {
            continue;
        }
        let program = text(&record["userAgent"]).split('/').next().unwrap_or_default().to_owned();
        let is_read = matches!(text(&record["verb"]).as_str(), "get" | "list" | "watch");
        changes += usize::from(!is_read && !program.starts_with("kube"));
        let request =
            format!("{} {}", text(&record["verb"]), text(&record["objectRef"]["resource"]));
        *counts.entry(program).or_default().entry(request).or_default() += 1;
    }
    ensure!(
        counts.contains_key("csi-plugin"),
        "the API server's log lacks our requests: {counts:?}"
    );
    println!("  API requests {when}:");
    for (program, requests) in counts.iter().filter(|(program, _)| !program.starts_with("kube-")) {
        println!("    {program}: {} {requests:?}", requests.values().sum::<usize>());
    }
    Ok(changes)
}

pub fn boot(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    populate(namespace)?;
    // The VM pod would fail in a boot without the daemons, and the labelled pod would be restarted.
    namespace.kubectl("delete pod/vm deployment/web")?;
    let time = |masked: &[&str]| -> Result<f64> {
        lab.sh("sync -f /")?;
        lab.cut()?;
        lab.boot_without(masked)?;
        // Asking sooner would take processor time from the boot.
        sleep(Duration::from_secs(3));
        lab.await_node()?;
        let micros =
            |of: &str| Ok::<f64, anyhow::Error>(lab.sh(&format!("systemctl show {of}"))?.parse()?);
        let kubelet = micros("kubelet -P ExecMainStartTimestampMonotonic")?;
        let systemd = micros("-P UserspaceTimestampMonotonic")?;
        // Let all pods start, so that each timed boot begins from the same state.
        lab.unmask_and_start(&DAEMONS.join(" "))?;
        namespace.await_ready(PODS - 2)?;
        Ok((kubelet - systemd) / 1e6)
    };
    let pairs = (0..9).map(|_| Ok((time(&DAEMONS)?, time(&[])?))).collect::<Result<Vec<_>>>()?;
    println!(
        "  from systemd's start to the kubelet's, s: {}",
        spread::of(pairs.iter().map(|pair| pair.1))
    );
    println!(
        "    baseline, with the daemons masked: {}",
        spread::of(pairs.iter().map(|pair| pair.0))
    );
    println!("    added: {}", spread::of(pairs.iter().map(|pair| pair.1 - pair.0)));
    Ok(())
}
