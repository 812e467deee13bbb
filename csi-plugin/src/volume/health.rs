//! How full a volume is, and whether anything is wrong with it.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use common::disk::mountinfo::Mount;
use common::disk::tree;
use common::text;
use rustix::fs::{AtFlags, StatVfs, StatVfsMountFlags};
use rustix::io::Errno;

use super::{delete, filesystem, image, quota};
use crate::error::Doing;
use crate::pool::{Backend, Pool, Volume};

/// What a person should know about the volume, with the way out. `mount` is any one of its mounts.
pub fn problem(pool: &Pool, volume: &Volume, mount: Option<&Mount>) -> Option<String> {
    if let Err(error) = delete::check_whole(volume) {
        return Some(error.to_string());
    }
    if let Backend::Image { filesystem } = volume.record.backend
        && let Some(damage) = filesystem::damage(volume, filesystem)
    {
        return Some(damage);
    }
    let stored = match volume.record.backend {
        Backend::Image { .. } => {
            image_problem(&volume.folder.image()).map(|problem| problem.map(String::from))
        }
        Backend::Quota { project } => {
            Ok(match quota::check(pool, &volume.folder.data(), project) {
                Ok(usage) => {
                    (usage.limit == 0).then(|| "it has no size limit; restart its pod".to_owned())
                }
                Err(error) => Some(format!("it has no size limit: {error}")),
            })
        }
        Backend::Directory => fs_err::symlink_metadata(volume.folder.data()).map(|_| None),
    };
    let mounted = || mount.filter(|_| !volume.record.backend.is_block()).and_then(mount_problem);
    mounted().or(stored.unwrap_or_else(|error| Some(error.to_string())))
}

/// A directory has no limit, so one that is a quarter past its size takes what others count on.
pub fn overuse(volume: &Volume, used: u64) -> Option<String> {
    let size = volume.record.capacity_bytes;
    (volume.record.backend == Backend::Directory && used > size.saturating_add(size / 4)).then(|| {
        format!(
            "it holds far more than its size of {}, and nothing stops it from filling the pool; \
             remove files, or raise its claim's request",
            text::size(size)
        )
    })
}

fn image_problem(path: &Path) -> io::Result<Option<&'static str>> {
    Ok(if image::has_holes(path)? {
        Some("its image has holes, so a full pool could lose writes; restart its pod")
    } else {
        image::shares_blocks(path)?.then_some("its image shares blocks with a copy, so a full pool would fail its writes; restart its pod")
    })
}

/// After an I/O error XFS fails every call, and ext4 turns read-only.
fn mount_problem(mount: &Mount) -> Option<String> {
    let way_out = "read the kernel's log (`journalctl -k`), and then stop all of its pods and start them again";
    // Before Linux 6.15, an ext4 that has shut down shows it only when something is read.
    let probe = match rustix::fs::lgetxattr(&mount.point, "user.relight", &mut [0_u8; 0]) {
        Err(Errno::IO) => Err(Errno::IO),
        _ => rustix::fs::lstat(&mount.point).and_then(|_| rustix::fs::statvfs(&mount.point)),
    };
    match probe {
        // It was unmounted this instant.
        Err(Errno::NOENT) => None,
        Err(error) => Some(format!("its filesystem has shut down ({error}); {way_out}")),
        Ok(disk)
            if mount.has_failed
                || (disk.f_flag.contains(StatVfsMountFlags::RDONLY) && !mount.has("ro")) =>
        {
            Some(format!("its filesystem has turned read-only; {way_out}"))
        }
        Ok(_) => None,
    }
}

/// The numbers that `df` shows a pod.
pub fn measure(mount: &Mount) -> io::Result<StatVfs> {
    rustix::fs::statvfs(&mount.point).doing(|| format!("measure {}", mount.point.display()))
}

/// `None` for raw block. For a directory this walks the whole tree.
pub fn used_bytes(pool: &Pool, volume: &Volume, mount: Option<&Mount>) -> io::Result<Option<u64>> {
    match (volume.record.backend, mount) {
        (backend, _) if backend.is_block() => Ok(None),
        (Backend::Image { .. }, Some(mount)) => measure(mount)
            .map(|disk| Some(disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize)),
        (Backend::Image { filesystem }, None) => {
            image::used_when_unmounted(&volume.folder.image(), filesystem)
        }
        (Backend::Quota { project }, _) => {
            Ok(Some(quota::check(pool, &volume.folder.data(), project)?.bytes))
        }
        (Backend::Directory, _) => directory_bytes(volume).map(Some),
    }
}

/// A file with several names counts once, and a folder that cannot be read not at all.
pub fn directory_bytes(volume: &Volume) -> io::Result<u64> {
    let mut bytes = 0_u64;
    let mut add = |folder: BorrowedFd<'_>, name: &CStr, is_folder| {
        let found = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let names = if is_folder { 1 } else { u128::from(found.st_nlink).max(1) };
        let share = u128::try_from(found.st_blocks).unwrap_or(0) * 512 / names;
        bytes = bytes.saturating_add(share.try_into().unwrap_or(u64::MAX));
        Ok(())
    };
    let top = fs_err::File::open(volume.folder.data())?;
    tree::walk_past_errors(top.as_fd(), c".", &mut add, &mut |_, _| Ok(()))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::VolumeId;
    use crate::pool::tests::fixture;

    #[test]
    fn a_directory_is_far_past_its_size_from_a_quarter_more_and_a_link_takes_no_space() {
        let (_folder, pool) = fixture();
        let volume = pool.get(&VolumeId::for_name("plain")).unwrap();
        let at = |name| volume.folder.data().join(name);
        let problem = || overuse(&volume, used_bytes(&pool, &volume, None).unwrap().unwrap());
        let noise = |kib: usize| {
            std::iter::repeat_with(|| fastrand::u8(..)).take(kib << 10).collect::<Vec<_>>()
        };
        std::fs::write(at("a"), noise(1100)).unwrap();
        std::fs::hard_link(at("a"), at("b")).unwrap();
        assert_eq!(problem(), None);
        std::fs::write(at("c"), noise(200)).unwrap();
        assert!(problem().unwrap().contains("its size of 1Mi"));
    }
}
