//! The saved time, which is the modification time of an empty file.
//!
//! systemd keeps its own times in the same way. A save changes one inode and needs no free block, so
//! a cut cannot tear it, a full disk does not stop it, and it hardly wears a flash card.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use common::disk::durable::{self, missing_is_fine};
use fs_err::os::unix::fs::OpenOptionsExt;
use nix::fcntl::OFlag;

#[derive(Debug)]
pub struct SavedTime {
    pub path: PathBuf,
}

impl SavedTime {
    pub fn in_folder(state_folder: &Path) -> Self {
        Self { path: state_folder.join("clock-guard.time") }
    }

    /// Returns `None` if no time has been saved yet.
    pub fn read(&self) -> io::Result<Option<SystemTime>> {
        missing_is_fine(fs_err::symlink_metadata(&self.path).and_then(|file| file.modified()))
    }

    pub fn write(&self, time: SystemTime) -> io::Result<()> {
        let folder = durable::parent(&self.path);
        durable::create_folder(folder, 0o700)?;
        let flags = (OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits();
        let mut options = fs_err::OpenOptions::new();
        options.write(true).create(true).mode(0o600).custom_flags(flags);
        let file = options.open(&self.path)?;
        file.file().set_modified(time)?;
        file.sync_all()?;
        durable::sync(folder)
    }
}
