//! What the filesystem under a pool is good for.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use linux_raw_sys::general::{RAMFS_MAGIC, TMPFS_MAGIC};
use rustix::fs::{FallocateFlags, FsWord, OFlags};
use rustix::io::Errno;

use crate::quantity::MIB;

/// Whether `path` is, or would be made, on a filesystem that a reboot empties.
pub fn is_in_memory(path: &Path) -> bool {
    let nearest = path.ancestors().find_map(|folder| rustix::fs::statfs(folder).ok());
    nearest.is_some_and(|disk| [TMPFS_MAGIC, RAMFS_MAGIC].map(FsWord::from).contains(&disk.f_type))
}

/// Whether a file in `folder` can be given its blocks before they are written. `None` if the trial
/// failed for another reason, such as a full disk.
pub fn can_preallocate(folder: &Path) -> Option<bool> {
    let file = nameless_file(folder).ok()?;
    let result = rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, MIB);
    let bytes = file.metadata().ok()?.blocks() * 512;
    // XFS would free them some time after the file is closed.
    file.set_len(0).ok()?;
    match result {
        // ZFS reports success, and sets nothing aside.
        Ok(()) => Some(bytes >= MIB),
        Err(Errno::OPNOTSUPP) => Some(false),
        Err(_) => None,
    }
}

fn nameless_file(folder: &Path) -> io::Result<File> {
    let flags = OFlags::TMPFILE.bits().cast_signed();
    File::options().write(true).mode(0o600).custom_flags(flags).open(folder).or_else(|_| {
        // NFS and FUSE have no O_TMPFILE.
        let path = folder.join(format!(".trial-{}", fastrand::u64(..)));
        let file = File::create_new(&path)?;
        std::fs::remove_file(path).map(|()| file)
    })
}
