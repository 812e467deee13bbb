//! Writes repairs to the history in the background, so that a slow or full disk delays no repair.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use tokio::sync::watch;

use super::{History, Repair};
use crate::problem::Problem;
use crate::report::reporter::State;
use crate::text;
use crate::time::{Backoff, Boot};

/// While the disk cannot be written, repairs past this number are only in the journal.
const MOST_QUEUED: usize = 10_000;
const LONGEST_RETRY: Duration = Duration::from_secs(30);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// With the limit on the number of repairs, this keeps the file below its size limit.
const MOST_CHARACTERS: usize = 600;

#[derive(Clone, Debug)]
pub struct Recorder(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    path: PathBuf,
    /// The repairs that are not on the disk yet. A writer thread runs for as long as there are any.
    queue: Mutex<Vec<Repair>>,
    emptied: Condvar,
    /// The reporter's. Its subscribers are woken after each write.
    state: watch::Sender<State>,
}

impl Recorder {
    pub(crate) fn new(path: PathBuf, state: watch::Sender<State>) -> Self {
        Self(Arc::new(Shared { path, queue: Mutex::default(), emptied: Condvar::new(), state }))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    pub fn record(&self, mut problem: Problem) {
        problem.object = text::shorten(&problem.object, MOST_CHARACTERS);
        problem.message = text::shorten(&problem.message, MOST_CHARACTERS);
        problem.command = problem.command.filter(|command| command.len() <= MOST_CHARACTERS);
        let Boot { id: boot_id, uptime } = Boot::now().unwrap_or_default();
        let now = SystemTime::now().max(SystemTime::UNIX_EPOCH);
        let time = humantime::format_rfc3339_millis(now).to_string();

        let mut queue = self.queue();
        if queue.is_empty() {
            let recorder = self.clone();
            if let Err(error) = std::thread::Builder::new().spawn(move || recorder.write_all()) {
                return tracing::warn!("cannot add a repair to the history: {error}");
            }
        }
        if queue.len() < MOST_QUEUED {
            queue.push(Repair {
                number: 0,
                boot_id,
                time,
                uptime_seconds: uptime.as_secs(),
                problem,
            });
        }
    }

    /// Like [`History::summary_of`], and counts the repairs that a full disk keeps out of `stored`.
    #[cfg(any(test, feature = "api"))]
    pub fn summary_of(&self, stored: &History, boot_id: &str) -> Option<String> {
        let mut all = History { boots: stored.boots.clone(), ..History::default() };
        self.queue().iter().cloned().for_each(|repair| all.add(repair));
        all.summary_of(boot_id)
    }

    /// Waits briefly for the queue to reach the disk. A program calls this before it exits.
    pub fn flush(&self) {
        drop(self.0.emptied.wait_timeout_while(self.queue(), FLUSH_TIMEOUT, |it| !it.is_empty()));
    }

    /// Each write takes the whole queue, so a burst of repairs costs few syncs.
    fn write_all(&self) {
        let (mut backoff, mut has_warned) = (Backoff::up_to(LONGEST_RETRY), false);
        loop {
            let batch = self.queue().clone();
            let count = batch.len();
            let add = |history: &mut History| batch.into_iter().for_each(|it| history.add(it));
            if let Err(error) = History::update(self.path(), add) {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("cannot write the history of repairs yet: {error}");
                }
                std::thread::sleep(backoff.pause());
                continue;
            }
            self.0.state.send_modify(|_| {});
            let mut queue = self.queue();
            queue.drain(..count);
            if queue.is_empty() {
                return self.0.emptied.notify_all();
            }
        }
    }

    fn queue(&self) -> MutexGuard<'_, Vec<Repair>> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::CommonCode;

    #[tokio::test]
    async fn repairs_wait_for_a_disk_that_cannot_be_written_and_keep_their_order() {
        let folder = tempfile::tempdir().unwrap();
        let state = folder.path().join("state");
        fs_err::write(&state, "a file in the folder's way").unwrap();
        let (written, mut writes) = watch::channel(State::default());
        let recorder = Recorder::new(state.join("repairs.json"), written);
        for object in 0..50 {
            recorder.record(Problem::repaired(CommonCode::DeadSocket, object, "Removed."));
        }
        let summary = recorder.summary_of(&History::default(), &Boot::now().unwrap().id);
        assert_eq!(summary.unwrap(), "50 DeadSocket");
        fs_err::remove_file(&state).unwrap();

        let read = || History::read(recorder.path()).unwrap().repairs;
        while read().len() < 50 {
            let write = tokio::time::timeout(Duration::from_secs(120), writes.changed());
            write.await.unwrap().unwrap();
        }
        let objects: Vec<_> = read().into_iter().map(|repair| repair.problem.object).collect();
        assert_eq!(objects, (0..50).map(|it| it.to_string()).collect::<Vec<_>>());
    }
}
