//! Detaches a mount whose filesystem may be dead, without hanging the daemon.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::mount::{UnmountFlags, unmount};
use tokio::sync::Semaphore;

const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(5);
/// Each call that hangs keeps a thread.
const MAX_HUNG_CALLS: usize = 8;

pub struct Detacher {
    threads: Arc<Semaphore>,
}

impl Detacher {
    pub fn new() -> Self {
        Self { threads: Arc::new(Semaphore::new(MAX_HUNG_CALLS)) }
    }

    /// Lazily unmounts `name` in `folder`. Files that are open on it stay usable.
    ///
    /// The call blocks if this was the filesystem's last mount and it cannot write back, so it runs on
    /// a thread that can be abandoned.
    pub async fn detach(&self, folder: BorrowedFd<'_>, name: &Path) -> io::Result<()> {
        let hangs = || io::Error::new(io::ErrorKind::ResourceBusy, "unmounting hangs");
        let permit = self.threads.clone().try_acquire_owned().map_err(|_| hangs())?;
        let (folder, name) = (folder.try_clone_to_owned()?, name.to_owned());
        let call = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            let point = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
            unmount(&point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
        });
        Ok(tokio::time::timeout(UNMOUNT_TIMEOUT, call).await.map_err(|_| hangs())???)
    }
}
