//! Decides which repairs are possible, and puts those that lose nothing first.

use std::path::PathBuf;

use crate::data::Data;
use crate::data::snap::Snap;
use crate::snapshots::Snapshot;

/// The database that a repair begins with.
#[derive(Clone, Debug)]
pub enum Source {
    /// etcd's own, which is whole.
    Own,
    Snapshot(Snapshot),
    /// An empty one.
    Nothing,
}

/// The part of etcd's folder from which it applies the later writes to that database.
#[derive(Clone, Debug)]
pub struct Replay {
    /// `None` if etcd begins with the first entry.
    pub snap: Option<PathBuf>,
    pub wal: Vec<PathBuf>,
    pub last_index: u64,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub source: Source,
    pub replay: Option<Replay>,
    /// Whether writes are lost. The result then gets a new WAL and a far higher revision.
    pub is_lossy: bool,
}

impl Plan {
    pub fn restore(source: Source) -> Self {
        Self { source, replay: None, is_lossy: true }
    }

    /// Whether it only copies etcd's data, if that looks whole.
    pub fn changes_nothing(&self) -> bool {
        matches!(self.source, Source::Own) && !self.is_lossy
    }

    pub fn snapshot(&self) -> Option<&Snapshot> {
        if let Source::Snapshot(snapshot) = &self.source { Some(snapshot) } else { None }
    }

    /// What it makes the data from.
    pub fn describe(&self) -> String {
        let and_wal = if self.replay.is_some() { " and the WAL" } else { "" };
        match &self.source {
            Source::Own => format!("its own database{and_wal}"),
            Source::Snapshot(snapshot) => format!("snapshot {}{and_wal}", snapshot.id),
            Source::Nothing => "the WAL".into(),
        }
    }
}

/// `snapshots` are newest first, and `kept_snaps` are the `.snap` files that were kept with them.
pub fn plans(data: &Data, snapshots: &[Snapshot], kept_snaps: &[Snap]) -> Vec<Plan> {
    let Data { database, log, snaps, identity } = data;
    let has_own = database.damage.is_none() && database.index > 0;
    // Only the mark proves that a snapshot and this WAL belong together. After a restore, the indexes begin anew.
    let is_of_log =
        |it: &&Snapshot| it.record.mark.is_some() && it.record.mark == log.mark(it.record.index);
    let own = (has_own && !data.log_is_short()).then_some((Source::Own, database.index));
    let saved = snapshots
        .iter()
        .filter(is_of_log)
        .map(|it| (Source::Snapshot(it.clone()), it.record.index));
    let nothing = log.is_whole_history().then_some((Source::Nothing, 0));

    let replay = |(source, index): (Source, u64)| {
        let usable = snaps.iter().chain(kept_snaps).filter(|it| it.index <= index && log.knows(it));
        let snap = usable.max_by_key(|snap| snap.index);
        let files = log.after(snap.map_or(0, |snap| snap.index))?;
        let wal = files.iter().map(|segment| segment.file.path.clone()).collect();
        let replay =
            Replay { snap: snap.map(|it| it.path.clone()), wal, last_index: log.last_index() };
        let is_lossy = data.log_is_short() || snapshots.iter().any(|it| is_ahead(it, data));
        Some(Plan { source, replay: Some(replay), is_lossy })
    };
    let replays = own.into_iter().chain(saved).chain(nothing).filter_map(replay);
    let (lossless, lossy): (Vec<_>, Vec<_>) = replays.partition(|plan| !plan.is_lossy);

    let ours = snapshots
        .iter()
        .filter(|it| identity.is_some_and(|ours| ours.cluster == it.record.identity.cluster));
    let (ahead, behind): (Vec<_>, Vec<_>) = ours.partition(|it| is_ahead(it, data));
    let restore = |it: &Snapshot| Plan::restore(Source::Snapshot(it.clone()));
    let restores = has_own.then(|| Plan::restore(Source::Own)).into_iter();
    let restores = restores
        .chain(ahead.into_iter().map(restore))
        .chain(lossy)
        .chain(behind.into_iter().map(restore));
    lossless.into_iter().chain(restores).collect()
}

/// Whether the snapshot was taken of this data, and has writes that the WAL has lost since.
fn is_ahead(snapshot: &Snapshot, data: &Data) -> bool {
    Some(snapshot.record.identity) == data.identity && snapshot.record.index > data.log.last_index()
}
