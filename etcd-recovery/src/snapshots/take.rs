//! Takes a snapshot from the running etcd, and checks it before it counts.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use common::disk::{self, durable, expected_mounts};
use common::text;
use crc32c::Crc32cWriter;
use k8s_openapi::jiff::Timestamp;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{FORMAT, RECORD, RESERVE_PERCENT, Record, Snapshot, Snapshots, VALUES, keep};
use crate::client::{CALL_TIMEOUT, Etcd};
use crate::cluster::Identity;
use crate::data::db::Database;
use crate::data::values::checksum;
use crate::data::{snap, wal};

/// One large sync at the end would hold up etcd's own.
const SYNC_INTERVAL: usize = 8 << 20;

#[derive(Debug, thiserror::Error)]
#[error("etcd runs, but {0}")]
pub struct DamagedWhileRunning(String);

impl Snapshots {
    /// The caller holds the daemon's lock.
    pub async fn take(
        &self,
        etcd: &Etcd,
        member: &Path,
        identity: Identity,
        authority: String,
    ) -> anyhow::Result<Snapshot> {
        if let Some((point, _)) = expected_mounts::missing(&self.folder)? {
            bail!("nothing is mounted on {}", point.display());
        }
        durable::create_folder(&self.folder, 0o700)?;
        let folder = self.unfinished()?;
        let status = etcd.status().await?;
        self.make_room(status.db_size.unsigned_abs())?;
        durable::create_folder(&folder, 0o700)?;

        let revision = status.header.unwrap_or_default().revision;
        let oldest =
            self.list()?.into_iter().rfind(|it| it.record.identity.cluster == identity.cluster);
        let record = Record {
            first_id: oldest.map(|it| it.record.first_id.unwrap_or(it.id)),
            identity,
            authority,
            taken: Timestamp::now().as_second(),
            revision,
            ..Record::default()
        };
        let id = self.numbered_folders()?.first().map_or(1, |(id, _)| id.saturating_add(1));
        let written = write(etcd, member, Snapshot { id, folder, size: 0, record }).await;
        let snapshot = written.inspect_err(|_| drop(self.unfinished()))?;
        let folder = self.folder.join(id.to_string());
        durable::rename(&snapshot.folder, &folder)?;
        keep::surplus(&self.list()?).into_iter().try_for_each(|old| self.remove(old))?;
        Ok(Snapshot { folder, ..snapshot })
    }

    /// Removes the oldest snapshots if that makes enough room, and never the newest of any cluster.
    fn make_room(&self, size: u64) -> anyhow::Result<()> {
        let all = self.list()?;
        let mut spare = keep::spare(&all).into_iter();
        while disk::room(&self.folder, RESERVE_PERCENT)? < size {
            let free = disk::room(&self.folder, 0)? + spare.clone().map(|it| it.size).sum::<u64>();
            let reserve = disk::size(&self.folder)? / 100 * RESERVE_PERCENT;
            let oldest = spare.next_back().filter(|_| free >= reserve + size);
            let why = || {
                format!(
                    "{} more would leave less than {RESERVE_PERCENT}% of the disk free",
                    text::size(size)
                )
            };
            self.remove(oldest.with_context(why)?)?;
        }
        Ok(())
    }
}

async fn write(etcd: &Etcd, member: &Path, mut snapshot: Snapshot) -> anyhow::Result<Snapshot> {
    // This comes first, because etcd cannot start from a `.snap` file that is newer than its database.
    if let Some(snap) = snap::list(&member.join("snap"))?.pop() {
        durable::write(
            &snapshot.folder.join(snap.path.file_name().unwrap_or_default()),
            &fs_err::read(&snap.path)?,
        )?;
    }
    let (mut file, mut unsynced) = (fs_err::File::create_new(snapshot.database())?, 0);
    let mut parts = etcd.snapshot().await?;
    while let Some(part) =
        timeout(CALL_TIMEOUT, parts.message()).await.context("etcd has stopped sending")??
    {
        file.write_all(&part.blob)?;
        unsynced += part.blob.len();
        if unsynced >= SYNC_INTERVAL {
            unsynced = 0;
            file.sync_data()?;
        }
    }
    file.sync_all()?;
    snapshot.size = file.metadata()?.len();
    let member = member.to_owned();
    spawn_blocking(move || check_and_record(&member, snapshot)).await?
}

fn check_and_record(member: &Path, mut snapshot: Snapshot) -> anyhow::Result<Snapshot> {
    ensure!(snapshot.unpack(&mut io::sink())?, "it does not match its digest");
    let values = BufWriter::new(fs_err::File::create_new(snapshot.folder.join(VALUES))?);
    let (mut values, mut written) = (Crc32cWriter::new(values), Ok(()));
    let database = Database::read(&snapshot.database(), |_, value| {
        if written.is_ok() {
            written = values.write_all(&checksum(value).to_le_bytes());
        }
    })?;
    if let Some(damage) = database.damage {
        bail!(DamagedWhileRunning(damage));
    }
    (snapshot.record.index, snapshot.record.mark) =
        (database.index, wal::mark(member, database.index)?);
    snapshot.record.values_checksum = written.map(|()| values.crc32c())?;
    values.into_inner().into_inner()?.sync_all()?;
    FORMAT.write(&snapshot.folder.join(RECORD), &snapshot.record)?;
    Ok(snapshot)
}
