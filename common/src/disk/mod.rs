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
    let chosen = std::env::var_os("RELIGHT_STATE_DIR").filter(|folder| !folder.is_empty());
    chosen.map_or_else(|| "/var/lib/relight-state".into(), PathBuf::from)
}
