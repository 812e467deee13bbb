//! Boots of a machine with nothing to mend: what Relight adds to their time.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use relight_lab::manifests::{pod, workload};
use relight_lab::{Lab, Namespace, spread, wait};

const PODS: usize = 5;

/// From power-on to Ready pods. Boots with and without Relight take turns, so no pod may need it.
pub fn to_ready(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&[pod("bare"), workload("Deployment", &pod("web"), 4)])?;
    namespace.await_ready(PODS)?;
    let time = |masked: &[&str]| -> Result<f64> {
        lab.cut_after("sync -f /")?;
        let powered_on = Instant::now();
        lab.boot_without(masked)?;
        namespace.await_ready(PODS)?;
        Ok(powered_on.elapsed().as_secs_f64())
    };
    let (mut stock, mut relight) = (Vec::new(), Vec::new());
    for _ in 0..crate::rounds(20)? {
        let (without, with) = (time(&Lab::relight_units())?, time(&[])?);
        println!("  {with:.1} s with Relight, and {without:.1} s without");
        stock.push(without);
        relight.push(with);
    }
    println!("  from power-on to Ready pods, s: {}", spread::of(relight));
    println!("    on a stock node: {}", spread::of(stock));
    Ok(())
}

/// How much later the kubelet starts with `units` than on a stock node. The other daemons are masked in both.
pub fn kubelet_delay(lab: &Lab, units: &[&str]) -> Result<()> {
    let stock = Lab::relight_units();
    let others: Vec<_> = stock.iter().copied().filter(|it| !units.contains(it)).collect();
    let mut samples = Vec::new();
    for _ in 0..crate::rounds(10)? {
        samples.push((kubelet_start(lab, &stock)?, kubelet_start(lab, &others)?));
    }
    println!("  the kubelet starts after, s: {}", spread::of(samples.iter().map(|it| it.1)));
    println!("    on a stock node: {}", spread::of(samples.iter().map(|it| it.0)));
    println!("    the difference: {}", spread::of(samples.iter().map(|it| it.1 - it.0)));
    Ok(())
}

/// Boots without `masked`, and returns the seconds from the start of systemd to that of the kubelet.
fn kubelet_start(lab: &Lab, masked: &[&str]) -> Result<f64> {
    lab.sh("sync -f /")?;
    lab.cut()?;
    lab.boot_without(masked)?;
    // Asking sooner would take processor time from the boot.
    sleep(Duration::from_secs(6));
    wait::until("the kubelet runs", || lab.sh("systemctl is-active kubelet"))?;
    let stamp = |of: &str| -> Result<f64> {
        Ok(lab.sh(&format!("systemctl show {of}TimestampMonotonic"))?.parse::<f64>()? / 1e6)
    };
    Ok(stamp("kubelet -P ExecMainStart")? - stamp("-P Userspace")?)
}
