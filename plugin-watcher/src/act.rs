//! Making the kubelet register a plugin again, without the plugin's help.
//!
//! The kubelet ignores a rename away and takes a rename into place as a new socket. In between, the
//! socket is parked under a name that says where it belongs, so any later pass can finish the job.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::disk::durable::{self, missing_is_fine};
use common::disk::lock::Lock;
use common::grpc::socket;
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
    let _lock = Lock::acquire(durable::parent(&socket.path), LOCK_PATIENCE)?;
    park(socket)?.map_or(Ok(false), |parked| move_home(&parked, &socket.path))
}

/// Removes a dead socket so that the kubelet does not notice. Returns whether it has gone.
pub fn remove_unseen(socket: &Found) -> io::Result<bool> {
    let parked = Lock::acquire(durable::parent(&socket.path), LOCK_PATIENCE)
        .and_then(|_lock| park(socket))?;
    match parked {
        Some(parked) if socket::remove_if_dead(&parked)? == socket::State::Dead => Ok(true),
        Some(parked) => unpark(&parked).map(|_| false),
        None => Ok(false),
    }
}

fn park(socket: &Found) -> io::Result<Option<PathBuf>> {
    let mut name = OsString::from(PARKED);
    name.push(socket.path.file_name().unwrap_or_default());
    let parked = socket.path.with_file_name(name);
    if missing_is_fine(fs_err::metadata(&socket.path))?.map(Identity::from) != Some(socket.identity)
    {
        return Ok(None);
    }
    // With the same flag as the way back, so that a filesystem that lacks it fails before anything moves.
    rustix::fs::renameat_with(CWD, &socket.path, CWD, &parked, RenameFlags::NOREPLACE)?;
    Ok(Some(parked))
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

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use common::kubelet::Kubelet;

    use super::*;
    use crate::walk::walk;

    #[test]
    fn a_socket_that_is_left_parked_is_found_and_put_back() {
        let root = tempfile::tempdir().unwrap();
        let kubelet = Kubelet::at(root.path());
        std::fs::create_dir(kubelet.plugins_registry()).unwrap();
        let _plugin = UnixListener::bind(kubelet.plugins_registry().join("a.sock")).unwrap();
        let before = walk(&kubelet, None).unwrap().sockets.remove(0);

        park(&before).unwrap();
        let between = walk(&kubelet, None).unwrap();
        assert!(between.sockets.is_empty() && unpark(&between.parked[0]).unwrap());
        let after = walk(&kubelet, None).unwrap().sockets.remove(0);
        assert_eq!((after.path, after.identity, after.alive), (before.path, before.identity, true));
    }

    #[test]
    fn only_the_very_socket_that_was_found_dead_is_removed() {
        let root = tempfile::tempdir().unwrap();
        let kubelet = Kubelet::at(root.path());
        std::fs::create_dir(kubelet.plugins_registry()).unwrap();
        let path = kubelet.plugins_registry().join("a.sock");
        let plugin = UnixListener::bind(&path).unwrap();
        let found = walk(&kubelet, None).unwrap().sockets.remove(0);
        assert!(!remove_unseen(&found).unwrap() && path.exists(), "it is alive");

        drop(plugin);
        let earlier = Found { identity: Identity::default(), ..found.clone() };
        assert!(!remove_unseen(&earlier).unwrap() && path.exists(), "it is a successor");
        assert!(remove_unseen(&found).unwrap() && !path.exists());
    }
}
