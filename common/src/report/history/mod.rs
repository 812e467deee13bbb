//! A daemon's recent repairs, in a file. The journal is not enough: a power cut takes its last half minute.

mod recorder;

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::recorder::Recorder;
use super::{Outcome, Output, Report, Row};
use crate::disk::durable::{self, missing_is_fine};
use crate::disk::lock::Lock;
use crate::disk::stored::Format;
use crate::problem::Problem;
use crate::text;

const FORMAT: Format = Format { version: 1, size_limit: 8 << 20 };
const MOST_REPAIRS: usize = 500;
const MOST_BOOTS: usize = 20;
/// All the daemons lock the same folder, each for the length of one write.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Repair {
    /// Counts the daemon's repairs from 1, across boots.
    pub number: u64,
    pub boot_id: String,
    /// In RFC 3339, by a clock that may have been wrong early in the boot.
    pub time: String,
    pub uptime_seconds: u64,
    #[serde(flatten)]
    pub problem: Problem,
}

/// How many repairs a boot had, by code. The counts stay right when old repairs leave the list.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct BootCounts {
    pub boot_id: String,
    pub counts: BTreeMap<String, u64>,
}

/// Both lists have the oldest entry first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct History {
    /// The number of the last repair that has been sent to the API server as an event.
    pub last_sent: u64,
    pub boots: Vec<BootCounts>,
    pub repairs: Vec<Repair>,
}

pub fn path(state_folder: &Path, program: &str) -> PathBuf {
    state_folder.join(format!("{program}.repairs.json"))
}

impl History {
    /// A daemon that has repaired nothing has no file, and an empty history.
    pub fn read(path: &Path) -> io::Result<Self> {
        Ok(missing_is_fine(FORMAT.read(path))?.unwrap_or_default())
    }

    /// Changes the file under a lock, as a run by hand may write it at the same time as the unit.
    pub(crate) fn update(path: &Path, change: impl FnOnce(&mut Self)) -> io::Result<()> {
        let folder = durable::parent(path);
        durable::create_folder(folder, 0o700)?;
        let _lock = Lock::acquire(folder, LOCK_TIMEOUT)?;
        let mut history = match Self::read(path) {
            // It may be a later release's, so it is kept.
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                let kept = path.with_extension("unreadable");
                tracing::warn!("moving the history of repairs to {}: {error}", kept.display());
                fs_err::rename(path, kept)?;
                Self::default()
            }
            result => result?,
        };
        change(&mut history);
        FORMAT.write(path, &history)
    }

    /// Gives `repair` the next number and adds it. The oldest entries make room.
    fn add(&mut self, repair: Repair) {
        if self.boots.last().is_none_or(|boot| boot.boot_id != repair.boot_id) {
            self.boots
                .push(BootCounts { boot_id: repair.boot_id.clone(), counts: BTreeMap::new() });
        }
        if let Some(boot) = self.boots.last_mut() {
            let count = boot.counts.entry(repair.problem.code.clone()).or_default();
            *count = count.saturating_add(1);
        }
        let number = self.repairs.last().map_or(self.last_sent, |it| it.number).saturating_add(1);
        self.repairs.push(Repair { number, ..repair });
        self.boots.drain(..self.boots.len().saturating_sub(MOST_BOOTS));
        self.repairs.drain(..self.repairs.len().saturating_sub(MOST_REPAIRS));
    }

    /// Such as "2 DeadSocket, 1 TornKubeletState", or `None` if that boot had no repair.
    pub fn summary_of(&self, boot_id: &str) -> Option<String> {
        let boot = self.boots.iter().rfind(|boot| boot.boot_id == boot_id)?;
        let counts: Vec<_> =
            boot.counts.iter().map(|(code, count)| format!("{count} {code}")).collect();
        Some(counts.join(", "))
    }

    /// What the verb `repairs` prints.
    pub(crate) fn print(self, output: Output) -> anyhow::Result<Outcome> {
        let summary = format!("{} on record.", text::count(self.repairs.len(), "repair"));
        Report { summary, items: self.repairs, problems: Vec::new() }
            .print_with(output, serde_json::json!({ "boots": self.boots }))
    }
}

