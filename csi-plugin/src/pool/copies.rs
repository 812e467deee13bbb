//! Comparing a pool with a copy of it, after an operator has pointed `--pool` at the copy.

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
    Ok(!is_in_use(original, &mounts, &loops)? && !has_changed_since(original, copy)?)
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

/// A copying tool gives each file either its original's modification time or a later one. Times are
/// compared in whole seconds, because some tools drop the fraction.
fn has_changed_since(original: &Folder, copy: &Folder) -> io::Result<bool> {
    let mut pending = Vec::from([RECORD, IMAGE, DATA].map(PathBuf::from));
    while let Some(name) = pending.pop() {
        let look =
            |folder: &Folder| missing_is_fine(fs_err::symlink_metadata(folder.path().join(&name)));
        let Some(old) = look(original)?.filter(|old| old.is_file() || old.is_dir()) else {
            continue;
        };
        let Some(new) = look(copy)? else {
            // A pod may have deleted a file from the copy. If the file was instead added to the
            // original, the time of its folder shows that.
            if name.components().count() == 1 {
                return Ok(true);
            }
            continue;
        };
        // An image never shrinks, so a shorter one was not copied to its end.
        if old.mtime() > new.mtime() || (name == Path::new(IMAGE) && new.len() < old.len()) {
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
