//! The folders and files of a pool. This is a stored format, which later releases must open.
//!
//! ```text
//! pool.json               the format's version and the pool's ID
//! live/ID/volume.json     a volume's record, beside its `image` or its `data/`
//! creating/ID/            a volume or a copy that is being made, which no pod has seen
//! snapshots/ID/           a copy of a volume, stored in the same way
//! deleted/ID/             a volume that was deleted, and can still be brought back
//! deleting/ID/            a volume whose files are being removed
//! ```
//!
//! A volume changes stage by one rename. So after a crash, every one in `live`, `snapshots` or `deleted` is complete.
//! Whatever is in the other two folders can be removed, unless a process has its folder locked.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::disk::durable::{self, missing_is_fine};
use common::disk::lock::Lock;
use common::disk::small_file;
use common::text;

use super::id::VolumeId;
use super::record::Record;

pub(super) const LIVE: &str = "live";
pub const IMAGE: &str = "image";
pub(super) const DATA: &str = "data";
pub(super) const RECORD: &str = "volume.json";
/// A file that marks a pool or a volume as the original of a copy. It holds the path of the new pool.
pub(super) const MOVED_TO: &str = "moved-to";

/// A sign that a volume's record may be behind the cluster, so that a restored PV must not delete it.
///
/// Each is a bit in the mode of the volume's folder, because a mode can be written to a full disk.
#[derive(Clone, Copy, Debug)]
pub enum Mark {
    /// A pod may have used the volume while the daemon could not tell that the record matches the PV.
    UnseenUse = 0o4000,
    /// The daemon has seen a new claim, a new PV or the policy Retain, and has not recorded it yet.
    UnrecordedChange = 0o200,
}

/// The owner's write bit marks a folder when it is cleared. Root can write there all the same.
///
/// The setgid bit would not do as a mark, because a new folder inherits it.
const INVERTED_BITS: u32 = Mark::UnrecordedChange as u32;

/// A stage's name is that of its folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::AsRefStr)]
#[strum(serialize_all = "lowercase")]
pub enum Stage {
    Creating,
    Live,
    Snapshots,
    Deleted,
    Deleting,
}

impl Stage {
    pub(super) const ALL: [Self; 5] =
        [Self::Creating, Self::Live, Self::Snapshots, Self::Deleted, Self::Deleting];
    /// Every pool has these folders. The others are made when they are first needed.
    pub(super) const REQUIRED: [Self; 3] = [Self::Creating, Self::Live, Self::Deleting];
}

#[derive(Clone, Debug)]
pub struct Volume {
    pub id: VolumeId,
    pub folder: Folder,
    pub record: Record,
}

impl Volume {
    /// Names the volume and its claim, for use in a sentence.
    pub fn describe(&self) -> String {
        match &self.record.claim {
            Some(claim) => format!("volume {} ({}/{})", self.id, claim.namespace, claim.name),
            None => format!("volume {}", self.id),
        }
    }
}

/// One volume's folder.
#[derive(Clone, Debug)]
pub struct Folder(pub(super) PathBuf);

impl Folder {
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn image(&self) -> PathBuf {
        self.0.join(IMAGE)
    }

    pub fn data(&self) -> PathBuf {
        self.0.join(DATA)
    }

    /// It fails at once if another process or thread has it locked.
    pub fn lock(&self) -> io::Result<Lock> {
        Lock::acquire(&self.0, Duration::ZERO)
    }

    pub fn record(&self) -> Result<Record, String> {
        let marks = self.mode().map_err(|error| error.to_string())? ^ INVERTED_BITS;
        Ok(Record {
            has_unseen_use: marks & Mark::UnseenUse as u32 != 0,
            has_unrecorded_change: marks & Mark::UnrecordedChange as u32 != 0,
            ..Record::read(&self.record_file()).map_err(|error| error.to_string())?
        })
    }

    /// Whether the record is missing or invalid. An error that may pass does not count.
    pub(super) fn has_damaged_record(&self) -> bool {
        use io::ErrorKind::*;
        self.0.is_symlink()
            || Record::read(&self.record_file()).is_err_and(|error| {
                matches!(
                    error.kind(),
                    NotFound
                        | NotADirectory
                        | IsADirectory
                        | InvalidData
                        | InvalidInput
                        | FileTooLarge
                )
            })
    }

    /// Writes `volume.json`. It changes no [`Mark`].
    pub fn save(&self, record: &Record) -> io::Result<()> {
        record.write(&self.record_file())
    }

    /// Durably sets or clears a mark. Returns whether that changed it.
    pub fn set_mark(&self, mark: Mark, is_set: bool) -> io::Result<bool> {
        let old = self.mode()? ^ INVERTED_BITS;
        let new = if is_set { old | mark as u32 } else { old & !(mark as u32) };
        if new != old {
            self.set_mode(new ^ INVERTED_BITS)?;
        }
        Ok(new != old)
    }

    pub fn mode(&self) -> io::Result<u32> {
        Ok(fs_err::symlink_metadata(&self.0)?.mode() & 0o7777)
    }

    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        fs_err::set_permissions(&self.0, Permissions::from_mode(mode))?;
        durable::sync(&self.0)
    }

    pub(super) fn record_file(&self) -> PathBuf {
        self.0.join(RECORD)
    }
}

/// The pool that `folder` was copied to, if it is marked as an original. It is a pool's or a volume's.
pub(super) fn moved_to(folder: &Path) -> io::Result<Option<String>> {
    let content = missing_is_fine(small_file::read(&folder.join(MOVED_TO), 8 << 10))?;
    Ok(content.map(|path| text::decode(&path)))
}

/// The live volume whose image or data contains `path`. It uses only the path, so it works when the
/// pool is gone. The first match counts, because a pod chooses the names below it.
pub fn volume_of(path: &Path) -> Option<VolumeId> {
    let parts: Vec<_> = path.iter().collect();
    parts.windows(3).find_map(|window| match window {
        [stage, id, content] if *stage == LIVE && (*content == IMAGE || *content == DATA) => {
            VolumeId::parse(id.to_str()?)
        }
        _ => None,
    })
}
