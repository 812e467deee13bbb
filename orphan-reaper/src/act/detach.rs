//! Detaching a mount that may be dead.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::mount::{UnmountFlags, unmount};

const PATIENCE: Duration = Duration::from_secs(5);
const MOST_STUCK: usize = 8;

/// The calls that have not returned. Each holds a thread.
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

/// Takes the mount on `name` in `folder` out of the tree. Files that are open on it stay usable.
///
/// The call waits if this was the filesystem's last mount and it cannot write back, so it runs on a
/// thread that can be left behind.
pub async fn detach(folder: BorrowedFd<'_>, name: &Path) -> io::Result<()> {
    let stuck = || io::Error::new(io::ErrorKind::ResourceBusy, "unmounting hangs");
    if UNDER_WAY.load(Ordering::Relaxed) >= MOST_STUCK {
        return Err(stuck());
    }
    let (folder, name) = (folder.try_clone_to_owned()?, name.to_owned());
    let call = tokio::task::spawn_blocking(move || {
        UNDER_WAY.fetch_add(1, Ordering::Relaxed);
        let point = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
        let result = unmount(&point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        UNDER_WAY.fetch_sub(1, Ordering::Relaxed);
        result
    });
    Ok(tokio::time::timeout(PATIENCE, call).await.map_err(|_| stuck())???)
}
