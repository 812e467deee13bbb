//! Keeps this boot's record up to date, in the history and on the Node.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use common::api;
use common::disk::durable;
use common::report::{OpenProblems, Reporter};
use common::time::Boot;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams};

use super::history::{self, BootRecord, History, Shutdown};
use crate::look::ThisNode;
use crate::report::problems;

const ANNOTATION: &str = "relight.dev/last-boot";
/// An empty file that confirms a clean shutdown, and that the next boot removes.
///
/// On a full disk that boot cannot write the history, which would still say `clean` after a power cut.
const CLEAN_MARK: &str = "pod-recovery.clean-shutdown";
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// The time of the boot is corrected once the clock has moved by more than this many seconds.
const CLOCK_TOLERANCE: u64 = 5;
/// A daemon that started before this uptime was there from the start of the boot.
const EARLY_START: Duration = Duration::from_secs(2 * 60);

pub struct BootRecorder {
    folder: PathBuf,
    history: History,
    saved: History,
    save_problem: OpenProblems,
    /// Whether this process can tell when the pods became Ready. They may have been so long before it started.
    can_time_pods: bool,
    has_seen_pods: bool,
    on_node: Option<BootRecord>,
    retry_at: Duration,
}

impl BootRecorder {
    /// Adds `boot` to the `history` that was read from `folder`. `now` is the time by the node's clock.
    ///
    /// Only a daemon that `stays_running` can tell how the boot ends.
    pub fn start(
        folder: &Path,
        history: io::Result<History>,
        reporter: &Reporter,
        boot: &Boot,
        now: Timestamp,
        stays_running: bool,
    ) -> Self {
        let saved = history.unwrap_or_else(|error| {
            // It may be a later release's, so it is kept.
            let (path, kept) =
                (history::path(folder), history::path(folder).with_extension("unreadable"));
            tracing::warn!("moving the history of boots to {}: {error}", kept.display());
            let _ = fs_err::rename(path, kept);
            History::default()
        });
        let mut this = Self {
            folder: folder.into(),
            history: saved.clone(),
            saved,
            save_problem: reporter.open_problems(),
            can_time_pods: boot.uptime < EARLY_START,
            has_seen_pods: false,
            on_node: None,
            retry_at: Duration::ZERO,
        };
        if this.history.last_shutdown == Shutdown::Clean && !take_clean_mark(folder) {
            this.history.last_shutdown = Shutdown::Unknown;
        }
        this.history.add(&boot.id, boot_time(boot.uptime, now).to_string());
        if stays_running {
            this.history.last_shutdown = Shutdown::Unclean;
        }
        this.save();
        this
    }

    /// Call this after each look at the pods. `all_ready` is `None` if this boot has no boot pass.
    pub fn update(&mut self, all_ready: Option<bool>, uptime: Duration, now: Timestamp) {
        let is_first_look = !std::mem::replace(&mut self.has_seen_pods, true);
        self.can_time_pods |= is_first_look && all_ready == Some(false);
        let Some(record) = self.history.boots.last_mut() else { return };
        if self.can_time_pods && all_ready == Some(true) {
            record.seconds_to_ready.get_or_insert(uptime.as_secs());
        }
        // The clock is often wrong early in a boot, and is set later.
        let booted_at = boot_time(uptime, now);
        let is_close =
            |it: Timestamp| it.as_second().abs_diff(booted_at.as_second()) <= CLOCK_TOLERANCE;
        if !record.booted_at.parse().is_ok_and(is_close) {
            record.booted_at = booted_at.to_string();
        }
        self.save();
    }

    /// Records that the daemon is stopping, and whether that is because the node is.
    pub fn stop(mut self, is_shutdown: bool) {
        self.history.last_shutdown = if is_shutdown { Shutdown::Clean } else { Shutdown::Unknown };
        if is_shutdown && let Err(error) = durable::write(&self.folder.join(CLEAN_MARK), b"") {
            tracing::warn!("cannot record that the shutdown is clean: {error}");
        }
        self.save();
    }

    /// Writes the annotation if the record has changed. After a failure, it returns when to try again.
    pub async fn annotate(&mut self, node: &ThisNode, uptime: Duration) -> Option<Duration> {
        let record = self.history.boots.last().filter(|&it| self.on_node.as_ref() != Some(it))?;
        if uptime >= self.retry_at {
            match write_annotation(node, record).await {
                Ok(()) => self.on_node = Some(record.clone()),
                Err(error) => {
                    tracing::debug!("cannot write {ANNOTATION}: {error}");
                    self.retry_at = uptime + RETRY_INTERVAL;
                }
            }
        }
        self.retry_at.checked_sub(uptime).filter(|left| !left.is_zero())
    }

    /// A failure is only reported, since pods must be recovered on a full disk too.
    fn save(&mut self) {
        let result =
            if self.history == self.saved { Ok(()) } else { self.history.write(&self.folder) };
        if result.is_ok() {
            self.saved.clone_from(&self.history);
        }
        self.save_problem.set(result.err().map(|it| problems::state_not_saved(&self.folder, it)));
    }
}

fn take_clean_mark(folder: &Path) -> bool {
    fs_err::remove_file(folder.join(CLEAN_MARK)).and_then(|()| durable::sync(folder)).is_ok()
}

