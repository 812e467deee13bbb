//! Files, folders and mounts on a disk that can lose power, fill up or hang.

use std::io;
use std::path::{Path, PathBuf};

pub mod bolt;
pub mod durable;
pub mod expected_mounts;
pub mod folder_watch;
pub mod lock;
pub mod mountinfo;
pub mod small_file;
pub mod stored;
pub mod tree;
pub mod with_previous;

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

/// How many more bytes fit on the disk of `folder`, if `reserve` percent of it are to stay free.
pub fn room(folder: &Path, reserve: u64) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_bavail.saturating_sub(disk.f_blocks / 100 * reserve).saturating_mul(disk.f_frsize))
}

/// The size of the disk of `folder`, in bytes.
pub fn size(folder: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_blocks.saturating_mul(disk.f_frsize))
}

/// The file in which `program` under its unit keeps one `kind` of notes.
pub(crate) fn status_file(program: &str, kind: &str) -> PathBuf {
    status_folder().join(format!("{program}.{kind}.json"))
}

/// The folder that `variable` names, or `default` if that is unset or empty.
pub(crate) fn chosen_folder(variable: &str, default: &str) -> PathBuf {
    std::env::var_os(variable).filter(|it| !it.is_empty()).unwrap_or(default.into()).into()
}
