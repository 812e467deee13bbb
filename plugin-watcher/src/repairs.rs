//! The count of repairs, kept under `/run` so that a restart does not renew it and `status` can show it.

use std::io;
use std::path::{Path, PathBuf};

use common::disk::durable;
use common::disk::stored::Format;
use serde::{Deserialize, Serialize};

use crate::walk::Identity;

const FORMAT: Format = Format { version: 1, size_limit: 1 << 20 };

/// A socket, and the kubelet that it is to register with. A new one of either starts afresh.
pub type Pair = (Identity, Option<Identity>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repairs {
    pub done: u32,
    /// Its registration is known to have failed, whatever the CSINode says.
    pub owed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally(Vec<(Pair, Repairs)>);

#[derive(Serialize, Deserialize)]
struct Stored {
    repairs: Vec<(Pair, Repairs)>,
}

impl Tally {
    /// Empty if the file is missing or unusable: that costs a few more repairs at worst.
    pub fn load(folder: &Path) -> Self {
        let stored = FORMAT.read::<Stored>(&file_in(folder));
        Self(stored.map(|stored| stored.repairs).unwrap_or_default())
    }

    pub fn of(&self, pair: Pair) -> Repairs {
        self.0
            .iter()
            .find(|(known, _)| *known == pair)
            .map(|(_, repairs)| *repairs)
            .unwrap_or_default()
    }

    /// Writes only if something has changed.
    pub fn replace(
        &mut self,
        folder: &Path,
        all: impl Iterator<Item = (Pair, Repairs)>,
    ) -> io::Result<()> {
        let mut repairs: Vec<_> =
            all.filter(|(_, repairs)| *repairs != Repairs::default()).collect();
        repairs.sort_by_key(|(pair, _)| *pair);
        if repairs != self.0 {
            self.0.clone_from(&repairs);
            durable::create_folder(folder, 0o700)?;
            FORMAT.write(&file_in(folder), &Stored { repairs })?;
        }
        Ok(())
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
            Tally::load(folder.path()).of((Identity::default(), None)),
            Repairs { done: 2, owed: true }
        );
    }

    #[test]
    fn a_damaged_file_counts_what_it_plainly_says_or_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let later = String::from_utf8_lossy(FORMAT_1).replace("\"format\":1", "\"format\":2");
        proptest!(seeded(), |(content in prop_oneof![damaged(FORMAT_1), damaged(later.as_bytes())])| {
            std::fs::write(file_in(folder.path()), &content).unwrap();
            let said: serde_json::Value = serde_json::from_slice(&content).unwrap_or_default();
            if let [(_, repairs)] = Tally::load(folder.path()).0[..] {
                prop_assert!(said["format"] == 1 && said["repairs"][0][1]["done"] == repairs.done);
            }
        });
    }

    #[test]
    fn a_file_may_have_1_mib() {
        let folder = tempfile::tempdir().unwrap();
        let read = || Tally::load(folder.path()).0.pop().ok_or("empty");
        check_size_limit(&file_in(folder.path()), FORMAT_1, 1 << 20, read).unwrap();
    }
}
