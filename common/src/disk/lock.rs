//! `flock` on a file or a folder. The kernel releases it when its holder dies.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use fs_err::os::unix::fs::OpenOptionsExt;
use nix::fcntl::OFlag;

/// An exclusive lock, held until it is dropped.
#[derive(Debug)]
pub struct Lock(File);

impl Lock {
    /// Locks `path`, which must exist. After `timeout` the error is of kind `WouldBlock`.
    pub fn acquire(path: &Path, timeout: Duration) -> io::Result<Self> {
        let mut options = fs_err::OpenOptions::new();
        let file =
            options.read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?.into_file();
        let deadline = Instant::now() + timeout;
        // flock has no time-out of its own, and a boot must not hang on somebody else's lock.
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                Err(TryLockError::WouldBlock) => {
                    let message = format!("another process holds the lock on {}", path.display());
                    return Err(io::Error::new(io::ErrorKind::WouldBlock, message));
                }
            }
        }
    }

    /// Locks `path`, however long that takes, and lets other tasks run meanwhile.
    pub async fn wait(path: &Path) -> io::Result<Self> {
        loop {
            match Self::acquire(path, Duration::ZERO) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                result => return result,
            }
        }
    }

    /// Whether `path` still leads to what was locked, and not to a replacement or a new mount.
    pub fn covers(&self, path: &Path) -> bool {
        let (Ok(locked), Ok(found)) = (self.0.metadata(), path.metadata()) else { return false };
        (locked.dev(), locked.ino()) == (found.dev(), found.ino())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_excludes_others_until_it_is_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let held = Lock::acquire(folder.path(), Duration::ZERO).unwrap();
        let error = Lock::acquire(folder.path(), Duration::from_millis(5)).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::WouldBlock);
        drop(held);
        Lock::acquire(folder.path(), Duration::from_secs(10)).unwrap();
    }

    #[test]
    fn a_lock_does_not_cover_a_replacement() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pool");
        std::fs::create_dir(&path).unwrap();
        let held = Lock::acquire(&path, Duration::ZERO).unwrap();
        assert!(held.covers(&path));
        std::fs::rename(&path, folder.path().join("moved")).unwrap();
        std::fs::create_dir(&path).unwrap();
        assert!(!held.covers(&path));
    }
}
