//! Damages the disk or the clock of a machine that is off, and sees whether it comes back by itself.
//!
//! A simulated cut tears no sector and keeps the clock, so these faults are made by hand.

use std::time::{Duration, Instant};

use anyhow::Result;
use relight_lab::manifests::{pod, workload};
use relight_lab::{Lab, Namespace, spread, wait};

const PODS: usize = 3;
/// It covers a boot, and the grace period of orphan-reaper.
const TIME_TO_RECOVER: Duration = Duration::from_secs(240);

enum Fault {
    /// A script that runs in the root folder of the disk.
    OnDisk(&'static str),
    /// In seconds, from the moment of the cut.
    ClockBehind(u64),
}

/// Zeroes all but the first two pages of the database `$1`.
const ZERO: &str = "zero() { size=$(stat -c %s $1); truncate -s 8K $1; truncate -s $size $1; }";

const FAULTS: [(&str, Fault); 7] = [
    ("meta.db is damaged", Fault::OnDisk("zero var/lib/containerd/*.bolt/meta.db")),
    ("metadata.db is damaged", Fault::OnDisk("zero var/lib/containerd/*.overlayfs/metadata.db")),
    ("the clock is ten minutes behind", Fault::ClockBehind(10 * 60)),
    ("the clock is a year behind", Fault::ClockBehind(365 * 24 * 3600)),
    ("the network configuration is empty", Fault::OnDisk("truncate -s 0 etc/cni/net.d/*.conflist")),
    ("an empty file hides the network configuration", Fault::OnDisk(": >etc/cni/net.d/00.conf")),
    (
        "the CPU manager's state is refused",
        Fault::OnDisk("sed -i s/none/static/ var/lib/kubelet/cpu_manager_state"),
    ),
];

pub fn with_relight(namespace: &Namespace<'_>) -> Result<()> {
    try_each_fault(namespace, &[])
}

pub fn on_stock(namespace: &Namespace<'_>) -> Result<()> {
    try_each_fault(namespace, &Lab::relight_units())
}

/// Every trial starts from the same disk.
fn try_each_fault(namespace: &Namespace<'_>, masked: &[&str]) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&[workload("Deployment", &pod("web"), PODS.try_into()?)])?;
    namespace.await_ready(PODS)?;
    lab.sh("sync -f /")?;
    lab.cut()?;
    let (cut_at, disk) = (Instant::now(), Lab::stage()?.with_file_name("bench-disk.img"));
    lab.save_disk(&disk)?;

    let rounds = crate::rounds(5)?;
    for (name, fault) in FAULTS {
        let mut seconds = Vec::new();
        for _ in 0..rounds {
            lab.restore_disk(&disk)?;
            let behind = match fault {
                Fault::OnDisk(script) => lab.on_disk(&format!("{ZERO}; {script}")).map(|_| 0)?,
                Fault::ClockBehind(behind) => behind + cut_at.elapsed().as_secs(),
            };
            let powered_on = Instant::now();
            lab.boot_in_the_past(behind, masked)?;
            match wait::within(TIME_TO_RECOVER, "the pods are Ready", || namespace.ready_pods(PODS))
            {
                Ok(_) => seconds.push(powered_on.elapsed().as_secs_f64()),
                Err(_) => println!("  it stayed down: see {}", lab.save_evidence(name)?.display()),
            }
            lab.cut()?;
        }
        println!("  {name}: {} of {rounds} Ready, after s: {}", seconds.len(), spread::of(seconds));
    }
    Ok(fs_err::remove_file(disk)?)
}
