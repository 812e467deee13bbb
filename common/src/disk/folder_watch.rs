//! Wakes a task when a folder changes.
//!
//! It tells only that something happened. The caller then looks at everything again, so neither a
//! queue overflow nor the order of events matters.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use inotify::{EventStream, Inotify, WatchMask};
use rustix::io::Errno;

use crate::problem::{CommonCode, Problem};

/// How often to poll while inotify is not available.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct FolderWatch {
    inotify: Option<EventStream<Vec<u8>>>,
    /// Why a folder could not be watched, since the last wake-up.
    failure: Option<Problem>,
    sees_writes: bool,
}

impl FolderWatch {
    /// A watch that also wakes when a file has been written. The default one sees only names and attributes.
    pub fn with_writes() -> Self {
        Self { sees_writes: true, ..Self::default() }
    }

    /// Watches `folder`, or the nearest folder above it that exists.
    ///
    /// Call this each time before reading the folder, so that no change falls between the two.
    pub fn add(&mut self, folder: &Path) {
        if let Err(error) = self.try_add(folder) {
            let remedy = match Errno::from_io_error(&error) {
                Some(Errno::NOSPC) => "Raise the sysctl fs.inotify.max_user_watches.",
                Some(Errno::MFILE) => "Raise the sysctl fs.inotify.max_user_instances.",
                _ => "Check that the folder can be read.",
            };
            let folder = folder.display();
            let message =
                format!("{folder} cannot be watched ({error}), so it is read every second.");
            let problem = Problem::warning(CommonCode::FolderWatchFailed, folder, message, remedy);
            self.failure.get_or_insert(problem);
        }
    }

    pub fn failure(&self) -> Option<Problem> {
        self.failure.clone()
    }

    /// Waits for a change, or for `rescan` at most. It is safe to cancel.
    pub async fn changed(&mut self, rescan: Duration) {
        let limit = if self.failure.is_some() { rescan.min(POLL_INTERVAL) } else { rescan };
        let event = async {
            let Some(events) = &mut self.inotify else { return std::future::pending().await };
            if let Some(Ok(_)) = events.next().await {
                // Drop the queued events, as the caller reads everything again anyway.
                while let Some(Some(Ok(_))) = events.next().now_or_never() {}
            } else {
                self.inotify = None;
            }
        };
        let _ = tokio::time::timeout(limit, event).await;
        self.failure = None;
    }

    fn try_add(&mut self, folder: &Path) -> io::Result<()> {
        let inotify = match &mut self.inotify {
            Some(inotify) => inotify,
            none => none.insert(Inotify::init()?.into_event_stream(vec![0; 4096])?),
        };
        let names = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE;
        let mut mask = names | WatchMask::ATTRIB | WatchMask::MOVE_SELF | WatchMask::ONLYDIR;
        mask.set(WatchMask::CLOSE_WRITE, self.sees_writes);
        // Go from the top down. Otherwise the folder could appear before its parent is watched.
        let missing = folder.ancestors().take_while(|above| !above.is_dir()).count();
        for above in folder.ancestors().take(missing + 1).collect::<Vec<_>>().into_iter().rev() {
            if let Err(error) = inotify.watches().add(above, mask)
                && !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
            {
                return Err(error);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_folder_that_does_not_exist_yet_is_followed_down() {
        let scratch = tempfile::tempdir().unwrap();
        let mut watch = FolderWatch::default();
        for step in ["a", "a/b", "a/b/entry"] {
            watch.add(&scratch.path().join("a/b"));
            assert!(watch.changed(Duration::MAX).now_or_never().is_none());
            std::fs::create_dir(scratch.path().join(step)).unwrap();
            tokio::time::timeout(Duration::from_secs(60), watch.changed(Duration::MAX))
                .await
                .unwrap();
        }
        assert_eq!(watch.failure(), None);
    }
}
