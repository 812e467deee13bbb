//! The image back end: a file that owns all of its blocks, on a loop device.
//!
//! A hole in it would be filled only when written to. On a full disk that write is lost, and a
//! second fsync even reports success. So nothing here may leave one.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use fs_err::os::unix::fs::{FileExt, OpenOptionsExt};
use fs_err::{File, OpenOptions};
use rustix::fs::{FallocateFlags, IFlags, OFlags};
use rustix::thread::CapabilitySet;

use crate::error::{Doing, Error, Result};
use crate::kernel::loop_device::{self, Loop};
use crate::kernel::{extents, resize};
use crate::pool::{self, Filesystem, Volume};
use crate::quantity::MIB;

const BLOCK: u64 = 4096;

/// Makes the file and gives it `size` bytes of disk.
pub fn allocate(path: &Path, size: u64) -> Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    // btrfs would otherwise put each write in new space. Other filesystems refuse the flag.
    let _ = rustix::fs::ioctl_getflags(&file)
        .and_then(|flags| rustix::fs::ioctl_setflags(&file, flags | IFlags::NOCOW));
    reserve(&file, 0, size)?;
    if has_holes(path)? {
        return Err(Error::NoRoom(
            "the pool's filesystem cannot set space aside; put the pool on XFS or ext4".into(),
        ));
    }
    Ok(())
}

/// Formats a new image. Nothing else in this program runs mkfs.
pub fn format(path: &Path, filesystem: Filesystem) -> Result<()> {
    let maxpct = format!("maxpct={}", resize::XFS_INODE_PERCENT);
    // No discard and no lazy initialisation: both punch holes.
    let options: &[&str] = match filesystem {
        Filesystem::Xfs => &["-q", "-K", "-b", "size=4096", "-s", "size=4096", "-i", &maxpct],
        Filesystem::Ext4 => &[
            "-q",
            "-F",
            "-b",
            "4096",
            "-I",
            "256",
            "-m",
            "0",
            "-e",
            "remount-ro",
            "-O",
            "has_journal",
            "-E",
            "nodiscard,lazy_itable_init=0,lazy_journal_init=0",
        ],
        Filesystem::None => return Ok(common::disk::durable::sync(path)?),
    };
    let name = filesystem.name();
    let program =
        mkfs(filesystem).ok_or_else(|| Error::NoRoom(format!("this node has no mkfs.{name}")))?;
    let output = Command::new(program)
        .args(options)
        .arg(path)
        .stdin(Stdio::null())
        .output()
        .doing(|| format!("run mkfs.{name}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!(
            "mkfs.{name} failed ({}): {}",
            output.status,
            said.trim()
        ))
        .into());
    }
    // mke2fs may zero a range by punching it, whatever it is told.
    Ok(fill(&open(path)?)?)
}

pub fn mkfs(filesystem: Filesystem) -> Option<PathBuf> {
    program(&format!("mkfs.{}", filesystem.name()))
}

pub fn program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    folders
        .map(|folder| folder.join(name))
        .find(|program| program.is_absolute() && program.is_file())
}

pub fn has_holes(path: &Path) -> io::Result<bool> {
    let file = fs_err::symlink_metadata(path)?;
    Ok(file.blocks() * 512 < file.len())
}

/// A write to a shared block needs a new one, just as a write to a hole does.
pub fn shares_blocks(path: &Path) -> io::Result<bool> {
    extents::are_shared(&File::open(path)?)
}

/// Gives the file blocks of its own wherever a restore or a copy left it without. The content stays.
pub fn mend(path: &Path) -> io::Result<()> {
    if has_holes(path)? {
        fill(&open(path)?)?;
    }
    if shares_blocks(path)? {
        let file = open(path)?;
        let unshare = FallocateFlags::UNSHARE_RANGE | FallocateFlags::KEEP_SIZE;
        // Not fatal: it takes as much room as the copy, and a write that finds none fails honestly.
        if let Err(error) = rustix::fs::fallocate(&file, unshare, 0, file.metadata()?.len()) {
            tracing::warn!("{} still shares blocks with a copy: {error}", path.display());
        }
    }
    Ok(())
}

/// Lengthens the file to `size`. On failure it is as long as it was.
pub fn extend(path: &Path, size: u64) -> io::Result<()> {
    let file = open(path)?;
    let length = file.metadata()?.len();
    if size > length {
        // A failed fallocate keeps what it got. No device has been told of that part yet.
        reserve(&file, length, size - length)
            .or_else(|error| file.set_len(length).and(Err(error)))?;
    }
    file.sync_all()
}

