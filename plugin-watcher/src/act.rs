//! Removes dead sockets, and makes the kubelet register a plugin again without the plugin's help.
//!
//! The kubelet ignores a socket that is renamed away, and treats one that is renamed into place as new.
//! In between, the socket is "parked" under a hidden name that includes its own, so that a later pass
//! can finish the job.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::disk::durable::{self, missing_is_fine};
use common::disk::lock::Lock;
use common::grpc::socket;
use common::kubelet::plugin_registry::{PluginSocket, Scan, SocketId};
use common::problem::Problem;
use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use crate::code::Code;

/// The kubelet ignores names that start with a dot.
const PARKED_PREFIX: &str = ".relight-parked.";
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

/// The sockets that an interrupted repair has left parked.
pub fn parked(scan: &Scan) -> impl Iterator<Item = &PathBuf> {
    scan.hidden.iter().filter(|path| original_path(path).is_some())
}

pub fn left_renamed(parked: &Path) -> Problem {
    let parked = parked.display();
    let message =
        format!("An interrupted repair has left the socket {parked} under a hidden name.");
    let remedy = "`plugin-watcher run` renames it back.";
    Problem::warning(Code::SocketLeftRenamed, parked, message, remedy)
}

fn original_path(parked: &Path) -> Option<PathBuf> {
    let name = parked.file_name()?.as_bytes().strip_prefix(PARKED_PREFIX.as_bytes())?;
    (!name.is_empty() && !name.starts_with(b"."))
        .then(|| parked.with_file_name(OsStr::from_bytes(name)))
}

/// Returns false if the plugin has made a new socket meanwhile, which needs no help.
pub fn register_again(socket: &PluginSocket) -> io::Result<bool> {
    let _lock = Lock::acquire(durable::parent(&socket.path), LOCK_TIMEOUT)?;
    park(socket)?.map_or(Ok(false), |parked| rename_back(&parked, &socket.path))
}

/// Removes the socket if it is dead, and returns whether it did.
///
/// With `hide_from_kubelet` the socket is parked first, so that the kubelet sees no removal.
pub fn remove(socket: &PluginSocket, hide_from_kubelet: bool) -> io::Result<bool> {
    if !hide_from_kubelet {
        return Ok(socket::remove_if_dead(&socket.path)? == socket::State::Dead);
    }
    let parked = Lock::acquire(durable::parent(&socket.path), LOCK_TIMEOUT)
        .and_then(|_lock| park(socket))?;
    match parked {
        Some(parked) if socket::remove_if_dead(&parked)? == socket::State::Dead => Ok(true),
        Some(parked) => unpark(&parked).map(|_| false),
        None => Ok(false),
    }
}

/// Returns `None` if the socket has gone or been replaced.
fn park(socket: &PluginSocket) -> io::Result<Option<PathBuf>> {
    let mut name = OsString::from(PARKED_PREFIX);
    name.push(socket.path.file_name().unwrap_or_default());
    let parked = socket.path.with_file_name(name);
    if missing_is_fine(fs_err::metadata(&socket.path))?.map(SocketId::from) != Some(socket.id) {
        return Ok(None);
    }
    // The rename back needs this flag too, so a filesystem that lacks it fails before anything moves.
    rustix::fs::renameat_with(CWD, &socket.path, CWD, &parked, RenameFlags::NOREPLACE)?;
    Ok(Some(parked))
}

/// Finishes a repair that was interrupted. Returns whether the socket went back to its place.
pub fn unpark(parked: &Path) -> io::Result<bool> {
    let Some(original) = original_path(parked) else { return Ok(false) };
    let lock = Lock::acquire(durable::parent(parked), LOCK_TIMEOUT)?;
    if rename_back(parked, &original)? {
        return Ok(true);
    }
    drop(lock);
    // A newer socket has taken its place, so this one stays parked until it is dead.
    socket::remove_if_dead(parked).map(|_| false)
}

/// Other vendors take no lock, so this must not replace a socket that has appeared there.
fn rename_back(parked: &Path, original: &Path) -> io::Result<bool> {
    match rustix::fs::renameat_with(CWD, parked, CWD, original, RenameFlags::NOREPLACE) {
        Ok(()) => Ok(true),
        Err(Errno::EXIST | Errno::NOENT) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use common::kubelet::Kubelet;
    use common::kubelet::plugin_registry::scan;

    use super::*;

    #[test]
    fn a_socket_that_is_left_parked_is_found_and_put_back() {
        let root = tempfile::tempdir().unwrap();
        let kubelet = Kubelet::at(root.path());
        std::fs::create_dir(kubelet.plugins_registry()).unwrap();
        let _plugin = UnixListener::bind(kubelet.plugins_registry().join("a.sock")).unwrap();
        let before = scan(&kubelet).unwrap().sockets.remove(0);

        park(&before).unwrap();
        let between = scan(&kubelet).unwrap();
        assert!(between.sockets.is_empty() && unpark(parked(&between).next().unwrap()).unwrap());
        let after = scan(&kubelet).unwrap().sockets.remove(0);
        assert_eq!((after.path, after.id, after.is_live), (before.path, before.id, true));
    }

    #[test]
    fn only_the_very_socket_that_was_found_dead_is_removed() {
        let root = tempfile::tempdir().unwrap();
        let kubelet = Kubelet::at(root.path());
        std::fs::create_dir(kubelet.plugins_registry()).unwrap();
        let path = kubelet.plugins_registry().join("a.sock");
        let plugin = UnixListener::bind(&path).unwrap();
        let found = scan(&kubelet).unwrap().sockets.remove(0);
        assert!(!remove(&found, true).unwrap() && path.exists(), "it is alive");

        drop(plugin);
        let earlier = PluginSocket { id: SocketId::default(), ..found.clone() };
        assert!(!remove(&earlier, true).unwrap() && path.exists(), "it is a successor");
        assert!(remove(&found, true).unwrap() && !path.exists());
    }
}