/// A history that is parsed again only when its file has been replaced, by this process or another.
#[derive(Debug, Default)]
pub struct CachedHistory {
    /// The inode and the mtime of the file that `history` was read from.
    version: Option<(u64, i64, i64)>,
    history: History,
}

impl CachedHistory {
    /// A file that cannot be read gives an empty history, and is tried again at the next call.
    pub fn read(&mut self, path: &Path) -> &History {
        let version = path.metadata().ok().map(|it| (it.ino(), it.mtime(), it.mtime_nsec()));
        if version.is_none() || version != self.version {
            let read = History::read(path).map(|history| Self { version, history });
            *self = read.unwrap_or_default();
        }
        &self.history
    }
}

impl Row for Repair {
    const HEADER: &[&str] = &["TIME", "CODE", "OBJECT", "REPAIR"];

    fn cells(&self) -> Vec<String> {
        let Problem { code, object, .. } = &self.problem;
        vec![self.time.clone(), code.clone(), object.clone(), self.problem.to_string()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::CommonCode;

    fn repair(boot_id: &str) -> Repair {
        Repair {
            number: 0,
            boot_id: boot_id.into(),
            time: "2026-12-29T06:00:07.250Z".into(),
            uptime_seconds: 7,
            problem: Problem::repaired(CommonCode::DeadSocket, "/a.sock", "Removed /a.sock."),
        }
    }

    #[test]
    fn format_1_opens_and_is_what_is_written() {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/repairs-format-1.json");
        let repairs = History::read(&fixture).unwrap().repairs;
        assert_eq!(repairs, [Repair { number: 1, ..repair("b") }]);

        let folder = tempfile::tempdir().unwrap();
        let path = path(folder.path(), "demo");
        History::update(&path, |history| history.add(repair("b"))).unwrap();
        assert_eq!(fs_err::read_to_string(path).unwrap(), fs_err::read_to_string(fixture).unwrap());
    }

    #[test]
    fn the_history_is_bounded_and_its_counts_stay_right() {
        let mut history = History::default();
        (0..30).for_each(|boot| history.add(repair(&boot.to_string())));
        (0..600).for_each(|_| history.add(repair("last")));
        assert_eq!((history.boots.len(), history.repairs.len()), (20, 500));
        assert_eq!(history.repairs.last().unwrap().number, 630);
        assert_eq!(history.summary_of("last").unwrap(), "600 DeadSocket");
        assert_eq!(history.summary_of("0"), None);
    }

    #[test]
    fn a_file_that_cannot_be_read_is_kept_and_a_new_one_is_started() {
        let folder = tempfile::tempdir().unwrap();
        let path = path(folder.path(), "demo");
        fs_err::write(&path, r#"{"format": 99}"#).unwrap();
        History::update(&path, |history| history.add(repair("b"))).unwrap();
        assert_eq!(History::read(&path).unwrap().repairs.len(), 1);
        assert_eq!(fs_err::read(path.with_extension("unreadable")).unwrap(), br#"{"format": 99}"#);
    }

    #[test]
    fn a_cached_history_is_read_again_only_when_its_file_has_changed() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut cached) = (path(folder.path(), "demo"), CachedHistory::default());
        assert_eq!(cached.read(&path).last_sent, 0);
        History::update(&path, |history| history.last_sent = 1).unwrap();
        assert_eq!(cached.read(&path).last_sent, 1);

        cached.history.last_sent = 7;
        assert_eq!(cached.read(&path).last_sent, 7, "the file was read again");
        History::update(&path, |history| history.last_sent = 2).unwrap();
        assert_eq!(cached.read(&path).last_sent, 2);
    }
}
