//! Relight on the machine, where the API server is a pod that starts long after the daemons.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use relight_lab::demo::{self, Narrator};
use relight_lab::{DAEMONS, Lab, Namespace, wait};

crate::runner::tests! {
    OnMachine: the_demo_keeps_its_rows_and_addresses_and_raises_no_false_alarm;
    LastOnMachine: a_boot_can_be_cut_and_the_clock_set_back;
}

fn the_demo_keeps_its_rows_and_addresses_and_raises_no_false_alarm(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    demo::run(namespace, &Narrator::new(false))?;
    lab.await_log("pod-recovery", "restarted in this boot")?;
    wait::until("each daemon says that all is well", || {
        let alarms = lab.alarms()?;
        ensure!(alarms.is_empty(), "{alarms:#?}");
        Ok(())
    })?;

    let units = DAEMONS.map(|daemon| format!("-u {daemon}")).join(" ");
    let warnings = lab.sh(&format!("journalctl -qb -o cat -p warning {units}"))?;
    // The machine really has no KVM.
    ensure!(warnings.lines().all(|line| line.contains("/dev/kvm")), "{warnings}");
    // The cut has left dead sockets and empty files, and nothing else that needs a repair.
    let reasons =
        lab.sh(&format!("journalctl -qb -o cat --output-fields RELIGHT_REASON {units}"))?;
    let is_due = |reason: &str| {
        ["kubelet-asked", "csi-call", "dead-socket", "cni-lease", "cni-result", "volume-record"]
            .contains(&reason)
            || reason == "new-layer"
    };
    ensure!(reasons.lines().count() > 0 && reasons.lines().all(is_due), "{reasons}");
    Ok(())
}

/// It leaves the machine without a kubelet, so it is the very last there.
fn a_boot_can_be_cut_and_the_clock_set_back(lab: &Lab) -> Result<()> {
    lab.sh("sync -f /")?;
    lab.cut()?;
    lab.cut_in_boot("systemd-remount-fs.service", Duration::ZERO)?;
    lab.boot_in_the_past(600, &["kubelet"])?;
    let now = || anyhow::Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs());
    let (before, clock, after) = (now()?, lab.sh("date +%s")?.parse::<u64>()?, now()?);
    ensure!((before - 610..=after - 590).contains(&clock), "it shows {clock} at {after}");
    Ok(())
}
