//! The folder of snapshots.
//!
//! Each is a numbered folder that appears whole or not at all. It holds `db`, as `etcdctl snapshot save`
//! would write it, a `.snap` file of the same time, the checksums of its values, and a record.

mod changes;
mod keep;
pub mod schedule;
mod take;

use std::io::ErrorKind::{InvalidData, NotADirectory, NotFound};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use common::disk::stored::Format;
use common::disk::{durable, small_file, tree};
use common::problem::Problem;
use common::text;
use k8s_openapi::jiff::Timestamp;
use ring::digest::{self, SHA256, SHA256_OUTPUT_LEN};
use serde::{Deserialize, Serialize};

pub use self::take::DamagedWhileRunning;
use crate::cli::Settings;
use crate::cluster::Identity;
use crate::code::Code;
use crate::data::BUFFER_SIZE;
use crate::data::values::Baseline;
use crate::data::wal::Mark;
use crate::member::Member;

const FORMAT: Format = Format { version: 1, size_limit: 64 << 10 };
const RECORD: &str = "snapshot.json";
/// It has 4 bytes for each value, little-endian.
const VALUES: &str = "values";
/// With less than this free, the kubelet evicts pods and deletes images.
pub const RESERVE_PERCENT: u64 = 15;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub identity: Identity,
    /// The digest of the cluster's CA certificate.
    pub authority: String,
    /// In seconds since 1970. The clock may have been wrong, so only the IDs give the order.
    pub taken: i64,
    /// The snapshot has every change up to this one, and perhaps a few more.
    pub revision: i64,
    /// The last entry of the WAL that it has.
    pub index: u64,
    pub mark: Option<Mark>,
    /// The checksum of its file `values`.
    pub values_checksum: u32,
    /// The ID of this cluster's first snapshot, unless this is that one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_id: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub id: u64,
    pub folder: PathBuf,
    pub size: u64,
    pub record: Record,
}

impl Snapshot {
    pub fn database(&self) -> PathBuf {
        self.folder.join("db")
    }

    pub fn taken(&self) -> Timestamp {
        Timestamp::from_second(self.record.taken).unwrap_or_default()
    }

    /// Writes the database to `output` without the digest at its end, and returns whether that digest is right.
    pub fn unpack(&self, output: &mut impl Write) -> io::Result<bool> {
        let mut input = fs_err::File::open(self.database())?;
        let mut database = (&mut input).take(self.size.saturating_sub(SHA256_OUTPUT_LEN as u64));
        let (mut hash, mut buffer) = (digest::Context::new(&SHA256), vec![0; BUFFER_SIZE]);
        while let Some(read @ [_, ..]) =
            database.read(&mut buffer).map(|length| buffer.get(..length))?
        {
            hash.update(read);
            output.write_all(read)?;
        }
        let mut stated = Vec::new();
        input.read_to_end(&mut stated)?;
        Ok(stated == hash.finish().as_ref())
    }
}

#[derive(Clone, Debug)]
pub struct Snapshots {
    pub folder: PathBuf,
}

impl Snapshots {
    pub fn of(settings: &Settings) -> Self {
        Self {
            folder: settings
                .snapshot_dir
                .clone()
                .unwrap_or_else(|| crate::state_folder().join("snapshots")),
        }
    }

    /// Newest first. One whose record or database is missing or damaged is left out, and is never removed.
    pub fn list(&self) -> io::Result<Vec<Snapshot>> {
        let mut snapshots = Vec::new();
        for (id, folder) in self.numbered_folders()? {
            let size = fs_err::metadata(folder.join("db")).map(|it| it.len());
            match size.and_then(|size| Ok((size, FORMAT.read(&folder.join(RECORD))?))) {
                Ok((size, record)) => snapshots.push(Snapshot { id, folder, size, record }),
                Err(error) if matches!(error.kind(), NotFound | NotADirectory | InvalidData) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(snapshots)
    }

    pub fn newest_of(&self, identity: Identity) -> io::Result<Option<Snapshot>> {
        Ok(self.list()?.into_iter().find(|it| it.record.identity == identity))
    }

    /// What the newest snapshot of `member`'s data holds. Without it, the data is only checked less well.
    pub fn baseline(&self, member: &Member) -> Option<Baseline> {
        let Snapshot { folder, record, .. } =
            self.newest_of(Identity::read(&member.folder())?).ok()??;
        let bytes = fs_err::read(folder.join(VALUES)).ok()?;
        (crc32c::crc32c(&bytes) == record.values_checksum).then(|| Baseline {
            index: record.index,
            mark: record.mark,
            revision: record.revision,
            checksums: bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect(),
        })
    }

    /// Says so if etcd has begun anew under the same CA, as it does when its folder or its disk is missing.
    pub fn of_replaced_data(&self) -> io::Result<Option<Problem>> {
        let all = self.list()?;
        let Some(newest) = all.first() else { return Ok(None) };
        let Record { identity, authority, revision, first_id, .. } = &newest.record;
        let others = all.iter().filter(|it| {
            it.record.identity.cluster != identity.cluster && it.record.authority == *authority
        });
        // Data counts if it came before the present data, or got further. What etcd wrote while its disk was missing does neither.
        let first_id = first_id.unwrap_or(newest.id);
        let earlier: Vec<_> =
            others.filter(|it| it.id < first_id || it.record.revision > *revision).collect();
        let folders: Vec<_> =
            earlier.iter().map(|it| text::shell_word(it.folder.display())).collect();
        Ok(earlier.first().map(|snapshot @ Snapshot { id, folder, .. }| {
            let message = format!(
                "etcd's data does not continue snapshot {id}, of {}. It was replaced, or etcd has started empty or with damaged data.",
                snapshot.taken()
            );
            let remedy = format!(
                "If the cluster is as it should be, remove {}. If not, mount etcd's disk, or run `etcd-recovery restore {id}`.",
                folders.join(" ")
            );
            Problem::error(Code::EtcdDataReplaced, folder.display(), message, remedy)
        }))
    }

    fn numbered_folders(&self) -> io::Result<Vec<(u64, PathBuf)>> {
        let mut folders = Vec::new();
        for entry in durable::missing_is_fine(fs_err::read_dir(&self.folder))?.into_iter().flatten()
        {
            let entry = entry?;
            folders.extend(
                entry.file_name().to_str().and_then(|it| Some((it.parse().ok()?, entry.path()))),
            );
        }
        folders.sort_by(|one, other| other.cmp(one));
        Ok(folders)
    }

    /// Where a snapshot is while it is written or removed. What a cut has left there is cleared first.
    fn unfinished(&self) -> io::Result<PathBuf> {
        let folder = self.folder.join(".relight-unfinished");
        tree::remove(&folder).map(|()| folder)
    }

    fn remove(&self, snapshot: &Snapshot) -> io::Result<()> {
        durable::rename(&snapshot.folder, &self.unfinished()?)?;
        self.unfinished().map(drop)
    }
}

/// For [`Record::authority`]. It is the same for a certificate in any layout, and empty if there is none.
pub fn authority(kubernetes_dir: &Path) -> String {
    let content = small_file::read(&kubernetes_dir.join("pki/ca.crt"), 1 << 20).unwrap_or_default();
    let digest = common::pem::block(&content, common::pem::CERTIFICATE)
        .map(|der| digest::digest(&SHA256, &der));
    digest.iter().flat_map(AsRef::as_ref).map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole() {
        crate::testing::check_opens_whole::<Record>(FORMAT, "snapshot-format-1.json");
        crate::testing::check_opens_whole::<Record>(FORMAT, "snapshot-format-1-later.json");
    }
}