/// systemd sends the same signal for a shutdown as for `systemctl stop`, so it has to be asked.
pub fn is_shutting_down() -> bool {
    let state = Command::new("systemctl").arg("is-system-running").output();
    state.is_ok_and(|state| state.stdout.trim_ascii() == b"stopping")
}

/// In whole seconds.
fn boot_time(uptime: Duration, now: Timestamp) -> Timestamp {
    Timestamp::from_second(now.checked_sub(uptime).unwrap_or(now).as_second()).unwrap_or(now)
}

async fn write_annotation(node: &ThisNode, record: &BootRecord) -> Result<(), api::Error> {
    let value = serde_json::json!(record).to_string();
    let patch = Patch::Merge(serde_json::json!({"metadata": {"annotations": {ANNOTATION: value}}}));
    let nodes = Api::<Node>::all(node.credential.client().await?);
    api::request(nodes.patch_metadata(&node.name, &PatchParams::default(), &patch)).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::code::Code;

    fn start(folder: &Path, id: &str, uptime: u64, stays_running: bool) -> BootRecorder {
        let boot = Boot { id: id.into(), uptime: Duration::from_secs(uptime) };
        BootRecorder::start(
            folder,
            History::read(folder),
            &Reporter::default(),
            &boot,
            Timestamp::UNIX_EPOCH,
            stays_running,
        )
    }

    fn last(folder: &Path) -> BootRecord {
        History::read(folder).unwrap().boots.pop().unwrap()
    }

    #[test]
    fn a_shutdown_is_clean_or_unclean_only_if_the_daemon_ran_until_then() {
        for (runs, expected) in [
            (&[][..], Shutdown::Unknown),
            (&["killed"], Shutdown::Unclean),
            (&["shut down"], Shutdown::Clean),
            (&["stopped"], Shutdown::Unknown),
            (&["stopped", "killed"], Shutdown::Unclean),
            (&["killed", "stopped", "shut down"], Shutdown::Clean),
            (&["once"], Shutdown::Unknown),
        ] {
            let folder = tempfile::tempdir().unwrap();
            for &run in runs {
                let recorder = start(folder.path(), "a", 9, run != "once");
                if matches!(run, "stopped" | "shut down") {
                    recorder.stop(run == "shut down");
                }
            }
            for _ in 0..2 {
                start(folder.path(), "b", 9, false);
                assert_eq!(last(folder.path()).previous_shutdown, expected, "{runs:?}");
            }
            start(folder.path(), "c", 9, true);
            assert_eq!(last(folder.path()).previous_shutdown, Shutdown::Unknown, "{runs:?}");
        }
    }

    #[test]
    fn a_cut_is_not_clean_just_because_its_boot_could_not_write_the_history() {
        let folder = tempfile::tempdir().unwrap();
        start(folder.path(), "a", 9, true).stop(true);
        let after_shutdown = std::fs::read(history::path(folder.path())).unwrap();
        start(folder.path(), "b", 9, true);
        std::fs::write(history::path(folder.path()), after_shutdown).unwrap();
        start(folder.path(), "c", 9, true);
        assert_eq!(last(folder.path()).previous_shutdown, Shutdown::Unknown);
    }

    #[test]
    fn the_time_to_ready_is_an_uptime_and_the_boot_time_follows_the_clock() {
        let folder = tempfile::tempdir().unwrap();
        let mut recorder = start(folder.path(), "a", 9, true);
        for (all_ready, uptime, now) in [
            (false, 20, "1970-01-01T00:00:11Z"),
            (true, 40, "2026-12-29T06:00:40Z"),
            (true, 60, "2026-12-29T06:01:01Z"),
        ] {
            recorder.update(Some(all_ready), Duration::from_secs(uptime), now.parse().unwrap());
        }
        let BootRecord { booted_at, seconds_to_ready, .. } = last(folder.path());
        assert_eq!((&*booted_at, seconds_to_ready), ("2026-12-29T06:00:00Z", Some(40)));
    }

    #[test]
    fn a_daemon_that_starts_late_times_the_pods_only_if_they_are_not_ready_yet() {
        for (looks, expected) in [([false, true, true], Some(9000)), ([true, false, true], None)] {
            let folder = tempfile::tempdir().unwrap();
            let mut recorder = start(folder.path(), "a", 8000, true);
            for all_ready in looks {
                recorder.update(Some(all_ready), Duration::from_secs(9000), Timestamp::UNIX_EPOCH);
            }
            assert_eq!(last(folder.path()).seconds_to_ready, expected);
        }
    }

    #[test]
    fn a_damaged_history_is_kept_and_a_folder_that_cannot_be_written_is_only_reported() {
        let folder = tempfile::tempdir().unwrap();
        let path = history::path(folder.path());
        std::fs::write(&path, "{").unwrap();
        start(folder.path(), "a", 9, true);
        assert_eq!(std::fs::read(path.with_extension("unreadable")).unwrap(), b"{");
        assert_eq!(last(folder.path()).boot_id, "a");

        let (reporter, under_a_file) = (Reporter::default(), path.join("state"));
        let _recorder = BootRecorder::start(
            &under_a_file,
            History::read(&under_a_file),
            &reporter,
            &Boot::default(),
            Timestamp::UNIX_EPOCH,
            true,
        );
        assert!(reporter.problems()[0].is(Code::RecoveryStateNotSaved));
    }
}
