//! `make bench`: the figures in the docs, each on a fresh node with a release build.
#![allow(
    clippy::indexing_slicing,
    clippy::print_stdout,
    reason = "indexing JSON gives null, and this is no daemon"
)]

mod devices;
mod orphans;
mod plugins;
mod recovery;
mod scale;
mod soak;
mod together;
mod usage;
mod volumes;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use relight_lab::{Lab, Namespace};

type Benchmark = fn(&Namespace<'_>) -> Result<()>;

const ALL: &[(&str, Benchmark)] = &[
    ("csi-provisioning", volumes::provisioning),
    ("csi-memory", volumes::memory),
    ("csi-cuts", volumes::cuts),
    ("csi-speed", volumes::speed),
    ("kvm-cuts", devices::cuts),
    ("kvm-health", devices::health_and_memory),
    ("watcher-return", plugins::late_return),
    ("watcher-quiet", plugins::quiet),
    ("watcher-status", plugins::status),
    ("reaper-folders", orphans::folders),
    ("reaper-boot", orphans::boot_and_memory),
    ("recovery-mix", recovery::mix),
    ("recovery-memory", recovery::memory),
    ("together-idle", together::idle),
    ("together-boot", together::boot),
    ("scale-volumes", scale::volumes),
    ("scale-pods", scale::pods),
    ("soak", soak::hour),
];

fn main() -> Result<()> {
    let only = std::env::args().nth(1).unwrap_or_default();
    println!("Figures are \"median (least to most)\".");
    let mut failed = Vec::new();
    for (name, benchmark) in ALL.iter().filter(|(name, _)| name.contains(&only)) {
        println!("\n{name}");
        if let Err(error) = on_new_node(name, *benchmark) {
            println!("  FAILED: {error:#}");
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "these failed: {failed:?}");
    Ok(())
}

fn on_new_node(name: &str, benchmark: Benchmark) -> Result<()> {
    let lab = Lab::up()?;
    lab.install()?;
    benchmark(&Namespace::create(&lab, "bench")?).or_else(|error| {
        let evidence = lab.save_evidence(name)?;
        Err(error.context(format!("the node's journal is in {}", evidence.display())))
    })
}

/// Another of the lab's programs.
fn sibling(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe().context("cannot find myself")?.with_file_name(name))
}
