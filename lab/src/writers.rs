//! Runs a StatefulSet that writes numbered records, to check that a power cut loses no synced
//! write.
//!
//! The count of acknowledged records is kept in this process, which the cut does not reach.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::manifests::{claim_of_kind, classes, pod, with, workload};
use crate::{Namespace, wait};

/// Each volume's kind, its size in MiB, and the file that the records are written to.
pub const VOLUMES: [(&str, u64, &str); 4] = [
    ("xfs", 300, "/xfs/log"),
    ("ext4", 64, "/ext4/log"),
    ("directory", 1, "/directory/log"),
    ("block", 64, "/dev/block-log"),
];
const HOST_PATH: [(&str, u64, &str); 1] = [("host", 0, "/host/log")];
const POD: &str = "db-0";

/// How many records were acknowledged before one cut, and how many are missing after it.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    pub acknowledged: u64,
    pub lost: u64,
}

/// One writer for each volume, all in one pod. Clones share their counts.
#[derive(Clone)]
pub struct Writers<'a> {
    namespace: &'a Namespace<'a>,
    /// Each file, and how many of its records have been acknowledged in all.
    files: Arc<[(&'static str, AtomicU64)]>,
    /// Whether a writer syncs before it acknowledges. Turning it off proves that lost writes are
    /// noticed.
    pub syncs: bool,
    /// Whether the writer on the `directory` volume or the `hostPath` runs too.
    pub uses_folder: bool,
    /// The number of writes that have failed on an image.
    refused: Arc<AtomicU64>,
}

impl<'a> Writers<'a> {
    /// Starts the writers on one Relight volume of each kind.
    pub fn start(namespace: &'a Namespace<'a>) -> Result<Self> {
        let mounts = ["xfs", "ext4", "directory"]
            .map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
        let pod = with(pod("db"), "spec.containers.0.volumeMounts", json!(mounts));
        let pod = with(
            pod,
            "spec.containers.0.volumeDevices",
            json!([{"name": "block", "devicePath": "/dev/block-log"}]),
        );
        let templates = VOLUMES.map(|(kind, size, _)| claim_of_kind(kind, kind, size));
        namespace.apply(&classes())?;
        let set = workload("StatefulSet", &pod, 1);
        Self::run(namespace, with(set, "spec.volumeClaimTemplates", json!(templates)), &VOLUMES)
    }

    /// Starts one writer on a `hostPath`, for a node without Relight.
    pub fn on_host_path(namespace: &'a Namespace<'a>) -> Result<Self> {
        let path = json!({"path": "/var/lib/db", "type": "DirectoryOrCreate"});
        let pod = with(pod("db"), "spec.volumes", json!([{"name": "host", "hostPath": path}]));
        let mounts = json!([{"name": "host", "mountPath": "/host"}]);
        let pod = with(pod, "spec.containers.0.volumeMounts", mounts);
        Self::run(namespace, workload("StatefulSet", &pod, 1), &HOST_PATH)
    }

    fn run(
        namespace: &'a Namespace<'a>,
        set: Value,
        volumes: &[(&str, u64, &'static str)],
    ) -> Result<Self> {
        namespace.apply(&[set])?;
        namespace.await_app("db")?;
        // Only the volumes are being tested, so make the node's own files safe from the cut.
        namespace.lab.sh("sync -f /")?;
        let files = volumes.iter().map(|(.., file)| (*file, AtomicU64::new(0))).collect();
        Ok(Self { namespace, files, syncs: true, uses_folder: true, refused: Arc::default() })
    }

    fn counts(&self) -> Vec<u64> {
        self.files.iter().map(|(_, count)| count.load(Ordering::SeqCst)).collect()
    }

    pub fn acknowledged(&self) -> u64 {
        self.counts().iter().sum()
    }

    /// Runs `act` while the files are being written to, after each has received `first` more
    /// records.
    ///
    /// Record N holds the number N, at offset 16 * N. A writer prints its total after each fsync.
    pub fn during<T>(&self, first: u64, act: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.counts();
        let sync = if self.syncs { ",fsync" } else { "" };
        let mut script = format!(
            "write() {{ n=$3; while usleep 10000; do
                 if printf '%015d\\n' $n | dd of=$2 bs=16 seek=$n conv=notrunc{sync} 2>/dev/null; then n=$((n + 1)); else echo refused $1; fi
                 echo $1 $n || exit
             done; }}\n"
        );
        let working =
            || (0..before.len()).filter(|index| self.uses_folder || !self.is_folder(*index));
        for index in working() {
            script += &format!("write {index} {} {} &\n", self.files[index].0, before[index]);
        }
        self.namespace.exec_during(
            POD,
            &script,
            |line| _ = self.record_line(line),
            || {
                wait::until("every writer is at work", || {
                    let now = self.counts();
                    ensure!(working().all(|index| now[index] >= before[index] + first), "{now:?}");
                    Ok(())
                })?;
                act()
            },
        )
    }

    fn is_folder(&self, index: usize) -> bool {
        self.files
            .get(index)
            .is_some_and(|(file, _)| matches!(*file, "/directory/log" | "/host/log"))
    }

    /// Counts the writes that have failed on an image. An image is preallocated, so none should
    /// fail, even when the pool is full.
    pub fn refused(&self) -> u64 {
        self.refused.load(Ordering::SeqCst)
    }

    /// Updates the counts from one line of the writers' output.
    fn record_line(&self, line: &str) -> Option<u64> {
        if let Some(index) = line.strip_prefix("refused ") {
            let is_image = !self.is_folder(index.parse().ok()?);
            return Some(self.refused.fetch_add(is_image.into(), Ordering::SeqCst));
        }
        let (index, total) = line.split_once(' ')?;
        let (_, count) = self.files.get(index.parse::<usize>().ok()?)?;
        Some(count.fetch_max(total.parse().ok()?, Ordering::SeqCst))
    }

    /// Counts the acknowledged records that are missing or damaged.
    pub fn lost(&self) -> Result<u64> {
        let reads = self.files.iter().zip(self.counts()).map(|((file, _), count)| {
            format!("head -c {} {file} | tr '\\000' '?' || true; echo end", count * 16)
        });
        let content = self.namespace.exec(POD, &reads.collect::<Vec<_>>().join("\n"))?;
        let intact = content.split("end\n").flat_map(|file| {
            let records = (0_u64..).zip(file.as_bytes().chunks(16));
            records.filter(|(number, record)| *record == format!("{number:015}\n").as_bytes())
        });
        Ok(self.acknowledged() - u64::try_from(intact.count())?)
    }

    /// Cuts the power while every volume is being written to, boots, and counts what is missing.
    pub fn cut_under_load(&self) -> Result<Round> {
        let before = self.acknowledged();
        self.during(50, || self.namespace.lab.cut())?;
        ensure!(self.refused() == 0, "{} writes have failed", self.refused());
        self.namespace.lab.boot()?;
        self.namespace.await_ready(1)?;
        Ok(Round { acknowledged: self.acknowledged() - before, lost: self.lost()? })
    }

    pub fn stop(self) -> Result<()> {
        self.namespace.clear()?;
        self.namespace.lab.kubectl("delete storageclass xfs ext4 directory").map(drop)
    }
}
