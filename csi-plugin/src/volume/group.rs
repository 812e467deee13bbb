//! Giving a volume's files to a pod's `fsGroup`.
//!
//! Left to itself, the kubelet makes every file writable by the group at every mount. After a boot,
//! PostgreSQL would then refuse its data folder, and ssh its keys. We change the files only if the
//! volume's top folder is not the group's yet, which is Kubernetes' `OnRootMismatch` policy.

use std::cell::Cell;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;

use common::disk::{durable, tree};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags};
use rustix::io::Errno;

/// A file in the volume's folder that exists while some files have not been given to the group.
pub const UNFINISHED: &str = "fsgroup-unfinished";

/// The bits that are added to the mode of a file, and of a folder. Set-group-ID makes new files
/// inherit the group.
const FILE_BITS: u32 = 0o660;
const FOLDER_BITS: u32 = 0o2770;

/// Reads CSI's `volume_mount_group`, which is empty if the pod has no `fsGroup`.
pub fn parse(text: &str) -> Result<Option<Gid>, String> {
    match text.parse() {
        _ if text.is_empty() => Ok(None),
        // To the kernel, the highest number means "no change".
        Ok(number) if number < u32::MAX => Ok(Some(Gid::from_raw(number))),
        _ => Err(format!("volume_mount_group {text:.50?} is not a group's number")),
    }
}

/// Gives `top` and all below it to `group`, unless `top` is the group's already. Returns how many
/// files could not be changed.
///
/// The top folder is changed last, so the next mount repeats a run that was interrupted. If some
/// files could not be changed, the file `unfinished` is left. The next mount then changes only the
/// files that still have another group, which keeps the modes that the pod has set since.
pub fn apply(top: BorrowedFd<'_>, group: Gid, unfinished: &Path) -> io::Result<usize> {
    let found = fs::fstat(top)?;
    let is_retry = found.st_gid == group.as_raw() && found.st_mode & FOLDER_BITS == FOLDER_BITS;
    if is_retry && !unfinished.try_exists()? {
        return Ok(0);
    }
    // One file that is immutable or damaged must not keep the pod from all the others.
    let failures = Cell::new(0_usize);
    let count = |errno| failures.set(failures.get() + usize::from(errno != Errno::NOENT));
    let mut visit = |folder: BorrowedFd<'_>, name: &CStr, _| {
        if name != c"." {
            give(folder, name, group, is_retry).unwrap_or_else(count);
        }
        Ok(())
    };
    tree::walk_past_errors(top, c".", &mut visit, &mut |errno, _| {
        count(errno);
        Ok(())
    })?;
    if failures.get() == 0 {
        durable::missing_is_fine(fs_err::remove_file(unfinished))?;
    } else if let Err(error) = durable::write(unfinished, b"") {
        tracing::warn!("the files that kept their group will not be tried again: {error}");
    }
    give(top, c".", group, is_retry)?;
    Ok(failures.get())
}

/// This works through a descriptor, because another pod could replace the entry with a link at any
/// moment.
fn give(folder: BorrowedFd<'_>, name: &CStr, group: Gid, is_retry: bool) -> Result<(), Errno> {
    let entry = tree::open(folder, name, OFlags::PATH)?;
    let fs::Stat { st_mode: mode, st_gid, .. } = fs::fstat(&entry)?;
    if is_retry && st_gid == group.as_raw() {
        return Ok(());
    }
    fs::chownat(&entry, c"", None, Some(group), AtFlags::EMPTY_PATH)?;
    let bits = match FileType::from_raw_mode(mode) {
        FileType::Symlink => return Ok(()),
        FileType::Directory => FOLDER_BITS,
        _ => FILE_BITS,
    };
    // `fchmod` does not take this kind of descriptor.
    fs::chmod(format!("/proc/self/fd/{}", entry.as_raw_fd()), Mode::from_raw_mode(mode | bits))
}

#[cfg(test)]
mod tests {
    use std::fs::{File, Permissions};
    use std::os::fd::AsFd;
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

    use super::*;

    #[test]
    fn files_are_opened_to_the_group_once_and_no_link_is_followed() {
        let scratch = tempfile::tempdir().unwrap();
        let path = |name: &str| scratch.path().join(name);
        std::fs::create_dir_all(path("top/folder")).unwrap();
        std::fs::write(path("top/folder/key"), "").unwrap();
        std::fs::write(path("outside"), "").unwrap();
        symlink(path("outside"), path("top/link")).unwrap();
        let names = ["top/folder", "top/folder/key", "outside"];
        let make_private_and_apply = || {
            for (name, mode) in names.into_iter().zip([0o700, 0o600, 0o600]) {
                std::fs::set_permissions(path(name), Permissions::from_mode(mode)).unwrap();
            }
            apply(
                File::open(path("top")).unwrap().as_fd(),
                rustix::process::getegid(),
                &path("unfinished"),
            )
            .unwrap();
            names.map(|name| path(name).metadata().unwrap().mode() & 0o7777)
        };
        assert_eq!(make_private_and_apply(), [0o2770, 0o660, 0o600]);
        assert_eq!(make_private_and_apply(), [0o700, 0o600, 0o600]);
    }

    #[test]
    fn a_group_is_a_number_or_nothing() {
        assert_eq!(parse("").unwrap(), None);
        assert_eq!(parse("999").unwrap(), Some(Gid::from_raw(999)));
        for text in ["staff", "-1", "4294967295", "4294967296"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
