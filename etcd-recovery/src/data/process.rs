//! The etcd processes that use a database, and the lock that keeps them from starting.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use common::disk::lock::Lock;
use rustix::process::{Pid, Signal};

/// Whether etcd runs. It holds a lock on its database from its first moments to its last.
#[derive(Debug)]
pub enum State {
    Running,
    /// etcd waits for as long as the lock is held. There is none if the database is missing.
    Stopped(Option<Lock>),
}

pub fn state(member: &Path) -> io::Result<State> {
    match Lock::acquire(&super::database_path(member), Duration::ZERO) {
        Ok(lock) => Ok(State::Stopped(Some(lock))),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(State::Running),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(State::Stopped(None)),
        Err(error) => Err(error),
    }
}

/// The processes named etcd that have the database in `member` open. The name alone would not do: any pod can take it.
pub fn users(member: &Path) -> io::Result<Vec<Pid>> {
    let identity = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino()));
    let database = identity(&super::database_path(member))?;
    let has_it_open = |process: &Path| {
        let mut files = std::fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
        files.any(|file| identity(&file.path()).is_ok_and(|it| it == database))
    };
    let user = |entry: fs_err::DirEntry| {
        let id = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let is_etcd = std::fs::read(entry.path().join("comm")).is_ok_and(|name| name == b"etcd\n");
        (is_etcd && has_it_open(&entry.path())).then_some(id)
    };
    Ok(fs_err::read_dir("/proc")?.flatten().filter_map(user).collect())
}

pub fn signal_users(member: &Path, signal: Signal) -> io::Result<()> {
    users(member)?.into_iter().try_for_each(|id| match rustix::process::kill_process(id, signal) {
        Err(rustix::io::Errno::SRCH) => Ok(()),
        result => Ok(result?),
    })
}
