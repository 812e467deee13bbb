//! Whole passes on a temporary folder, with a clock that is only a variable.

use std::cell::Cell;
use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use clap::Parser;
use common::kubelet::Kubelet;
use tempfile::TempDir;

use super::*;
use crate::cli::{Cli, Verb};
use crate::clock::{Clock, Reading};
use crate::saved_time::SavedTime;

impl Clock for Cell<Reading> {
    fn read(&self) -> io::Result<Reading> {
        Ok(self.get())
    }

    fn can_be_set(&self) -> io::Result<bool> {
        Ok(true)
    }

    fn set(&self, now: SystemTime) -> io::Result<()> {
        self.replace(Reading { now, is_synchronized: false });
        Ok(())
    }
}

struct Rig {
    folder: TempDir,
    clock: Cell<Reading>,
}

fn minute(number: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_mins(29_000_000 + number)
}

impl Rig {
    /// A node that last saved its time at minute 100, and whose clock now shows minute `now`.
    fn at(now: u64) -> Self {
        let clock = Cell::new(Reading { now: minute(now), is_synchronized: false });
        let rig = Self { folder: tempfile::tempdir().unwrap(), clock };
        rig.node().saved_time.write(minute(100)).unwrap();
        rig
    }

    fn node(&self) -> Node<'_> {
        let root = self.folder.path();
        Node {
            clock: &self.clock,
            saved_time: SavedTime::in_folder(&root.join("state")),
            boot_time: SavedTime::in_folder(&root.join("run")),
            root: root.into(),
            kubelet: Kubelet::at(root.join("kubelet")),
        }
    }

    fn touch(&self, path: impl AsRef<Path>, time: SystemTime) {
        let path = self.folder.path().join(path);
        fs::create_dir_all(&path).unwrap();
        File::open(path).unwrap().set_modified(time).unwrap();
    }

    async fn run_once(&self, flags: &[&str]) -> Outcome {
        let line = [&["clock-guard", "run", "--once"], flags].concat();
        let Verb::Run(options) = Cli::parse_from(line).verb else { panic!("it is not `run`") };
        run(&Reporter::default(), &self.node(), options).await.unwrap()
    }

    fn clock_and_saved(&self) -> (SystemTime, SystemTime) {
        (self.clock.get().now, self.node().saved_time.read().unwrap().unwrap())
    }
}

#[tokio::test]
async fn a_boot_in_the_past_is_moved_once_and_the_new_time_is_saved() {
    let rig = Rig::at(90);
    for _ in 0..2 {
        assert_eq!(rig.run_once(&[]).await, Outcome::Fine);
        assert_eq!(rig.clock_and_saved(), (minute(106), minute(106)));
    }
}

#[tokio::test]
async fn between_two_saves_a_newer_sandbox_or_certificate_tells_a_late_clock_from_a_right_one() {
    let meta_db = "var/lib/containerd/io.containerd.metadata.v1.bolt/meta.db";
    for path in [meta_db, "var/log/containers", "kubelet/pki"] {
        for (written, expected) in [(101, 102), (104, 105)] {
            let rig = Rig::at(102);
            rig.touch(path, minute(written));
            rig.run_once(&[]).await;
            assert_eq!(rig.clock_and_saved(), (minute(expected), minute(expected)), "{path}");
        }
    }
}

#[tokio::test]
async fn a_dry_run_a_save_and_a_start_under_pods_report_a_late_clock_and_change_nothing() {
    let rig = Rig::at(90);
    assert_eq!(rig.run_once(&["--dry-run"]).await, Outcome::NeedsAttention);
    assert_eq!(rig.run_once(&["--save-only"]).await, Outcome::NeedsAttention);
    rig.touch("sys/fs/cgroup/kubepods.slice", minute(90));
    assert_eq!(rig.run_once(&[]).await, Outcome::NeedsAttention);
    assert_eq!(rig.clock_and_saved(), (minute(90), minute(100)));

    assert_eq!(rig.run_once(&["--force"]).await, Outcome::Fine);
    assert_eq!(rig.clock_and_saved(), (minute(106), minute(106)));
}

#[tokio::test]
async fn a_save_lowers_the_saved_time_once_the_clock_is_synchronized() {
    let rig = Rig::at(90);
    rig.clock.replace(Reading { now: minute(90), is_synchronized: true });
    assert_eq!(rig.run_once(&["--save-only"]).await, Outcome::Fine);
    assert_eq!(rig.clock_and_saved(), (minute(90), minute(90)));
}

#[tokio::test]
async fn a_mistyped_date_that_is_corrected_does_not_stay_saved() {
    let rig = Rig::at(101);
    for now in [101, 5_000_000, 102] {
        Clock::set(&rig.clock, minute(now)).unwrap();
        assert_eq!(rig.run_once(&["--save-only"]).await, Outcome::Fine);
        assert_eq!(rig.clock_and_saved(), (minute(now), minute(now)));
    }
}

#[test]
fn a_clock_that_was_set_or_synchronized_after_the_decision_is_not_moved() {
    for (now, is_synchronized) in [(minute(500), false), (minute(90), true)] {
        let rig = Rig::at(90);
        let action = decide(&rig.node().observe().unwrap(), MayMove::BeforeKubelet);
        rig.clock.replace(Reading { now, is_synchronized });
        act(&Reporter::default(), &rig.node(), action).unwrap();
        assert_eq!(rig.clock_and_saved(), (now, now));
    }
}

#[tokio::test]
async fn whatever_the_file_holds_its_time_counts() {
    let rig = Rig::at(90);
    let file = rig.node().saved_time;
    fs::write(&file.path, b"\0\0\xff{").unwrap();
    file.write(minute(100)).unwrap();
    rig.run_once(&[]).await;
    assert_eq!(rig.clock_and_saved(), (minute(106), minute(106)));
}

#[tokio::test]
async fn the_clock_is_moved_even_if_the_time_cannot_be_saved() {
    let rig = Rig::at(90);
    let path = rig.node().saved_time.path;
    fs::remove_file(&path).unwrap();
    rig.touch(path, minute(100));
    assert_eq!(rig.run_once(&[]).await, Outcome::NeedsAttention);
    assert_eq!(rig.clock_and_saved(), (minute(106), minute(100)));
}
