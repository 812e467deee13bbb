//! Works out how much an idle Relight writes to the machine's disk in a day.
//!
//! The control plane writes far more, so two idle nodes cannot simply be compared. Each thing that
//! Relight does is instead done many times, and the disk's own counter gives its cost.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use relight_lab::{Lab, NODE};
use serde_json::json;

use crate::etcd::SNAPSHOTS;

const DAY: f64 = 86_400.0;
const MIB: f64 = 1_048_576.0;
/// In MiB. etcd-recovery takes a snapshot after each one or two such files.
const WAL_FILE: f64 = 61.0;
const TIMES: u32 = 60;
/// clock-guard's timer runs every five minutes.
const SAVES_A_DAY: f64 = 288.0;

/// In `period`, the daemons have written `own` MiB, and have made `changes` through the API server.
pub fn print_daily(lab: &Lab, period: Duration, own: f64, changes: usize) -> Result<()> {
    let log_before = etcd_log_size(lab)?;
    let (seconds, background) = repeat(lab, |_| Ok(String::new()))?;
    let log_a_day = (etcd_log_size(lab)? - log_before) * DAY / seconds;
    let largest = format!("du -sB1 {SNAPSHOTS}/*/ | cut -f1 | sort -n | tail -n 1");
    let snapshot = lab.sh(&largest)?.parse::<f64>()? / MIB;
    let cost = |act: &dyn Fn(u32) -> Result<String>| -> Result<f64> {
        let (busy_seconds, written) = repeat(lab, act)?;
        let added = written - background * busy_seconds / seconds;
        ensure!(added > 0.0, "the idle node's writes vary too much for this measure");
        Ok(added / f64::from(TIMES))
    };
    let change = cost(&|number| {
        let condition = json!({"type": "Lab", "status": "False", "reason": format!("R{number}")});
        let patch = json!({"status": {"conditions": [condition]}});
        lab.kubectl(&format!("patch node {NODE} --subresource=status -p {patch}"))
    })?;
    let save = cost(&|_| lab.sh("systemctl start clock-guard-save"))?;

    let periods = DAY / period.as_secs_f64();
    let parts = [
        ("the daemons' own files", own * periods),
        ("etcd, for their requests", change * changes as f64 * periods),
        ("snapshots as etcd's WAL grows, at most", snapshot * log_a_day / WAL_FILE),
        ("clock-guard", save * SAVES_A_DAY),
    ];
    println!("  written in a day, MiB: {:.0}", parts.iter().map(|(_, it)| it).sum::<f64>());
    parts.iter().for_each(|(what, written)| println!("    by {what}: {written:.1}"));
    println!("    baseline, by the whole idle node: {:.0}", background * DAY / seconds);
    Ok(())
}

/// Calls `act` many times. Returns the seconds that this took, and the MiB written meanwhile.
fn repeat(lab: &Lab, act: impl Fn(u32) -> Result<String>) -> Result<(f64, f64)> {
    let (before, started) = (written(lab)?, Instant::now());
    for number in 0..TIMES {
        act(number)?;
        // Without a pause, etcd and the filesystem's journal would write several changes at once.
        sleep(Duration::from_secs(1));
    }
    Ok((started.elapsed().as_secs_f64(), written(lab)? - before))
}

fn written(lab: &Lab) -> Result<f64> {
    let sectors = lab.sh("sync -f /; awk '{print $7}' /sys/dev/block/$(mountpoint -d /)/stat")?;
    Ok(sectors.parse::<f64>()? / 2048.0)
}

/// All that etcd has appended to its WAL since it started, in MiB.
fn etcd_log_size(lab: &Lab) -> Result<f64> {
    let script = "curl -fs http://127.0.0.1:2381/metrics | awk '/^etcd_disk_wal_write_bytes_total/ {print $2}'";
    Ok(lab.sh(script)?.parse::<f64>()? / MIB)
}
