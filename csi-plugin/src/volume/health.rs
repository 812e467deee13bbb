//! How full a volume is, and whether anything is wrong with it.

use std::io;
use std::path::Path;

use common::mountinfo::Mount;
use common::tree;
use rustix::fs::{StatVfs, StatVfsMountFlags};

use super::{image, quota};
use crate::error::Doing;
use crate::pool::{Backend, Pool, Volume};

/// What a person should know about the volume, with the way out. `mount` is any one of its mounts.
pub fn problem(pool: &Pool, volume: &Volume, mount: Option<&Mount>) -> Option<String> {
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
    stored.unwrap_or_else(|error| Some(error.to_string())).or_else(mounted)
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
    let way_out = "read the kernel's log, and restart its pods";
    match fs_err::symlink_metadata(&mount.point).and_then(|_| measure(mount)) {
        Err(error) => Some(format!("its filesystem has failed ({error}); {way_out}")),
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
        (Backend::Directory, _) => tree::size(&volume.folder.data()).map(Some),
    }
}
