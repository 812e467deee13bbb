//! Reads etcd's folder `member`, and says whether etcd can start with it.
//!
//! etcd starts from its newest `.snap` file, and applies to its database the entries of the WAL that
//! follow. So the database must be at least as new as that file, and the WAL must reach from there to its end.

pub mod db;
pub mod log;
pub mod process;
pub mod snap;
pub mod wal;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use self::db::Database;
use self::log::Log;
use self::snap::Snap;
use crate::cluster::Identity;

#[derive(Clone, Debug, Default)]
pub struct Data {
    pub database: Database,
    pub log: Log,
    pub snaps: Vec<Snap>,
    /// There is one if the daemon has seen etcd run with this data.
    pub identity: Option<Identity>,
}

pub fn database_path(member: &Path) -> PathBuf {
    member.join("snap/db")
}

impl Data {
    /// `wanted` are the entries whose marks the log is to have.
    pub fn read(member: &Path, wanted: &BTreeSet<u64>) -> io::Result<Self> {
        Self::read_from(member, |_| 0, wanted)
    }

    /// Whether all is well, judged without the old files of the WAL. They can be five times as large as the rest.
    pub fn looks_whole(member: &Path) -> io::Result<bool> {
        let newest = |snaps: &[Snap]| snaps.last().map_or(0, |snap| snap.index);
        Ok(Self::read_from(member, newest, &BTreeSet::new())?.damage().is_none())
    }

    fn read_from(
        member: &Path,
        index: fn(&[Snap]) -> u64,
        wanted: &BTreeSet<u64>,
    ) -> io::Result<Self> {
        let (snaps, files) = (snap::list(&member.join("snap"))?, wal::files(member)?);
        let read = files.iter().skip(wal::start(files.iter(), index(&snaps)).unwrap_or(0));
        let segments = read.map(|file| wal::read(file, Some(file) == files.last(), wanted));
        let log = Log::of(segments.collect::<io::Result<_>>()?);
        Ok(Self {
            database: Database::read(&database_path(member))?,
            log,
            snaps,
            identity: Identity::read(member),
        })
    }

    /// Why etcd would fail, or would run and be wrong. What it mends by itself is no damage.
    pub fn damage(&self) -> Option<String> {
        let Self { database, log, snaps, identity } = self;
        if let Some(damage) = database.damage.as_ref().or(log.damage.as_ref()) {
            return Some(damage.clone());
        }
        let start = snaps.iter().rfind(|snap| log.knows(snap)).map_or(0, |snap| snap.index);
        let damage = if log.segments.is_empty() {
            // etcd would begin a new log. It would then skip as many writes as the database has had, or be empty.
            (database.index > 0 || !snaps.is_empty() || identity.is_some())
                .then_some("the WAL is missing")
        } else if log.after(start).is_none() {
            Some("no whole .snap file is left that the WAL reaches back to")
        } else if database.index == 0 && (start > 0 || !log.is_whole_history()) {
            Some("the database is missing or empty")
        } else if database.index < start {
            Some("the database is older than the newest .snap file")
        } else {
            self.log_is_short().then_some("the WAL ends before the database does")
        };
        damage.map(String::from)
    }

    /// Whether the WAL has lost entries that were once applied.
    pub fn log_is_short(&self) -> bool {
        self.database.index > self.log.last_index()
    }
}

/// The two numbers of a name such as `0000000000000002-00000000000186a1.EXTENSION`.
fn numbers_in_name(path: &Path, extension: &str) -> Option<(u64, u64)> {
    let (first, second) = path.file_stem()?.to_str()?.split_once('-')?;
    let number = |text| u64::from_str_radix(text, 16).ok();
    number(first).zip(number(second)).filter(|_| path.extension().is_some_and(|it| it == extension))
}