/// For an image that is being deleted. XFS frees an unlinked file in the background, and a volume
/// that is asked for at once would find no room. An image that has a second name is somebody's backup.
pub fn give_space_back(path: &Path) {
    if path.symlink_metadata().is_ok_and(|found| found.is_file() && found.nlink() == 1) {
        // Unlinking it frees the space too, only later.
        let _ = open(path).and_then(|file| file.set_len(0));
    }
}

/// Fails if [`grow_content`] would, before any space is taken.
pub fn check_can_grow(filesystem: Filesystem) -> Result<()> {
    let capabilities = rustix::thread::capabilities(None).map_err(io::Error::from)?.effective;
    if filesystem == Filesystem::Ext4 && !capabilities.contains(CapabilitySet::SYS_RESOURCE) {
        return Err(Error::Blocked(
            "growing ext4 needs CAP_SYS_RESOURCE, which this host withholds; copy the data to a larger volume".into(),
        ));
    }
    Ok(())
}

/// Makes the devices and the filesystem as large as the file, whether or not a pod has them.
pub fn grow_content(volume: &Volume, filesystem: Filesystem, size: u64) -> Result<()> {
    for device in devices(volume)? {
        device.refresh_size()?;
    }
    let grow = match filesystem {
        Filesystem::Ext4 => resize::ext4,
        Filesystem::Xfs => resize::xfs,
        Filesystem::None => return Ok(()),
    };
    let device = device(volume, filesystem, false)?;
    let number = device.number();
    let grown = super::filesystem::mount(volume, filesystem, &device, &[]).and_then(|mount| {
        let root = mount.root()?;
        grow(&root, size / BLOCK)?;
        Ok(rustix::fs::syncfs(&root).doing(|| "sync the grown filesystem".into())?)
    });
    drop(device);
    loop_device::renew(number);
    grown
}

/// The volume's device, which is attached if need be.
///
/// The kernel would attach one file twice, and two mounts that know nothing of each other destroy
/// a filesystem. So this looks first, and the caller has the volume to itself.
pub fn device(volume: &Volume, filesystem: Filesystem, read_only: bool) -> io::Result<Loop> {
    let mut found = None;
    for device in devices(volume)? {
        if device.is_read_only()? == read_only {
            found = Some(device);
        }
    }
    let device = match found {
        Some(device) => device,
        None => Loop::attach(&volume.folder.image(), filesystem.sector_bytes(), read_only)?,
    };
    if !read_only {
        device.forbid_discard()?;
    }
    Ok(device)
}

/// The devices that the volume's image is attached to, by us or by anyone.
pub fn devices(volume: &Volume) -> io::Result<Vec<Loop>> {
    let named = loop_device::list()?
        .into_iter()
        .filter(|found| pool::volume_of(&found.file).as_ref() == Some(&volume.id));
    named.filter_map(|found| Loop::open(found.number, &volume.folder.image()).transpose()).collect()
}

/// The bytes in use by the superblock's account, which is exact after a clean unmount.
pub fn used_when_unmounted(path: &Path, filesystem: Filesystem) -> io::Result<Option<u64>> {
    let file = File::open(path)?;
    let read = |offset| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes)
    };
    // ext4 keeps the two halves of a count apart.
    let halves = |low, high| {
        io::Result::Ok(
            u64::from_le_bytes(read(low)?) & 0xffff_ffff | u64::from_le_bytes(read(high)?) << 32,
        )
    };
    let (blocks, free) = match filesystem {
        Filesystem::Xfs => (u64::from_be_bytes(read(8)?), u64::from_be_bytes(read(144)?)),
        Filesystem::Ext4 => (halves(0x404, 0x550)?, halves(0x40c, 0x558)?),
        Filesystem::None => return Ok(None),
    };
    Ok(blocks.checked_sub(free).and_then(|used| used.checked_mul(BLOCK)))
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).custom_flags(OFlags::NOFOLLOW.bits().cast_signed()).open(path)
}

/// In pieces, because XFS wants a range's whole size free even where the file has it already.
fn fill(file: &File) -> io::Result<()> {
    let length = file.metadata()?.len();
    for start in (0..length).step_by(16 << 20) {
        match reserve(file, start, (16 * MIB).min(length - start)) {
            Err(_) if !has_holes(file.path())? => break,
            result => result?,
        }
    }
    file.sync_all()
}

fn reserve(file: &File, start: u64, length: u64) -> io::Result<()> {
    rustix::fs::fallocate(file, FallocateFlags::empty(), start, length)
        .doing(|| format!("set space aside for {}", file.path().display()))
}
