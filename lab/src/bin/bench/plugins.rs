//! Benchmarks of plugin-watcher: how fast a late driver is registered, whether healthy plugins are
//! left alone, and how long `status` takes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use relight_lab::vendor::{Vendor, csi, device, quirky};
use relight_lab::{Namespace, spread};

use crate::usage::Usage;

const UNIT: &str = "plugin-watcher";

pub fn late_return(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    for (title, masked) in [("with the daemon", &[][..]), ("stock kubelet", &[UNIT])] {
        let vendor = Vendor::start(lab, &[csi("late")])?;
        vendor.await_count("late registered", 1)?;
        lab.sh("sync -f /")?;
        lab.cut()?;
        let booted = Instant::now();
        lab.boot_without(masked)?;
        std::thread::sleep(Duration::from_secs(150).saturating_sub(booted.elapsed()));

        let vendor = Vendor::start(lab, &[csi("late")])?;
        vendor.await_count("late registered", 1)?;
        let times = lab.sh("journalctl -o short-unix -t python3 | grep -e ' ready' -e ' late registered' | tail -n 2 | cut -d' ' -f1")?;
        let (first, second) = times.split_once('\n').context("the plugin's log is incomplete")?;
        println!(
            "a driver that returns 150 s after the boot is registered in, {title}: {:.2} s",
            second.parse::<f64>()? - first.parse::<f64>()?
        );
        vendor.remove()?;
    }
    Ok(())
}

pub fn quiet(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    let vendor = Vendor::start(lab, &[csi("driver"), device("device")])?;
    let mut memory = Vec::new();
    for _ in 0..10 {
        std::thread::sleep(Duration::from_secs(60));
        memory.push(Usage::of(lab, UNIT)?.resident);
    }
    let own = [lab.journal("csi-plugin")?, lab.journal("kvm-device-plugin")?]
        .map(|log| log.matches("the kubelet registered").count());
    let registrations =
        [vendor.count("driver registered")?, vendor.count("device registered")?, own[0], own[1]];
    ensure!(!registrations.contains(&0), "a plugin never registered");
    println!(
        "re-registrations of 4 healthy plugins in 10 minutes: {}",
        registrations.iter().sum::<usize>() - registrations.len()
    );
    println!("idle memory: {} MiB", spread::of(memory));
    Ok(())
}

pub fn status(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    let plugins: Vec<_> =
        (0..500).map(|number| (number % 10, device(&format!("d{number}")))).collect();
    let plugins: Vec<_> = plugins
        .into_iter()
        .map(|(tenth, plugin)| if tenth == 0 { quirky(plugin, "silent") } else { plugin })
        .collect();
    let _vendor = Vendor::start(lab, &plugins)?;
    let run = || -> Result<f64> {
        let started = Instant::now();
        let table =
            lab.try_sh("plugin-watcher status")?.expect(3, "502 sockets, 452 registered")?.stdout;
        ensure!(
            table.matches("is not answering").count() == 50,
            "it is wrong about which are hung"
        );
        Ok(started.elapsed().as_secs_f64())
    };
    relight_lab::wait::until("the kubelet has registered them", run)?;
    println!(
        "status with 500 sockets, 50 of them hung: {} s",
        spread::of((0..5).map(|_| run()).collect::<Result<Vec<_>>>()?)
    );
    Ok(())
}
