//! Making the kubelet register a plugin again, without the plugin's help.
//!
//! The kubelet ignores a rename away and takes a rename into place as a new socket. In between, the
//! socket is parked under a name that says where it belongs, so any later pass can finish the job.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::durable::{self, missing_is_fine};
use common::lock::Lock;
use common::socket;
use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use crate::walk::{Found, Identity};

/// With its dot, the kubelet does not see it.
const PARKED: &str = ".relight-parked.";
const LOCK_PATIENCE: Duration = Duration::from_millis(500);

/// Where a parked socket belongs.
pub fn home_of(parked: &Path) -> Option<PathBuf> {
    let name = parked.file_name()?.as_bytes().strip_prefix(PARKED.as_bytes())?;
    (!name.is_empty() && !name.starts_with(b"."))
        .then(|| parked.with_file_name(OsStr::from_bytes(name)))
}

/// Returns false if the plugin has made a new socket meanwhile, which needs no help.
pub fn register_again(socket: &Found) -> io::Result<bool> {
    let mut name = OsString::from(PARKED);
    name.push(socket.path.file_name().unwrap_or_default());
    let parked = socket.path.with_file_name(name);

    let _lock = Lock::acquire(durable::parent(&socket.path), LOCK_PATIENCE)?;
    if missing_is_fine(fs_err::metadata(&socket.path))?.map(Identity::from) != Some(socket.identity)
    {
        return Ok(false);
    }
    fs_err::rename(&socket.path, &parked)?;
    move_home(&parked, &socket.path)
}

/// Finishes a repair that was interrupted. Returns whether the socket went back to its place.
pub fn unpark(parked: &Path) -> io::Result<bool> {
    let Some(home) = home_of(parked) else { return Ok(false) };
    let lock = Lock::acquire(durable::parent(parked), LOCK_PATIENCE)?;
    if move_home(parked, &home)? {
        return Ok(true);
    }
    drop(lock);
    // A successor has its place. It stays here for as long as its process has it.
    socket::remove_if_dead(parked).map(|_| false)
}

/// Other vendors take no lock, so this must not replace a socket that has appeared there.
fn move_home(parked: &Path, home: &Path) -> io::Result<bool> {
    match rustix::fs::renameat_with(CWD, parked, CWD, home, RenameFlags::NOREPLACE) {
        Ok(()) => Ok(true),
        Err(Errno::EXIST | Errno::NOENT) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}
