//! Reads single files below an open folder, without following a link or entering a mount.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use common::disk::durable::missing_is_fine;
use common::disk::tree;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;

/// Real state files are far smaller. A larger file is not read, and so is never cleared.
const SIZE_LIMIT: u64 = 4 << 20;

/// Tells a file from a later one of the same name, and from itself after a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileStamp {
    inode: u64,
    pub size: u64,
    /// The `ctime`, which no program can set.
    pub changed: SystemTime,
}

#[cfg(test)]
impl FileStamp {
    pub fn example() -> Self {
        Self { inode: 1, size: 1, changed: SystemTime::UNIX_EPOCH }
    }
}

/// A regular file, as it was when it was read.
#[derive(Debug)]
pub struct FileInfo {
    /// Relative to the folder below which it was read.
    pub path: PathBuf,
    pub stamp: FileStamp,
    /// It is empty or all zeros. Some filesystems show zeros for data that never reached the disk.
    pub blank: bool,
}

/// Opens a folder that the settings name, and that may therefore be a link or a mount.
pub fn open_root(path: &Path) -> io::Result<Option<OwnedFd>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    missing_is_fine(rustix::fs::open(path, flags, Mode::empty()).map_err(Into::into))
}

/// Like `lstat`, but a mount point gives `EXDEV`, so a dead mount cannot hang it.
pub fn examine(folder: BorrowedFd<'_>, path: &Path) -> Result<(FileType, FileStamp), Errno> {
    let stat = rustix::fs::fstat(tree::open(folder, path, OFlags::PATH)?)?;
    let since_1970 = Duration::new(
        stat.st_ctime.try_into().unwrap_or(0),
        stat.st_ctime_nsec.try_into().unwrap_or(0),
    );
    let stamp = FileStamp {
        inode: stat.st_ino,
        size: stat.st_size.try_into().unwrap_or(0),
        changed: SystemTime::UNIX_EPOCH.checked_add(since_1970).ok_or(Errno::OVERFLOW)?,
    };
    Ok((FileType::from_raw_mode(stat.st_mode), stamp))
}

/// The file at `path` and its content, or `None` if no regular file is there.
pub fn read(folder: BorrowedFd<'_>, path: &Path) -> io::Result<Option<(FileInfo, Vec<u8>)>> {
    let Some((FileType::RegularFile, stamp)) = none_if_unreachable(examine(folder, path))? else {
        return Ok(None);
    };
    if stamp.size > SIZE_LIMIT {
        let message = format!("it is larger than the limit of {} MiB", SIZE_LIMIT >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    let opened = none_if_unreachable(tree::open(folder, path, OFlags::RDONLY | OFlags::NONBLOCK))?;
    let Some(file) = opened else { return Ok(None) };
    let mut content = Vec::with_capacity(stamp.size.try_into().unwrap_or(0));
    File::from(file).take(SIZE_LIMIT).read_to_end(&mut content)?;
    let blank = content.iter().all(|&byte| byte == 0);
    Ok(Some((FileInfo { path: path.into(), stamp, blank }, content)))
}

/// [`read`], below a folder that is not open yet and may be missing.
pub fn read_below(root: &Path, path: &Path) -> io::Result<Option<(FileInfo, Vec<u8>)>> {
    open_root(root)?.map_or(Ok(None), |root| read(root.as_fd(), path))
}

/// The names in the folder at `path`, sorted. There are none if no real folder is there.
pub fn names(folder: BorrowedFd<'_>, path: &Path) -> io::Result<Vec<OsString>> {
    let opened = none_if_unreachable(tree::open_folder(folder, path))?;
    let entries = opened.map_or(Ok(Vec::new()), |opened| entries(opened.as_fd()))?;
    Ok(entries.into_iter().map(|(name, _)| name).collect())
}

/// The names in `folder`, sorted, each with its type if the filesystem tells.
pub fn entries(folder: BorrowedFd<'_>) -> io::Result<Vec<(OsString, FileType)>> {
    let mut all = tree::entries(folder)?;
    all.sort_by(|one, other| one.0.cmp(&other.0));
    Ok(all.into_iter().map(|(name, kind)| (OsString::from_vec(name.into_bytes()), kind)).collect())
}

/// A path that is missing, or behind a link or a mount, is skipped and is no error.
fn none_if_unreachable<T>(result: Result<T, Errno>) -> io::Result<Option<T>> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use common::testing::check_size_limit;

    use super::*;

    #[test]
    fn a_file_may_have_4_mib() {
        let folder = tempfile::tempdir().unwrap();
        let root = open_root(folder.path()).unwrap().unwrap();
        let read = || read(root.as_fd(), Path::new("file"));
        check_size_limit(&folder.path().join("file"), b"{}", 4 << 20, read).unwrap();
    }
}
