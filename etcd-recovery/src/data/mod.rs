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
use self::wal::Segment;
use crate::cluster::Identity;

/// What a restore adds to the revision. No cluster makes so many changes between two snapshots.
pub const REVISION_BUMP: i64 = 1_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct Data {
    pub database: Database,
    pub log: Log,
    /// Whether there is any sign that the WAL has lost entries at its end.
    pub log_may_be_short: bool,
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

    /// Leaves out the old files of the WAL, which can be five times as large as the rest. Damage that this
    /// finds needs a full [`Self::read`] to be sure.
    pub fn read_newest(member: &Path) -> io::Result<Self> {
        Self::read_from(member, |snaps| snaps.last().map_or(0, |snap| snap.index), &BTreeSet::new())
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
        let (mut database, identity) =
            (Database::read(&database_path(member))?, Identity::read(member));
        // A restore marks its revision as compacted. With the WAL that it began, an older database would be served as it is.
        let restored = identity.map_or(0, |it| it.restored_revision);
        if database.index > 0
            && database.damage.is_none()
            && database.compacted_revision < restored - REVISION_BUMP / 2
        {
            database = Database {
                damage: Some("the database is from before the last restore".into()),
                ..Database::default()
            };
        }
        let is_beyond_log = |snap: &Snap| snap.index > log.last_index();
        // A torn write can leave a part after the end too, but only a database that is whole would prove that harmless.
        let has_more = || log.segments.last().map_or(Ok(false), Segment::has_more);
        let log_may_be_short = database.index > log.last_index()
            || snaps.last().is_some_and(is_beyond_log)
            || (database.damage.is_some() || database.index == 0) && has_more()?;
        Ok(Self { database, log, log_may_be_short, snaps, identity })
    }

    /// Why etcd would fail, or would run and be wrong. What it mends by itself is no damage.
    pub fn damage(&self) -> Option<String> {
        let Self { database, log, snaps, identity, .. } = self;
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
            (database.index > log.last_index()).then_some("the WAL ends before the database does")
        };
        damage.map(String::from)
    }
}

/// The two numbers of a name such as `0000000000000002-00000000000186a1.EXTENSION`.
fn numbers_in_name(path: &Path, extension: &str) -> Option<(u64, u64)> {
    let (first, second) = path.file_stem()?.to_str()?.split_once('-')?;
    let number = |text| u64::from_str_radix(text, 16).ok();
    number(first).zip(number(second)).filter(|_| path.extension().is_some_and(|it| it == extension))
}
