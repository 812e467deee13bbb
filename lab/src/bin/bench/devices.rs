//! Benchmarks of kvm-device-plugin: whether a VM pod survives a cut, its memory, and how fast a
//! change of health reaches the kubelet.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use relight_lab::manifests::{KVM, OPEN_KVM, asking_for, pod, unprivileged};
use relight_lab::{Namespace, spread, wait};

use crate::sibling;
use crate::usage::Usage;

const UNIT: &str = "kvm-device-plugin";

/// A script that makes the kubelet log its steps, and adds a unit that logs when the device becomes
/// allocatable.
const INSTRUMENTS: &str = r"cd /etc/systemd/system
    sed -i '/^ExecStart/s/$/ -v=2/' kubelet.service
    printf '[Unit]\nBefore=kubelet.service\n[Service]\nExecStart=/usr/bin/lab-probe await-allocatable devices.relight.dev/kvm\n' >probe.service
    ln -s ../probe.service multi-user.target.wants/";

struct Round {
    survived: bool,
    /// Seconds from the plugin manager's start until the devices are allocatable.
    delay: f64,
    /// Seconds from when the kubelet has the devices until it starts to admit pods.
    margin: f64,
}

pub fn cuts(namespace: &Namespace<'_>) -> Result<()> {
    namespace.lab.require_kvm()?;
    namespace.lab.put(&sibling("lab-probe")?, "/usr/bin/lab-probe")?;
    namespace.lab.sh(INSTRUMENTS)?;
    series(namespace, "waiting before the kubelet", 20, false)?;
    while_busy(|| series(namespace, "the same, with every core busy", 20, false))?;
    series(namespace, "baseline: started once the Node is Ready, as a pod would be", 3, true)
}

fn series(namespace: &Namespace<'_>, title: &str, count: usize, late: bool) -> Result<()> {
    let rounds = (0..count).map(|_| round(namespace, late)).collect::<Result<Vec<_>>>()?;
    println!("{title}:");
    println!(
        "  a bare VM pod runs again after a cut: {} of {count}",
        rounds.iter().filter(|round| round.survived).count()
    );
    println!(
        "  from the plugin manager's start to allocatable: {} s",
        spread::of(rounds.iter().map(|round| round.delay))
    );
    println!(
        "  margin before admission: {} s",
        spread::of(rounds.iter().map(|round| round.margin))
    );
    Ok(())
}

fn round(namespace: &Namespace<'_>, late: bool) -> Result<Round> {
    let lab = namespace.lab;
    namespace.apply(&[asking_for(unprivileged(pod("vm")), KVM)])?;
    namespace.await_ready(1)?;
    lab.sh("sync -f /")?;
    lab.cut()?;
    lab.boot_without(if late { &[UNIT] } else { &[] })?;
    // Nothing polls the API server meanwhile, so that the measuring does not slow the race.
    lab.sh("timeout 120 sh -c 'until test -S /var/lib/kubelet/pod-resources/kubelet.sock && systemctl -q is-active kubelet; do sleep 1; done'")?;
    if late {
        lab.await_node()?;
        lab.unmask_and_start(UNIT)?;
    }
    let allocatable: f64 = lab.await_log("probe", ".")?.parse()?;
    let survived = wait::until("the pod runs or has failed", || match namespace.ready_pods(1) {
        Err(_) if namespace.get("pod/vm")?["status"]["phase"] == "Failed" => Ok(false),
        ready => ready.and_then(|_| namespace.exec("vm", OPEN_KVM)).map(|_| true),
    })?;
    // Each round gets a new pod, or the restarts would put it in CrashLoopBackOff.
    namespace.kubectl("delete pod vm")?;

    let log = lab.journal("kubelet")?;
    let time = |words| {
        time_of(
            log.lines()
                .find(|line| line.contains(words))
                .with_context(|| format!("the kubelet never said {words}"))?,
        )
    };
    Ok(Round {
        survived,
        delay: allocatable.rem_euclid(86_400.0) - time("Starting Kubelet Plugin Manager")?,
        margin: time("SyncLoop ADD\" source=\"api\"")? - time("Processed device updates")?,
    })
}

/// The seconds since midnight in a line such as `I1225 10:14:25.770700 ...`. The node keeps UTC.
fn time_of(line: &str) -> Result<f64> {
    let clock = line.split_whitespace().nth(1).context("the line has no time")?;
    clock.split(':').try_fold(0.0, |seconds, part| Ok(seconds * 60.0 + part.parse::<f64>()?))
}

/// Runs `work` while a thread spins on each core.
fn while_busy(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism()?.get() {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    std::hint::black_box(());
                }
            });
        }
        let result = work();
        done.store(true, Ordering::Relaxed);
        result
    })
}

pub fn health_and_memory(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    namespace.lab.require_kvm()?;
    lab.put(&sibling("lab-probe")?, "/usr/bin/lab-probe")?;
    namespace.apply(&[asking_for(unprivileged(pod("vm")), KVM)])?;
    namespace.await_ready(1)?;
    let mut idle = Vec::new();
    for _ in 0..3 {
        lab.power_cycle()?;
        namespace.await_ready(1)?;
        idle.push(Usage::of(lab, UNIT)?.resident);
    }
    println!("idle, with one pod: {} MiB", spread::of(idle));

    let mut delays = Vec::new();
    for (change, slots) in [("/dev/kvm /dev/away", 0), ("/dev/away /dev/kvm", 1000)].repeat(5) {
        let times = lab.sh(&format!("date +%s.%N; mv {change}; until test $(lab-probe allocatable {KVM}) = {slots}; do sleep 0.02; done; date +%s.%N"))?;
        let times = times.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        ensure!(times.len() == 2);
        delays.push(times[1] - times[0]);
    }
    println!("from a change of health to the kubelet: {} s", spread::of(delays));
    Ok(())
}
