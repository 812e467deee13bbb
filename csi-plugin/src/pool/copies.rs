//! Comparing a pool with a copy of it, after an operator has pointed `--pool` at the copy.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use common::disk::durable::missing_is_fine;
use common::disk::{expected_mounts, mountinfo};

use super::disk;
use super::layout::{DATA, Folder, IMAGE, RECORD};
use crate::kernel::loop_device;

/// Whether nothing is at `path`, as after `mv`, and no disk is expected there either.
pub fn is_vacated(path: &Path) -> bool {
    matches!(expected_mounts::missing(path), Ok(None))
        && missing_is_fine(fs_err::read_dir(path))
            .is_ok_and(|entries| entries.is_none_or(|mut entries| entries.next().is_none()))
}

pub fn is_same_folder(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    identity(a).is_some_and(|a| Some(a) == identity(b))
}

/// Whether a volume's `copy` can take the place of its `original` with no write lost.
pub fn can_replace(original: &Folder, copy: &Folder) -> io::Result<bool> {
    let (mounts, loops) = (mountinfo::read()?, loop_device::list()?);
    Ok(!is_in_use(original, &mounts, &loops)? && !lacks_data(original, copy)?)
}

/// Whether this very folder's image is attached, or its data is mounted.
pub fn is_in_use(
    folder: &Folder,
    mounts: &[mountinfo::Mount],
    loops: &[loop_device::Attachment],
) -> io::Result<bool> {
    let real = fs_err::canonicalize(folder.path())?;
    let is_mounted = disk::path_in_filesystem(&real, mounts).is_some_and(|(device, path)| {
        mounts.iter().any(|mount| mount.device == device && mount.root.starts_with(&path))
    });
    Ok(is_mounted || loops.iter().any(|attached| attached.file.starts_with(&real)))
}

/// Whether the copy is out of date, or was not finished.
///
/// A copying tool gives each file either its original's modification time or a later one. Times are
/// compared in whole seconds, because some tools drop the fraction.
fn lacks_data(original: &Folder, copy: &Folder) -> io::Result<bool> {
    let mut pending = Vec::from([RECORD, IMAGE, DATA].map(PathBuf::from));
    while let Some(name) = pending.pop() {
        let look =
            |folder: &Folder| missing_is_fine(fs_err::symlink_metadata(folder.path().join(&name)));
        // Some tools skip sockets and pipes, which hold no data.
        let has_data = |it: &Metadata| it.is_file() || it.is_dir() || it.is_symlink();
        let Some(old) = look(original)?.filter(has_data) else { continue };
        let Some(new) = look(copy)? else { return Ok(true) };
        if old.mtime() > new.mtime() || (old.is_file() && new.len() < old.len()) {
            return Ok(true);
        }
        if old.is_dir() && new.is_dir() {
            for entry in fs_err::read_dir(original.path().join(&name))? {
                pending.push(name.join(entry?.file_name()));
            }
        }
    }
    Ok(false)
}
