//! The stored record of which layers are known to be on the disk, and what a check found in the others.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use common::disk;
use common::disk::stored::Format;
use common::disk::with_previous::WithPrevious;
use common::problem::Problem;
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format { version: 1, size_limit: 32 << 20 };

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// The boot in which `layers` was last brought up to date. It is empty before the first pass.
    pub boot_id: String,
    /// By chain ID.
    pub layers: BTreeMap<String, Entry>,
    /// The containers that were made on a layer before it was mended, until their pods are restarted.
    pub stale_containers: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// In nanoseconds. It tells a layer from an earlier one of the same name, and is never used as a time.
    pub created: i64,
    pub state: State,
    /// Why the last check left the layer damaged or unchecked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<Problem>,
    /// Where the damaged files went in the last repair.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set_aside: Option<PathBuf>,
    /// Of the sound files, as the last check found them. Without it, the next check makes a copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    /// It was synced in the boot that unpacked it, or it is older than the record.
    #[default]
    Synced,
    /// The node may have gone down between its unpacking and its sync.
    Suspect,
    /// It was found equal to its blob, or was made so.
    Checked,
    Damaged,
}

impl Entry {
    pub fn is_whole(&self) -> bool {
        matches!(self.state, State::Synced | State::Checked)
    }

    pub fn has_problem(&self) -> bool {
        self.problem.is_some()
    }
}

impl Record {
    pub fn path() -> PathBuf {
        disk::state_folder().join("runtime-recovery/layers.json")
    }

    fn file() -> WithPrevious {
        WithPrevious { format: FORMAT, path: Self::path() }
    }

    pub fn read() -> io::Result<Self> {
        Ok(Self::file().read()?.unwrap_or_default())
    }

    pub fn write(&self) -> io::Result<()> {
        Self::file().save(self)
    }

    /// Makes the record hold exactly these layers, given with their times of creation.
    ///
    /// Returns how many are new. The caller must sync those before it writes the record.
    pub fn update<'a>(
        &mut self,
        boot_id: &str,
        layers: impl Iterator<Item = (&'a str, i64)>,
    ) -> usize {
        // Once a pass has run in this boot, a layer that it did not see was unpacked in this boot.
        let has_rebooted = !self.boot_id.is_empty() && self.boot_id != boot_id;
        let state = if has_rebooted { State::Suspect } else { State::Synced };
        let (mut known, mut new) = (std::mem::take(&mut self.layers), 0);
        for (name, created) in layers {
            let entry = known.remove(name).filter(|entry| entry.created == created);
            new += usize::from(entry.is_none());
            self.layers
                .insert(name.into(), entry.unwrap_or(Entry { created, state, ..Entry::default() }));
        }
        self.boot_id = boot_id.into();
        new
    }

    /// Adds layers that are known to be on the disk, with their times of creation.
    pub fn trust<'a>(&mut self, layers: impl Iterator<Item = (&'a str, i64)>) {
        let entry =
            |(name, created): (&str, _)| (name.into(), Entry { created, ..Entry::default() });
        self.layers.extend(layers.map(entry));
    }

    /// Whether no check was tried of some suspect layer. After a pass, no readable image has that layer.
    pub fn has_unchecked_suspect(&self) -> bool {
        self.layers.values().any(|entry| entry.state == State::Suspect && !entry.has_problem())
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.layers.values().filter_map(|entry| entry.problem.clone())
    }

    /// The start of a sentence, such as "12 layers, of which 1 mended and 0 damaged".
    pub fn summary(&self) -> String {
        let count = |wanted: fn(&&Entry) -> bool| self.layers.values().filter(wanted).count();
        format!(
            "{}, of which {} mended, {} damaged and {} suspect",
            common::text::count(self.layers.len(), "layer"),
            count(|entry| entry.state == State::Checked && entry.set_aside.is_some()),
            count(|entry| entry.state == State::Damaged),
            count(|entry| entry.state == State::Suspect),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn states(record: &Record) -> Vec<State> {
        record.layers.values().map(|entry| entry.state).collect()
    }

    #[test]
    fn only_a_layer_that_is_first_seen_after_a_reboot_is_suspect() {
        let mut record = Record::default();
        assert_eq!(record.update("first", [("a", 1)].into_iter()), 1);
        assert_eq!(record.update("first", [("a", 1), ("b", 2)].into_iter()), 1);
        assert_eq!(states(&record), [State::Synced, State::Synced]);

        // `b` was removed and unpacked again, by a clock that had gone back.
        assert_eq!(record.update("second", [("a", 1), ("b", 0), ("c", 3)].into_iter()), 2);
        assert_eq!(states(&record), [State::Synced, State::Suspect, State::Suspect]);
        assert_eq!(record.update("third", [("c", 3)].into_iter()), 0);
        assert_eq!(states(&record), [State::Suspect]);
    }

    #[test]
    fn format_1_opens_whole() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/layers-format-1.json");
        let record: Record = FORMAT.read(path.as_ref()).unwrap();
        assert_eq!(
            states(&record),
            [State::Synced, State::Suspect, State::Checked, State::Damaged]
        );
        assert_eq!(record.summary(), "4 layers, of which 1 mended, 1 damaged and 1 suspect");
        assert_eq!(record.problems().map(|it| it.code).collect::<Vec<_>>(), ["LayerDamaged"]);
        assert_eq!((record.boot_id.len(), record.stale_containers.len()), (36, 1));
    }
}
