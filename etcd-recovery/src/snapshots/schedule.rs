//! Decides when the next snapshot is due. Each rewrites the whole database, so none is taken without a reason.

use std::io;
use std::path::Path;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::Snapshot;
use crate::client::Etcd;
use crate::cluster::Identity;
use crate::data::{snap, wal};

/// etcd keeps five files of its WAL, unless it needs more for its newest `.snap` file.
const MOST_NEWER_WAL_FILES: usize = 2;
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Schedule {
    delay: Duration,
    /// Ends at the first change that matters after the snapshot with this ID.
    watch: Option<(u64, JoinHandle<tonic::Result<()>>)>,
    /// When that change was seen, with the same ID.
    change: Option<(u64, Instant)>,
}

impl Schedule {
    pub fn new(delay: Duration) -> Self {
        Self { delay, watch: None, change: None }
    }

    /// Why a snapshot is due now, as a metric's label.
    pub fn reason(
        &mut self,
        etcd: &Etcd,
        member: &Path,
        identity: Identity,
        newest: Option<&Snapshot>,
    ) -> io::Result<Option<&'static str>> {
        let Some(newest) = newest.filter(|it| it.record.identity == identity) else {
            return Ok(Some("first"));
        };
        // A person may have taken one meanwhile.
        self.change.take_if(|(id, _)| *id != newest.id);
        self.watch.take_if(|(id, _)| *id != newest.id).inspect(|(_, watch)| watch.abort());
        if self.change.is_none() && self.watch.is_none() {
            self.watch =
                Some((newest.id, tokio::spawn(etcd.clone().await_change(newest.record.revision))));
        }
        if self.change.is_some_and(|(_, seen)| seen.elapsed() >= self.delay) {
            return Ok(Some("change"));
        }
        Ok(wal_is_leaving(member, newest)?.then_some("wal-growth"))
    }

    /// Waits until [`Self::reason`] may have a new answer because of a change, or until etcd may have stopped. It is safe to cancel.
    pub async fn changed(&mut self) {
        if let Some((id, watch)) = &mut self.watch {
            // After an error, the next look begins the watch again from the same revision.
            self.change = matches!(watch.await, Ok(Ok(()))).then_some((*id, Instant::now()));
            self.watch = None;
            if self.change.is_none() {
                return tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
        let due = self.change.and_then(|(_, seen)| seen.checked_add(self.delay));
        match due.filter(|due| *due + Duration::from_secs(1) > Instant::now()) {
            Some(due) => tokio::time::sleep_until(due).await,
            None => std::future::pending().await,
        }
    }
}

/// Whether etcd may soon remove the WAL file at which a replay onto `snapshot` would begin.
fn wal_is_leaving(member: &Path, snapshot: &Snapshot) -> io::Result<bool> {
    let newest =
        |folder: &Path| io::Result::Ok(snap::list(folder)?.pop().map_or(0, |snap| snap.index));
    let (start, files) = (newest(&snapshot.folder)?, wal::files(member)?);
    let newer_than = |index: u64| files.iter().filter(|file| file.index > index).count();
    // A new snapshot helps only if its replay would begin in a later file.
    Ok(newer_than(start) >= MOST_NEWER_WAL_FILES
        && newer_than(newest(&member.join("snap"))?) < newer_than(start))
}
