//! Mistakes in the settings files, which must neither keep a node down nor cost it data.

use anyhow::{Result, ensure};
use relight_lab::manifests::{claim, mounting, pod};
use relight_lab::{DAEMONS, Namespace, damage, wait};

crate::runner::tests! {
    OnNode: a_typo_an_emptied_file_or_a_dry_run_keeps_nothing_down_and_deletes_nothing;
}

const VOLUME_IS_THERE: &str = "ls /var/lib/relight/volumes/live/*/volume.json";

fn a_typo_an_emptied_file_or_a_dry_run_keeps_nothing_down_and_deletes_nothing(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let (lab, all) = (namespace.lab, DAEMONS.join(" "));
    lab.sh("echo RELIGHT_METRICS_ADDRESS=:9811 >/etc/relight/csi-plugin.env; systemctl restart csi-plugin")?;
    namespace.apply(&[claim("data", "16Mi"), mounting(pod("db"), "data")])?;
    namespace.await_ready(1)?;
    lab.sh("echo RELIGHT_LOG_LEVEL=deb >/etc/relight/relight.env; sync -f /")?;
    lab.cut()?;
    damage::empty(lab, &["etc/relight/csi-plugin.env", damage::CPU_MANAGER_STATE])?;
    lab.boot()?;

    // The kubelet starts only if its torn file has been set aside.
    namespace.await_ready(1)?;
    for daemon in DAEMONS {
        lab.await_log(daemon, "relight.env:1: RELIGHT_LOG_LEVEL")?;
        lab.try_sh(&format!("{daemon} status"))?.expect(2, "relight.env:1")?;
    }
    lab.await_log("csi-plugin", "csi-plugin.env has lost its content")?;
    lab.sh("curl -s 127.0.0.1:9811/metrics | grep '^relight_problems.* [1-9]$'")?;
    namespace.kubectl("delete pod/db pvc/data")?;
    await_held_deletion(namespace, "relight.env:1")?;

    // Each daemon sees the edit, and restarts by itself.
    lab.sh(
        "cd /etc/relight; echo RELIGHT_DRY_RUN=true >new; rm csi-plugin.env; mv new relight.env",
    )?;
    await_held_deletion(namespace, "dry run")?;
    for daemon in DAEMONS.iter().filter(|daemon| **daemon != "kvm-device-plugin") {
        lab.await_log(daemon, "RELIGHT_DRY_RUN is set in /etc/relight/relight.env:1")?;
        lab.try_sh(&format!("{daemon} status"))?.expect(3, "RELIGHT_DRY_RUN is set")?;
    }

    lab.sh(&format!(
        "rm /etc/relight/relight.env; orphan-reaper quarantine purge --all; systemctl restart {all}"
    ))?;
    wait::until("the volume has gone", || lab.sh(&format!("! {VOLUME_IS_THERE}"))).map(drop)
}

fn await_held_deletion(Namespace { lab, .. }: &Namespace<'_>, why: &str) -> Result<()> {
    wait::until("csi-plugin has held the deletion back", || {
        let journal = lab.journal("csi-plugin")?;
        ensure!(
            journal.lines().any(|line| line.contains("pvc-") && line.contains(why)),
            "{journal}"
        );
        Ok(())
    })?;
    lab.sh(VOLUME_IS_THERE).map(drop)
}
