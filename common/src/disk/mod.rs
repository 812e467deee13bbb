//! Files, folders and mounts on a disk that can lose power, fill up or hang.

use std::path::PathBuf;

pub mod durable;
pub mod expected_mounts;
pub mod folder_watch;
pub mod lock;
pub mod mountinfo;
pub mod small_file;
pub mod stored;
pub mod tree;

/// The folder for what the daemons remember across boots: repairs, boots and the last good settings.
///
/// It is not in `/var/lib/relight`, which may be the mount point of a data disk that is late or dead.
pub fn state_folder() -> PathBuf {
    chosen_folder("RELIGHT_STATE_DIR", "/var/lib/relight-state")
}

/// The folder for what the daemons remember until the next boot.
///
/// It is on a tmpfs, so it can be written when the disk is full. A second copy of a daemon, as in a
/// test, needs a folder of its own, or it overwrites the notes of the first.
pub fn status_folder() -> PathBuf {
    chosen_folder("RELIGHT_STATUS_DIR", "/run/relight")
}

/// The file in which `program` under its unit keeps one `kind` of notes.
pub(crate) fn status_file(program: &str, kind: &str) -> PathBuf {
    status_folder().join(format!("{program}.{kind}.json"))
}

/// The folder that `variable` names, or `default` if that is unset or empty.
pub(crate) fn chosen_folder(variable: &str, default: &str) -> PathBuf {
    std::env::var_os(variable).filter(|it| !it.is_empty()).unwrap_or(default.into()).into()
}
