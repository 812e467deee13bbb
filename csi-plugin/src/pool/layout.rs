//! The folders and files of a pool. This is a stored format, which later releases must open.
//!
//! ```text
//! pool.json               the format's version and the pool's ID
//! live/ID/volume.json     a volume's record, beside its `image` or its `data/`
//! creating/ID/            a volume that is being made, which no pod has seen
//! deleting/ID/            a volume whose deletion was asked for
//! ```
//!
//! A volume changes stage by one rename. So after a crash, every volume in `live` is complete, and
//! everything in the other two folders can be removed.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use common::disk::durable::{self, missing_is_fine};
use common::disk::small_file;
use common::text;

use super::id::VolumeId;
use super::record::Record;

pub(super) const LIVE: &str = "live";
pub(super) const IMAGE: &str = "image";
pub(super) const DATA: &str = "data";
pub(super) const RECORD: &str = "volume.json";
/// A file that marks a pool or a volume as the original of a copy. It holds the path of the new pool.
pub(super) const MOVED_TO: &str = "moved-to";

/// The bit in a volume folder's mode that stores [`Record::has_unrecorded_use`]. Unlike a file, it can
/// be set on a full disk. It is set-user-ID, which Linux ignores on a folder.
const UNRECORDED_USE: u32 = 0o4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Creating,
    Live,
    Deleting,
}

impl Stage {
    pub(super) const ALL: [Self; 3] = [Self::Creating, Self::Live, Self::Deleting];

    pub(super) fn folder(self) -> &'static str {
        match self {
            Self::Creating => "creating",
            Self::Live => LIVE,
            Self::Deleting => "deleting",
        }
    }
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

    pub fn record(&self) -> Result<Record, String> {
        let has_unrecorded_use = self.mode().map_err(|it| it.to_string())? & UNRECORDED_USE != 0;
        Ok(Record { has_unrecorded_use, ..Record::read(&self.record_file())? })
    }

    /// Writes `volume.json`. It does not change [`Record::has_unrecorded_use`].
    pub fn save(&self, record: &Record) -> io::Result<()> {
        record.write(&self.record_file())
    }

    /// Durably sets or clears [`Record::has_unrecorded_use`]. Returns whether that changed it.
    pub fn set_unrecorded_use(&self, is_set: bool) -> io::Result<bool> {
        let old = self.mode()?;
        let new = if is_set { old | UNRECORDED_USE } else { old & !UNRECORDED_USE };
        if new != old {
            self.set_mode(new)?;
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
