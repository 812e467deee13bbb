//! A StatefulSet that writes and syncs without pause, and an account of it that is kept off the node.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::manifests::{claim, class, pod, with, workload};
use crate::{Namespace, SCRIPT, wait};

/// Each volume, with its size, and the file that takes the records.
const VOLUMES: [(&str, &str, &str); 4] = [
    ("xfs", "300Mi", "/xfs/log"),
    ("ext4", "64Mi", "/ext4/log"),
    ("directory", "1Mi", "/directory/log"),
    ("block", "64Mi", "/dev/block-log"),
];
const POD: &str = "db-0";
/// In each round, on each volume.
const WRITES_BEFORE_CUT: u64 = 50;

#[derive(Clone, Copy, Debug)]
pub struct Round {
    pub acknowledged: u64,
    pub lost: u64,
}

pub struct Writers<'a> {
    namespace: &'a Namespace<'a>,
    /// For each volume, how many records have been acknowledged in all.
    acknowledged: [AtomicU64; VOLUMES.len()],
}

impl<'a> Writers<'a> {
    pub fn start(namespace: &'a Namespace<'a>) -> Result<Self> {
        let mounts = ["xfs", "ext4", "directory"]
            .map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
        let pod = with(pod("db"), "spec.containers.0.volumeMounts", json!(mounts));
        let pod = with(
            pod,
            "spec.containers.0.volumeDevices",
            json!([{"name": "block", "devicePath": "/dev/block-log"}]),
        );
        let templates = VOLUMES.map(|(name, size, _)| match name {
            "block" => with(claim(name, size), "spec.volumeMode", json!("Block")),
            _ => with(claim(name, size), "spec.storageClassName", json!(name)),
        });
        namespace.apply(&[
            class("xfs", json!({"backend": "image", "fsType": "xfs"})),
            class("ext4", json!({"backend": "image", "fsType": "ext4"})),
            class("directory", json!({"backend": "directory"})),
            with(workload("StatefulSet", &pod, 1), "spec.volumeClaimTemplates", json!(templates)),
        ])?;
        namespace.await_ready(1)?;
        // The node's own files are not on trial here.
        namespace.lab.sh("sync -f /")?;
        Ok(Self { namespace, acknowledged: Default::default() })
    }

    /// Cuts the power while every volume is being written to, boots, and counts what is missing.
    pub fn cut_under_load(&mut self) -> Result<Round> {
        let counts = || self.acknowledged.each_ref().map(|count| count.load(Ordering::SeqCst));
        let before = counts();
        let mut writers = VOLUMES
            .iter()
            .zip(before)
            .map(|((.., file), next)| self.write(file, next))
            .collect::<Result<Vec<_>>>()?;
        std::thread::scope(|scope| {
            for (writer, count) in writers.iter_mut().zip(&self.acknowledged) {
                let lines = writer.stdout.take().map(|stdout| BufReader::new(stdout).lines());
                scope.spawn(move || {
                    lines
                        .into_iter()
                        .flatten()
                        .map_while(|line| line.ok()?.parse().ok())
                        .for_each(|total| count.store(total, Ordering::SeqCst))
                });
            }
            let busy = wait::until("every writer is at work", || {
                ensure!(
                    counts()
                        .iter()
                        .zip(before)
                        .all(|(now, before)| *now >= before + WRITES_BEFORE_CUT),
                    "{:?}",
                    counts()
                );
                Ok(())
            });
            let cut = self.namespace.lab.cut();
            for writer in &mut writers {
                writer.kill()?;
                writer.wait()?;
            }
            busy.and(cut)
        })?;

        self.namespace.lab.boot()?;
        self.namespace.await_ready(1)?;
        let mut round = Round {
            acknowledged: counts().iter().sum::<u64>() - before.iter().sum::<u64>(),
            lost: 0,
        };
        for ((.., file), count) in VOLUMES.iter().zip(counts()) {
            let content =
                self.namespace.exec(POD, &format!("head -c {} {file} || true", count * 16))?;
            let intact = (0..count)
                .zip(content.lines())
                .filter(|(number, line)| line.parse() == Ok(*number))
                .count();
            round.lost += count - u64::try_from(intact)?;
        }
        Ok(round)
    }

    /// Record N is its own number, at offset 16 N. The writer prints the total after each fsync.
    fn write(&self, file: &str, next: u64) -> Result<Child> {
        let script = format!(
            "n={next}; while printf '%015d\\n' $n | dd of={file} bs=16 seek=$n conv=notrunc,fsync 2>/dev/null; do n=$((n + 1)); echo $n; done"
        );
        let mut exec = Command::new(SCRIPT);
        exec.args(["kubectl", "-n", &self.namespace.name, "exec", POD, "--", "sh", "-c", &script]);
        exec.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().context("cannot start a writer")
    }

    pub fn stop(self) -> Result<()> {
        self.namespace.clear()?;
        self.namespace.lab.kubectl("delete storageclass xfs ext4 directory").map(drop)
    }
}
