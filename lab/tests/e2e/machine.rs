//! Relight on the machine, where the API server is a pod that starts long after the daemons.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use relight_lab::demo::{self, Narrator};
use relight_lab::{CLOCK_GUARD, DAEMONS, ETCD_RECOVERY, Lab, Namespace, wait};

crate::runner::tests! {
    OnMachine: the_demo_keeps_its_image_rows_and_addresses_and_raises_no_false_alarm;
    LastOnMachine: a_boot_can_be_cut_and_the_clock_set_back;
}

/// How far back the lab sets the clock, in seconds. It is well before the last save, whenever that was.
const BEHIND: u64 = 3600;

fn the_demo_keeps_its_image_rows_and_addresses_and_raises_no_false_alarm(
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
            || ["new-layer", "damaged-layer"].contains(&reason)
    };
    ensure!(reasons.lines().count() > 0 && reasons.lines().all(is_due), "{reasons}");
    Ok(())
}

/// It leaves the machine without a kubelet and with a wrong clock, so it is the very last there.
fn a_boot_can_be_cut_and_the_clock_set_back(lab: &Lab) -> Result<()> {
    // However quick the earlier reboots were, their clocks were right.
    lab.try_sh("clock-guard repairs")?.expect(0, "0 repairs")?;
    let last_ran = clock(lab)?;
    // Nor did their cuts damage etcd.
    lab.try_sh("etcd-recovery repairs")?.expect(0, "0 repairs")?;
    lab.sh("systemd-analyze security etcd-recovery.service --threshold 37; etcd-recovery status; sync -f /")?;
    lab.kubectl("create configmap last-write")?;
    lab.cut()?;
    lab.cut_in_boot("systemd-remount-fs.service", Duration::ZERO)?;
    // A boot takes a minute, so this one gets a damaged control plane too.
    lab.on_disk("truncate -s 8K var/lib/etcd/member/snap/db; : >etc/kubernetes/pki/apiserver.crt")?;
    lab.boot_in_the_past(BEHIND, &[CLOCK_GUARD])?;
    // Without clock-guard, the dead sandboxes look newer than the new ones.
    lab.await_log("runtime-recovery", "a dead sandbox of the pod kube-system/etcd-")?;
    lab.await_log(ETCD_RECOVERY, " and the WAL")?;
    lab.sh("test -s /etc/kubernetes/pki/apiserver.crt")?;
    // The API server would refuse certificates that are not valid yet, so this asks etcd's file.
    wait::until("etcd runs", || lab.sh("curl -fs http://127.0.0.1:2381/health"))?;
    lab.sh("grep -q configmaps/default/last-write /var/lib/etcd/member/snap/db")?;
    lab.try_sh("clock-guard run --once")?.expect(3, "ClockBehind")?;
    let (before, behind, after) = (host_clock()?, clock(lab)?, host_clock()?);
    ensure!(
        (before - 10..=after + 10).contains(&(behind + BEHIND)),
        "it shows {behind} at {after}"
    );

    lab.cut()?;
    lab.boot_in_the_past(BEHIND, &["kubelet"])?;
    check_that_the_clock_was_moved(lab, last_ran)?;
    check_that_saves_follow_the_clock(lab)
}

fn host_clock() -> Result<u64> {
    Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs())
}

fn clock(lab: &Lab) -> Result<u64> {
    Ok(lab.sh("date +%s")?.parse()?)
}

fn check_that_the_clock_was_moved(lab: &Lab, last_ran: u64) -> Result<()> {
    let property = |unit, name| lab.sh(&format!("systemctl show {unit} -P {name}"));
    wait::until("the runtime has started", || lab.sh("systemctl is-active containerd"))?;
    let (moved, limit) = (clock(lab)?, host_clock()? + 6 * 60);
    ensure!((last_ran..=limit).contains(&moved), "it shows {moved}, and last ran at {last_ran}");
    let ready: u64 = property(CLOCK_GUARD, "ActiveEnterTimestampMonotonic")?.parse()?;
    let runtime: u64 = property("containerd", "InactiveExitTimestampMonotonic")?.parse()?;
    ensure!(
        (1..=runtime).contains(&ready),
        "it was ready at {ready}, the runtime began at {runtime}"
    );
    wait::until("no process stays", || {
        ensure!(property(CLOCK_GUARD, "SubState")? == "exited");
        Ok(())
    })?;
    lab.try_sh("clock-guard repairs")?.expect(0, "ClockAdvanced")?.expect(0, "1 repair on")?;
    lab.try_sh("clock-guard status")?.expect(0, "The clock is not behind")?;
    Ok(())
}

fn check_that_saves_follow_the_clock(lab: &Lab) -> Result<()> {
    // This is what a time service does: it calls adjtimex with ADJ_MAXERROR, which is 4, and a small error.
    const SYNCHRONIZE: &str = "python3 -c 'import ctypes; \
        assert ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(bytes([4]), 512)) >= 0'";
    let saved = || -> Result<u64> {
        Ok(lab.sh("stat -c %Y /var/lib/relight-state/clock-guard.time")?.parse()?)
    };
    let right = clock(lab)?;
    let ahead = right + 24 * 3600;
    // The timer ignores a jump that comes while it is saving.
    wait::until("the timer waits", || {
        lab.sh("test $(systemctl show clock-guard-save.timer -P SubState) = waiting")
    })?;
    lab.sh(&format!("date -s @{ahead}"))?;
    wait::until("the jump is saved", || {
        ensure!(saved()? >= ahead);
        Ok(())
    })?;

    // A start may join a save that is under way, so only the second is sure to see the new time.
    let save = "systemctl start clock-guard-save; systemctl start clock-guard-save";
    lab.sh(&format!("date -s @{right}; {save}"))?;
    ensure!((right..ahead).contains(&saved()?), "the date that was corrected has stuck");

    let behind = right - 24 * 3600;
    lab.sh(&format!("date -s @{behind}; {save}"))?;
    ensure!(saved()? >= right, "a clock that is not synchronised has lowered the saved time");
    lab.try_sh("clock-guard status")?.expect(3, "ClockBehind")?;
    lab.sh(&format!("{SYNCHRONIZE}; {save}"))?;
    ensure!(saved()? < right, "a clock that is synchronised has not lowered the saved time");
    lab.try_sh("clock-guard repairs")?.expect(0, "since the clock is synchronised").map(drop)
}
