//! Binds and probes unix sockets, and clears those that an earlier boot has left.
//!
//! A socket file outlives an unclean shutdown, and `bind` then fails. Telling a dead one from a
//! live one and unlinking it are two steps, so all of Relight takes them under a lock on the folder.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use fs_err::File;
use fs_err::os::unix::fs::OpenOptionsExt;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod};

use crate::disk::durable::{self, missing_is_fine};
use crate::disk::lock::Lock;

/// `sun_path` has 108 bytes, and Go's clients need one of them for a NUL.
const LONGEST_PATH: usize = 107;
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} is in use: another copy is already running; stop that one first", .0.display())]
    Live(PathBuf),
    #[error("{} exists and is not a socket, so it is left alone; move it away", .0.display())]
    NotASocket(PathBuf),
    #[error(
        "the socket path {} has {} bytes, and the kernel allows {LONGEST_PATH}; \
         use a shorter path to the folder (a link will do)",
        .0.display(), .0.as_os_str().len()
    )]
    TooLong(PathBuf),
    #[error("cannot prepare the socket {}", .0.display())]
    Io(PathBuf, #[source] io::Error),
}

/// What a path holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Absent,
    /// Anything else, a link to a socket included.
    NotASocket,
    /// No process has it open, and none ever can again.
    Dead,
    /// A process has bound it, though it may not be listening yet.
    Live,
}

/// Finds what `path` holds, without opening a connection that its owner would see.
pub fn probe(path: &Path) -> io::Result<State> {
    missing_is_fine(pin(path))?.as_ref().map_or(Ok(State::Absent), state_of)
}

/// Whether a process serves the socket that `path` is, or links to.
pub fn is_served(path: &Path) -> io::Result<bool> {
    let Some(path) = missing_is_fine(fs_err::canonicalize(path))? else { return Ok(false) };
    Ok(probe(&path)? == State::Live)
}

/// Unlinks `path` if it is a dead socket. Returns what it found there.
pub fn remove_if_dead(path: &Path) -> io::Result<State> {
    let _lock = Lock::acquire(durable::parent(path), LOCK_TIMEOUT)?;
    clear(path)
}

/// Listens on `path`, for root only, in place of a dead socket if there is one.
pub fn bind(path: &Path) -> Result<(UnixListener, SocketFile), Error> {
    if path.as_os_str().len() > LONGEST_PATH {
        return Err(Error::TooLong(path.into()));
    }
    let io = |error| Error::Io(path.into(), error);
    let folder = durable::parent(path);
    durable::create_folder(folder, 0o750).map_err(io)?;

    let _lock = Lock::acquire(folder, LOCK_TIMEOUT).map_err(io)?;
    let replaced_dead_socket = match clear(path).map_err(io)? {
        State::Live => return Err(Error::Live(path.into())),
        State::NotASocket => return Err(Error::NotASocket(path.into())),
        state => state == State::Dead,
    };
    let listener = listen(path).map_err(|errno| io(errno.into()))?;
    let pinned = pin(path).map_err(io)?;
    Ok((listener, SocketFile { path: path.into(), pinned, replaced_dead_socket }))
}

/// The file of a socket that we made. Dropping it unlinks that file, and never a successor.
#[derive(Debug)]
pub struct SocketFile {
    pub(super) path: PathBuf,
    pinned: File,
    pub(super) replaced_dead_socket: bool,
}

impl SocketFile {
    /// The file of a socket that we have inherited, if a live one is still at `path`.
    pub(super) fn adopt(path: PathBuf) -> Option<Self> {
        let pinned = pin(&path).ok()?;
        let is_live = state_of(&pinned).ok()? == State::Live;
        is_live.then(|| Self { path, pinned, replaced_dead_socket: false })
    }

    /// Whether the file has been removed or replaced, so that no client can reach the socket.
    pub fn is_gone(&self) -> bool {
        matches!(is_pinned(&self.path, &self.pinned), Ok(false))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let removed = Lock::acquire(durable::parent(&self.path), LOCK_TIMEOUT)
            .and_then(|_lock| unlink_pinned(&self.path, &self.pinned));
        if let Err(error) = missing_is_fine(removed) {
            tracing::warn!("leaving {} behind: {error}", self.path.display());
        }
    }
}

fn listen(path: &Path) -> nix::Result<UnixListener> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let fd = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    // The file is created with this mode, so there is no moment at which others can connect.
    fchmod(&fd, Mode::S_IRUSR | Mode::S_IWUSR)?;
    socket::bind(fd.as_raw_fd(), &UnixAddr::new(path)?)?;
    socket::listen(&fd, Backlog::MAXCONN)?;
    Ok(fd.into())
}

/// Unlinks a dead socket. The caller must hold the folder's lock.
fn clear(path: &Path) -> io::Result<State> {
    let Some(pinned) = missing_is_fine(pin(path))? else { return Ok(State::Absent) };
    match state_of(&pinned)? {
        // Other vendors take no lock, so one of them may have put a new socket there meanwhile.
        State::Dead if !unlink_pinned(path, &pinned)? => probe(path),
        state => Ok(state),
    }
}

/// Holds on to the inode at `path`, so that its number cannot pass to another file.
fn pin(path: &Path) -> io::Result<File> {
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW;
    fs_err::OpenOptions::new().read(true).custom_flags(flags.bits()).open(path)
}

fn state_of(pinned: &File) -> io::Result<State> {
    if !pinned.metadata()?.file_type().is_socket() {
        return Ok(State::NotASocket);
    }
    // A datagram never reaches a stream socket's owner: the kernel refuses it for its type, also
    // before `listen` and with a full backlog. Going through /proc suits a path of any length.
    let result = UnixDatagram::unbound()?.connect(format!("/proc/self/fd/{}", pinned.as_raw_fd()));
    match result.as_ref().err().and_then(io::Error::raw_os_error).map(Errno::from_raw) {
        Some(Errno::EPROTOTYPE) => Ok(State::Live),
        Some(Errno::ECONNREFUSED) => Ok(State::Dead),
        _ => result.map(|()| State::Live),
    }
}

fn is_pinned(path: &Path, pinned: &File) -> io::Result<bool> {
    let ours = pinned.metadata()?;
    let found = missing_is_fine(fs_err::symlink_metadata(path))?;
    Ok(found.is_some_and(|found| (found.dev(), found.ino()) == (ours.dev(), ours.ino())))
}

fn unlink_pinned(path: &Path, pinned: &File) -> io::Result<bool> {
    let same = is_pinned(path, pinned)?;
    if same {
        missing_is_fine(fs_err::remove_file(path))?;
    }
    Ok(same)
}
