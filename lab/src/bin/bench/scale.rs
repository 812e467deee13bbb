//! Benchmarks that compare a usual number of volumes or pods with ten times that number.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use relight_lab::manifests::{choosy, pod, with};
use relight_lab::{NODE, Namespace, spread, wait};
use serde_json::json;

use crate::orphans::{NO_GRACE, orphan_with_data};
use crate::usage::Usage;
use crate::volumes::claims;

/// Polls with long pauses, because listing many objects takes processor time from the daemon.
fn poll_slowly(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    wait::within(Duration::from_secs(900), what, || {
        let started = Instant::now();
        let is_done = is_done()?;
        if !is_done {
            std::thread::sleep(started.elapsed());
        }
        ensure!(is_done, "not yet");
        Ok(())
    })
}

/// Prints the wall time of `work`, and the processor time and peak memory of `unit`.
fn measure(
    namespace: &Namespace<'_>,
    unit: &str,
    what: &str,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let lab = namespace.lab;
    // This resets the kernel's record of the peak memory.
    lab.sh(&format!("echo 5 >/proc/$(systemctl show {unit} -P MainPID)/clear_refs"))?;
    let (before, started) = (Usage::of(lab, unit)?, Instant::now());
    work()?;
    let (wall, mut after) = (started.elapsed().as_secs_f64(), Usage::of(lab, unit)?);
    // The daemon may still have work in the background, and may pause for 5 s before it.
    wait::until("it is idle", || {
        std::thread::sleep(Duration::from_secs(6));
        let earlier = std::mem::replace(&mut after, Usage::of(lab, unit)?);
        ensure!(after.seconds - earlier.seconds < 0.005, "{unit} still works");
        Ok(())
    })?;
    let earlier = if after.process == before.process { before.seconds } else { 0.0 };
    println!(
        "    {what}: {wall:.2} s; {unit} works {:.2} s, and peaks at {:.1} MiB",
        after.seconds - earlier,
        after.peak
    );
    Ok(())
}

fn time_status(namespace: &Namespace<'_>, daemon: &str) -> Result<()> {
    let time = |_| {
        let started = Instant::now();
        let output = namespace.lab.try_sh(&format!("{daemon} status >/dev/null"))?;
        ensure!(matches!(output.code, Some(0 | 3)), "{output:?}");
        Ok(started.elapsed().as_secs_f64())
    };
    println!(
        "    {daemon} status, s: {}",
        spread::of((0..3).map(time).collect::<Result<Vec<_>>>()?)
    );
    Ok(())
}

fn restart(namespace: &Namespace<'_>, unit: &str, between: &str, until: &str) -> Result<()> {
    let lab = namespace.lab;
    lab.sh(&format!("systemctl stop {unit}; {between}; systemctl start {unit}"))?;
    let log = format!(
        "journalctl -o cat _SYSTEMD_INVOCATION_ID=$(systemctl show {unit} -P InvocationID)"
    );
    poll_slowly(until, || Ok(lab.sh(&log)?.contains(until)))
}

/// Deletes all objects of `resource` in one request.
fn delete_all(namespace: &Namespace<'_>, resource: &str) -> Result<()> {
    let path = format!("/api/v1/namespaces/{}/{resource}", namespace.name);
    namespace.kubectl(&format!("delete --raw {path}")).map(drop)
}

pub fn volumes(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    let in_pool =
        || Ok::<usize, anyhow::Error>(lab.sh("ls /var/lib/relight/volumes/live | wc -l")?.parse()?);
    // 1,000 of the smallest images take 16 of the disk's 20 GiB.
    lab.sh("echo RELIGHT_RESERVE=2% >/etc/relight/csi-plugin.env; systemctl restart csi-plugin")?;
    for count in [100, 1000] {
        println!("  {count} volumes");
        measure(namespace, "csi-plugin", "from claims to Bound", || {
            namespace.create_all(&claims(count, NODE, None))?;
            poll_slowly("they are made", || Ok(in_pool()? == count))?;
            poll_slowly("they are Bound", || {
                Ok(namespace.kubectl("get pvc")?.matches("Bound").count() == count)
            })
        })?;
        measure(namespace, "csi-plugin", "a start", || {
            restart(namespace, "csi-plugin", ":", "provisioning the claims")
        })?;
        time_status(namespace, "csi-plugin")?;
        measure(namespace, "csi-plugin", "their deletion", || {
            delete_all(namespace, "persistentvolumeclaims")?;
            poll_slowly("they have gone", || Ok(in_pool()? == 0))
        })?;
        namespace.clear()?;
    }
    Ok(())
}

/// Measures with bare pods that the kubelet has rejected. pod-recovery looks at each, and deletes
/// none, as they have no controller.
pub fn pods(namespace: &Namespace<'_>) -> Result<()> {
    for count in [250, 2500] {
        println!("  {count} pod objects");
        let pods = (0..count).map(|number| {
            with(choosy(pod(&format!("app-{number}"))), "spec.nodeName", json!(NODE))
        });
        let pods: Vec<_> = pods.collect();
        measure(namespace, "pod-recovery", "watching them arrive", || {
            namespace.create_all(&pods)?;
            let waiting = "get pods --field-selector status.phase!=Failed -o name";
            poll_slowly("all are rejected", || Ok(namespace.kubectl(waiting)?.is_empty()))
        })?;
        // After 15 minutes of uptime a start would skip the boot rules.
        namespace.lab.sh("echo RELIGHT_BOOT_PASS=true >/etc/relight/pod-recovery.env")?;
        measure(namespace, "pod-recovery", "a boot pass", || {
            restart(namespace, "pod-recovery", "rm -r /run/relight/pod-recovery", "in this boot")
        })?;
        // An orphan makes orphan-reaper list all the pods.
        let orphan = format!("{}; {NO_GRACE}", orphan_with_data(count));
        measure(namespace, "orphan-reaper", "clearing an orphan", || {
            restart(namespace, "orphan-reaper", &orphan, "to quarantine")
        })?;
        time_status(namespace, "pod-recovery")?;
        delete_all(namespace, "pods")?;
        namespace.clear()?;
    }
    Ok(())
}
