//! Counts each socket's repairs in a file in `/run`, so that a restart keeps them and `status` shows them.

use std::path::{Path, PathBuf};

use common::disk::stored::Format;
use common::kubelet::plugin_registry::SocketId;
use common::problem::Problem;
use serde::{Deserialize, Serialize};

use crate::code::Code;

const FORMAT: Format = Format { version: 1, size_limit: 1 << 20 };

/// A socket, and the kubelet that it is to register with. If either is new, the count starts again.
pub type RepairKey = (SocketId, Option<SocketId>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repairs {
    pub done: u32,
    /// Its registration is known to have failed, whatever the CSINode says.
    #[serde(rename = "owed")]
    pub known_failed: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RepairCounts {
    repairs: Vec<(RepairKey, Repairs)>,
    /// Why the file does not hold `repairs`, if the last write failed.
    #[serde(skip)]
    failure: Option<Problem>,
}

impl RepairCounts {
    /// The result is empty if the file is missing or unusable. That costs a few more repairs at worst.
    pub fn load(folder: &Path) -> Self {
        FORMAT.read(&file_in(folder)).unwrap_or_default()
    }

    pub fn of(&self, key: RepairKey) -> Repairs {
        let found = self.repairs.iter().find(|(known, _)| *known == key);
        found.map(|(_, repairs)| *repairs).unwrap_or_default()
    }

    /// Replaces the counts, and writes them if the file is out of date. Returns why it could not.
    pub fn save(
        &mut self,
        folder: &Path,
        all: impl Iterator<Item = (RepairKey, Repairs)>,
    ) -> Option<Problem> {
        let mut repairs: Vec<_> =
            all.filter(|(_, repairs)| *repairs != Repairs::default()).collect();
        repairs.sort_by_key(|(key, _)| *key);
        if repairs != self.repairs || self.failure.is_some() {
            self.repairs = repairs;
            self.failure = FORMAT.save(&file_in(folder), 0o700, self).err().map(|error| {
                let message = format!(
                    "The count of repairs cannot be saved ({error}), so a restart may repeat some."
                );
                let remedy = "Check that RELIGHT_RUN_DIR can be written.";
                Problem::error(Code::RepairCountNotSaved, folder.display(), message, remedy)
            });
        }
        self.failure.clone()
    }
}

fn file_in(folder: &Path) -> PathBuf {
    folder.join("repairs.json")
}

#[cfg(test)]
mod tests {
    use common::testing::{check_size_limit, damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const FORMAT_1: &[u8] =
        br#"{"format":1,"repairs":[[[{"made":[0,0],"inode":0},null],{"done":2,"owed":true}]]}"#;

    #[test]
    fn format_1_is_read() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(file_in(folder.path()), FORMAT_1).unwrap();
        assert_eq!(
            RepairCounts::load(folder.path()).of((SocketId::default(), None)),
            Repairs { done: 2, known_failed: true }
        );
    }

    #[test]
    fn a_failed_write_stays_a_problem_until_a_later_one_succeeds() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("run");
        std::fs::write(&folder, "a file in the folder's way").unwrap();
        let entry = ((SocketId::default(), None), Repairs { done: 1, known_failed: false });
        let mut counts = RepairCounts::default();
        let mut save = || counts.save(&folder, [entry].into_iter());
        assert!(save().is_some() && save().is_some());
        std::fs::remove_file(&folder).unwrap();
        assert_eq!((save(), RepairCounts::load(&folder).of(entry.0)), (None, entry.1));
    }

    #[test]
    fn a_damaged_file_gives_the_counts_that_it_holds_or_none() {
        let folder = tempfile::tempdir().unwrap();
        let later = String::from_utf8_lossy(FORMAT_1).replace("\"format\":1", "\"format\":2");
        proptest!(seeded(), |(content in prop_oneof![damaged(FORMAT_1), damaged(later.as_bytes())])| {
            std::fs::write(file_in(folder.path()), &content).unwrap();
            let said: serde_json::Value = serde_json::from_slice(&content).unwrap_or_default();
            if let [(_, repairs)] = RepairCounts::load(folder.path()).repairs[..] {
                prop_assert!(said["format"] == 1 && said["repairs"][0][1]["done"] == repairs.done);
            }
        });
    }

    #[test]
    fn a_file_may_have_1_mib() {
        let folder = tempfile::tempdir().unwrap();
        let read = || RepairCounts::load(folder.path()).repairs.pop().ok_or("empty");
        check_size_limit(&file_in(folder.path()), FORMAT_1, 1 << 20, read).unwrap();
    }
}
