//! Runs the executable on a temporary folder, and always without the right to set the clock.
#![cfg(test)]

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::Value;
use tempfile::TempDir;

const DAY: Duration = Duration::from_hours(24);

/// Returns the exit code, and all that was printed.
fn run(root: &Path, line: &str) -> (i32, String) {
    let mut command = Command::new("setpriv");
    // Only root may change the bounding set, and only root would get the capability back from it.
    if nix::unistd::geteuid().is_root() {
        command.args(["--bounding-set", "-sys_time"]);
    }
    command.args(["--inh-caps", "-sys_time", env!("CARGO_BIN_EXE_clock-guard")]);
    command.args(line.split(' ')).env_clear();
    for folder in ["CONFIG_DIR", "STATE_DIR", "STATUS_DIR", "HOST_ROOT", "KUBELET_ROOT"] {
        command.env(format!("RELIGHT_{folder}"), root);
    }
    let output = command.output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), printed)
}

fn file(root: &Path) -> PathBuf {
    root.join("clock-guard.time")
}

fn saved(root: &Path) -> SystemTime {
    file(root).metadata().unwrap().modified().unwrap()
}

/// A state folder as the first release leaves it: an empty file with the time as its modification time.
fn saved_ahead(by: Duration) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    File::create(file(root.path())).unwrap().set_modified(SystemTime::now() + by).unwrap();
    root
}

#[test]
fn without_the_capability_or_in_a_container_it_does_nothing_and_says_so() {
    let root = saved_ahead(DAY);
    let (root, before) = (root.path(), saved(root.path()));
    for line in ["run", "run --once", "run --once --force"] {
        let (code, printed) = run(root, line);
        assert!(code == 0 && printed.contains("lacks CAP_SYS_TIME"), "{line}: {printed}");
    }
    fs::write(root.join(".dockerenv"), "").unwrap();
    let (code, printed) = run(root, "run --once --save-only");
    assert!(code == 0 && printed.contains("is a container"), "{printed}");
    assert_eq!(saved(root), before);
}

#[test]
fn a_save_needs_no_capability_is_silent_and_shows_in_status() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    let status = || serde_json::from_str::<Value>(&run(root, "status -o json").1).unwrap();
    assert!(run(root, "run --once --save-only --dry-run").1.contains("would save the time"));
    assert_eq!(status().pointer("/items/0/saved"), Some(&Value::Null));

    assert_eq!(run(root, "run --once --save-only"), (0, String::new()));
    let expected = humantime::format_rfc3339_seconds(saved(root)).to_string();
    assert_eq!(status().pointer("/items/0/saved"), Some(&expected.into()));
}

#[test]
fn reset_and_an_absurd_saved_time_lower_it_and_the_history_keeps_the_old_one() {
    for (ahead, line) in [(DAY, "reset"), (DAY * 365 * 16, "run --once --save-only")] {
        let root = saved_ahead(ahead);
        let root = root.path();
        let old = humantime::format_rfc3339_seconds(saved(root)).to_string();
        assert_eq!(run(root, line).0, 0, "{line}");
        assert!(saved(root) <= SystemTime::now(), "{line}");
        let (_, repairs) = run(root, "repairs");
        assert!(repairs.contains("SavedTimeLowered") && repairs.contains(&old), "{repairs}");
    }
}
