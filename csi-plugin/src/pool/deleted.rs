//! The volumes in `deleted`, and their file `deleted.json`.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use common::disk::durable::missing_is_fine;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::record::FORMAT;
use super::{Folder, Pool, Stage, VolumeId};

/// These are hours in which the daemon runs, because the date can jump by days when a clock is set.
const HOURS_TO_KEEP: u32 = 3 * 24;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Note {
    deleted_at: Timestamp,
    /// The space that its removal will free.
    held_bytes: u64,
    /// How many of the daemon's hours have ended since the deletion. The first was not a whole one.
    #[serde(default)]
    counted_hours: u32,
}

#[derive(Clone, Debug)]
pub struct Deleted {
    pub id: VolumeId,
    pub folder: Folder,
    pub at: Timestamp,
    pub held_bytes: u64,
    pub counted_hours: u32,
}

impl Deleted {
    pub fn is_time_up(&self) -> bool {
        self.counted_hours > HOURS_TO_KEEP
    }

    /// The earliest that its time can be up.
    pub fn kept_until(&self) -> Timestamp {
        let hours = HOURS_TO_KEEP.saturating_sub(self.counted_hours);
        let left = SignedDuration::from_hours(hours.into());
        Timestamp::now().checked_add(left).unwrap_or(Timestamp::MAX)
    }

    pub fn count_an_hour(&self) -> io::Result<()> {
        let _lock = self.folder.lock()?;
        let counted_hours = self.counted_hours.saturating_add(1);
        let note = Note { deleted_at: self.at, held_bytes: self.held_bytes, counted_hours };
        FORMAT.write(&self.folder.deletion_note(), &note)
    }
}

impl Pool {
    /// Oldest first.
    pub fn deleted(&self) -> io::Result<Vec<Deleted>> {
        let ids = self.ids(Stage::Deleted)?;
        let found = ids.iter().filter_map(|id| self.find_deleted(id).transpose());
        let mut found = found.collect::<io::Result<Vec<_>>>()?;
        found.sort_by_key(|it| it.at);
        Ok(found)
    }

    pub fn find_deleted(&self, id: &VolumeId) -> io::Result<Option<Deleted>> {
        let folder = self.folder(Stage::Deleted, id);
        let found = missing_is_fine(fs_err::symlink_metadata(folder.path()))?;
        Ok(found.filter(|it| it.is_dir()).map(|found| {
            // Without its note, its time begins again, so it is not removed early.
            let Note { deleted_at, held_bytes, counted_hours } =
                FORMAT.read(&folder.deletion_note()).unwrap_or(Note {
                    deleted_at: Timestamp::from_second(found.ctime()).unwrap_or_default(),
                    held_bytes: 0,
                    counted_hours: 0,
                });
            Deleted { id: id.clone(), folder, at: deleted_at, held_bytes, counted_hours }
        }))
    }
}

impl Folder {
    /// The note means nothing until the folder is in `deleted`.
    pub fn note_deletion(&self, held_bytes: u64) -> io::Result<()> {
        let note = Note { deleted_at: Timestamp::now(), held_bytes, counted_hours: 0 };
        FORMAT.write(&self.deletion_note(), &note)
    }

    pub fn deletion_note(&self) -> PathBuf {
        self.path().join("deleted.json")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/deleted-v1.json");
        let note = Note {
            deleted_at: "2026-03-04T05:06:07.5Z".parse().unwrap(),
            held_bytes: 1 << 30,
            counted_hours: 0,
        };
        assert_eq!(FORMAT.read::<Note>(fixture.as_ref()).unwrap(), note);
    }
}
