//! systemd's file descriptor store, which keeps sockets open from one process of a unit to the next.
//!
//! systemd closes them when the unit is stopped. Outside systemd all of this does nothing.

use std::collections::HashMap;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use sd_notify::NotifyState;

/// The sockets that the last process stored, by name. Only the first call returns anything.
#[allow(unsafe_code, reason = "systemd passes descriptors by their numbers")]
pub fn inherit() -> HashMap<String, OwnedFd> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    if TAKEN.swap(true, Ordering::Relaxed) {
        return HashMap::new();
    }
    let passed = sd_notify::listen_fds_with_names().inspect_err(|error| {
        tracing::warn!("cannot take over the last process's sockets: {error}")
    });
    // SAFETY: sd_notify has checked that these are open and meant for this process, and `TAKEN`
    // gives each one owner.
    let own = |(fd, name)| (name, unsafe { OwnedFd::from_raw_fd(fd) });
    passed.into_iter().flatten().map(own).collect()
}

/// Stores `socket` in place of whatever had that name.
pub fn store(name: &str, socket: impl AsFd) {
    remove(name);
    let message = [NotifyState::FdStore, NotifyState::FdName(name)];
    if let Err(error) = sd_notify::notify_with_fds(&message, &[socket.as_fd()]) {
        tracing::warn!("cannot leave the socket {name} with systemd for the next restart: {error}");
    }
}

pub fn remove(name: &str) {
    let message = [NotifyState::FdStoreRemove, NotifyState::FdName(name)];
    if let Err(error) = sd_notify::notify(&message) {
        tracing::warn!("cannot take the socket {name} back from systemd: {error}");
    }
}
