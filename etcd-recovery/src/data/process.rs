//! The etcd processes that use a database, and the lock that keeps them from starting.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use common::disk::durable::missing_is_fine;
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
    let lock = match Lock::acquire(&super::database_path(member), Duration::ZERO) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(State::Running),
        lock => missing_is_fine(lock)?,
    };
    // An etcd whose database was removed or replaced under it runs on, and still has its WAL's folder open.
    let is_running =
        missing_is_fine(with_open(&member.join("wal")))?.is_some_and(|it| !it.is_empty());
    Ok(if is_running { State::Running } else { State::Stopped(lock) })
}

/// The processes named etcd that have the database in `member` open. The name alone would not do: any pod can take it.
pub fn users(member: &Path) -> io::Result<Vec<Pid>> {
    with_open(&super::database_path(member))
}

fn with_open(path: &Path) -> io::Result<Vec<Pid>> {
    let wanted = identity(path)?;
    let has_it_open = |process: &Path| {
        let mut files = std::fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
        files.any(|file| identity(&file.path()).is_ok_and(|it| it == wanted))
    };
    named("etcd", has_it_open)
}

/// The processes that have this name, of which the kernel keeps 15 bytes, and whose folder in `/proc` passes `test`.
pub fn named(name: &str, test: impl Fn(&Path) -> bool) -> io::Result<Vec<Pid>> {
    let line = format!("{name:.15}\n");
    let process = |entry: fs_err::DirEntry| {
        let id = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let has_name =
            std::fs::read(entry.path().join("comm")).is_ok_and(|it| it == line.as_bytes());
        (has_name && test(&entry.path())).then_some(id)
    };
    Ok(fs_err::read_dir("/proc")?.flatten().filter_map(process).collect())
}

pub fn signal_users(member: &Path, signal: Signal) -> io::Result<()> {
    send(users(member)?, signal)
}

pub fn send(processes: Vec<Pid>, signal: Signal) -> io::Result<()> {
    processes.into_iter().try_for_each(|id| match rustix::process::kill_process(id, signal) {
        Err(rustix::io::Errno::SRCH) => Ok(()),
        result => Ok(result?),
    })
}

/// The device and the inode.
pub fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs_err::metadata(path).map(|it| (it.dev(), it.ino()))
}
