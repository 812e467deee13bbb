//! How full a volume is, and whether anything is wrong with it.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use common::disk::mountinfo::Mount;
use common::disk::tree;
use common::problem::Problem;
use common::text;
use rustix::fs::{AtFlags, StatVfs, StatVfsMountFlags};
use rustix::io::Errno;

use super::{delete, filesystem, group, image, program, quota};
use crate::code::Code;
use crate::error::{IoContext, Result};
use crate::kernel::extents;
use crate::pool::{Backend, Filesystem, Pool, Volume, VolumeId};

/// The volume's most serious problem. `mount` is any one of its mounts.
pub fn problem(pool: &Pool, volume: &Volume, mount: Option<&Mount>) -> Option<Problem> {
    let find = || -> Result<_> {
        delete::check_not_half_deleted(volume)?;
        let mount = mount.filter(|_| !volume.record.backend.is_block());
        match filesystem::damage(volume).or_else(|| mount_problem(volume, mount?)) {
            None => Ok(storage_problem(pool, volume)?.or_else(|| warning(volume))),
            found => Ok(found),
        }
    };
    find().unwrap_or_else(|error| Some(error.to_problem(&volume.id)))
}

pub fn without_pv(id: &VolumeId) -> Problem {
    let message = format!("The volume {id} has no PV, so no pod can use it. Its data is kept.");
    Problem::error(Code::VolumeWithoutPv, id, message, "Give it a PV and a claim again.")
        .with_command(format!("csi-plugin recover {id} | kubectl apply -f -"))
}

/// Reports a directory volume that is more than a quarter past its size. Nothing else limits it.
pub fn overuse(volume: &Volume, used: u64) -> Option<Problem> {
    let size = volume.record.capacity_bytes;
    if volume.record.backend != Backend::Directory || used <= size.saturating_add(size / 4) {
        return None;
    }
    let (name, size) = (volume.describe(), text::size(size));
    let message =
        format!("The {name} holds far more than its size of {size}, and can fill the pool.");
    let remedy = "Remove files from it, or raise its claim's request.";
    Some(Problem::error(Code::VolumeOverSize, &volume.id, message, remedy))
}

/// Checks that the volume still has its space and its limit. A mount restores both.
fn storage_problem(pool: &Pool, volume: &Volume) -> io::Result<Option<Problem>> {
    let (image, data) = (volume.folder.image(), volume.folder.data());
    let (code, what) = match volume.record.backend {
        Backend::Image { .. } if image::has_holes(&image)? => (
            Code::VolumeSpaceNotReserved,
            "has holes in its image, so a full pool could lose its writes".into(),
        ),
        Backend::Image { .. } if extents::are_shared(&image)? => (
            Code::VolumeSpaceNotReserved,
            "shares blocks with a copy, so a full pool would fail its writes".into(),
        ),
        Backend::Image { .. } => return Ok(None),
        Backend::Quota { project } => match quota::check(pool, &data, project) {
            Ok(usage) if usage.limit > 0 => return Ok(None),
            Ok(_) => (Code::VolumeLimitMissing, "has no size limit".into()),
            Err(error) => (Code::VolumeLimitMissing, format!("has no size limit, because {error}")),
        },
        Backend::Directory => return fs_err::symlink_metadata(data).map(|_| None),
    };
    let message = format!("The {} {what}.", volume.describe());
    Ok(Some(Problem::error(code, &volume.id, message, "Restart its pod.")))
}

fn warning(volume: &Volume) -> Option<Problem> {
    let is_ext4 = volume.record.backend == Backend::Image { filesystem: Filesystem::Ext4 };
    let (code, what, remedy) = if is_ext4 && program::find("e2fsck").is_none() {
        (Code::FilesystemNotChecked, "is mounted without a check", "Install e2fsprogs.")
    } else if volume.folder.path().join(group::UNFINISHED).exists() {
        let remedy = "Look for immutable or damaged files. The next mount tries again.";
        (Code::FsGroupIncomplete, "has files that could not be given to the pod's fsGroup", remedy)
    } else {
        return None;
    };
    Some(Problem::warning(code, &volume.id, format!("The {} {what}.", volume.describe()), remedy))
}

/// After an I/O error, XFS fails every call, and ext4 turns read-only.
fn mount_problem(volume: &Volume, mount: &Mount) -> Option<Problem> {
    // Before Linux 6.15, an ext4 that has shut down shows it only when something is read.
    let probe = match rustix::fs::lgetxattr(&mount.point, "user.relight", &mut [0_u8; 0]) {
        Err(Errno::IO) => Err(Errno::IO),
        _ => rustix::fs::lstat(&mount.point).and_then(|_| rustix::fs::statvfs(&mount.point)),
    };
    let is_read_only =
        |disk: &StatVfs| disk.f_flag.contains(StatVfsMountFlags::RDONLY) && !mount.has("ro");
    let what = match probe {
        Ok(disk) if mount.has_failed || is_read_only(&disk) => "has turned read-only".into(),
        // ENOENT means that it has just been unmounted.
        Ok(_) | Err(Errno::NOENT) => return None,
        Err(error) => format!("has shut down ({error})"),
    };
    Some(Problem::error(
        Code::VolumeFilesystemFailed,
        &volume.id,
        format!("The filesystem of {} {what}, so its pods cannot write.", volume.describe()),
        "Read the kernel's log (`journalctl -k`). Then stop all of its pods, and start them again.",
    ))
}

/// The numbers that `df` shows a pod.
pub fn measure(mount: &Mount) -> io::Result<StatVfs> {
    rustix::fs::statvfs(&mount.point).io_context(|| format!("measure {}", mount.point.display()))
}

/// Returns `None` for raw block. For a directory volume, this walks the whole tree.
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

/// A file with several hard links counts once. A folder that cannot be read is skipped.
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
        assert!(problem().unwrap().message.contains("its size of 1Mi"));
    }
}
