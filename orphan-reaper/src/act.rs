//! Removing a torn file.

use std::io;
use std::time::Duration;

use common::durable::{self, missing_is_fine};
use common::lock::Lock;

use crate::look::{self, Kind, Torn};

/// The allocator holds its lock for milliseconds, and at boot nobody holds it.
const LOCK_PATIENCE: Duration = Duration::from_millis(50);

/// Removes the file if it is still blank, and says whether it did.
///
/// Nothing is synced: a file that comes back after another cut is removed again.
pub fn remove(torn: &Torn) -> io::Result<bool> {
    // host-local creates a lease and then fills it, both under this lock, which it makes first.
    let lock = durable::parent(&torn.path).join("lock");
    let _lock = match torn.kind {
        Kind::CniLease => missing_is_fine(Lock::acquire(&lock, LOCK_PATIENCE))?,
        Kind::CniResult | Kind::KubeletState => None,
    };
    Ok(look::is_blank(&torn.path)? && missing_is_fine(fs_err::remove_file(&torn.path))?.is_some())
}
