//! Reading and setting XFS project quotas.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;

use fs_err::File;
use linux_raw_sys::general::{FS_XFLAG_PROJINHERIT, XFS_SUPER_MAGIC, fsxattr};
use nix::errno::Errno;
use nix::libc;
use rustix::fs::FsWord;

use crate::error::IoContext;

// From <linux/quota.h> and <linux/dqblk_xfs.h>.
const PROJECT: u32 = 2;
const Q_GETQUOTA: u32 = 0x80_0007;
const Q_SETQUOTA: u32 = 0x80_0008;
const Q_GETNEXTQUOTA: u32 = 0x80_0009;
const Q_XGETQSTAT: u32 = 0x5805;
const QIF_LIMITS: u32 = 0b101;
const FS_QUOTA_PDQ_ENFD: u16 = 1 << 5;
const LIMIT_UNIT: u64 = 1024;

nix::ioctl_read!(get_attributes, b'X', 31, fsxattr);
nix::ioctl_write_ptr!(set_attributes, b'X', 32, fsxattr);

/// `if_nextdqblk`, which is `if_dqblk` with an ID where that has padding.
#[repr(C)]
#[derive(Default)]
struct Dqblk {
    block_hard_limit: u64,
    block_soft_limit: u64,
    bytes: u64,
    inode_hard_limit: u64,
    inode_soft_limit: u64,
    inodes: u64,
    block_time: u64,
    inode_time: u64,
    valid: u32,
    id: u32,
}

/// The start of `fs_quota_stat`, and room for the rest of its 80 bytes.
#[repr(C)]
#[derive(Default)]
struct State {
    version: i8,
    flags: u16,
    rest: [u64; 16],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub limit: u64,
    pub bytes: u64,
    pub inodes: u64,
}

impl Dqblk {
    fn usage(&self) -> Usage {
        let limit = self.block_hard_limit.saturating_mul(LIMIT_UNIT);
        Usage { limit, bytes: self.bytes, inodes: self.inodes }
    }
}

/// A filesystem that enforces project quotas.
#[derive(Debug)]
pub struct Quotas(File);

impl Quotas {
    /// The quotas of the filesystem that holds `folder`. Those of ext4 are not used, because root can
    /// exceed them.
    pub fn of(folder: &Path) -> io::Result<Option<Self>> {
        let this = Self(File::open(folder)?);
        if rustix::fs::fstatfs(&this.0)?.f_type != FsWord::from(XFS_SUPER_MAGIC) {
            return Ok(None);
        }
        let mut state = State::default();
        // SAFETY: this command writes one `fs_quota_stat`, for which `State` has room.
        match unsafe { this.call(Q_XGETQSTAT, 0, &mut state) } {
            Ok(()) => Ok((state.flags & FS_QUOTA_PDQ_ENFD != 0).then_some(this)),
            Err(Errno::ENOSYS | Errno::ESRCH) => Ok(None),
            Err(errno) => {
                Err(errno).io_context(|| format!("read the quota state of {}", folder.display()))
            }
        }
    }

    pub fn usage(&self, project: u32) -> io::Result<Usage> {
        let mut quota = Dqblk::default();
        // SAFETY: this command writes one `if_dqblk`.
        match unsafe { self.call(Q_GETQUOTA, project, &mut quota) } {
            Err(Errno::ENOENT) => Ok(Usage::default()),
            result => {
                result.map(|()| quota.usage()).io_context(|| format!("read project {project}"))
            }
        }
    }

    /// Every project among `projects` that has a limit or a file.
    pub fn all(&self, mut projects: Range<u32>) -> io::Result<Vec<Usage>> {
        let mut found = Vec::new();
        loop {
            let mut quota = Dqblk::default();
            // SAFETY: this command writes one `if_nextdqblk`.
            match unsafe { self.call(Q_GETNEXTQUOTA, projects.start, &mut quota) } {
                Ok(()) if projects.contains(&quota.id) => found.push(quota.usage()),
                Ok(()) | Err(Errno::ENOENT) => return Ok(found),
                Err(errno) => return Err(errno).io_context(|| "list the project quotas".into()),
            }
            projects.start = quota.id + 1;
        }
    }

    /// Sets the hard limits. Zero removes a limit.
    pub fn set_limits(&self, project: u32, bytes: u64, inodes: u64) -> io::Result<()> {
        let block_hard_limit = bytes.div_ceil(LIMIT_UNIT);
        let mut quota = Dqblk {
            block_hard_limit,
            inode_hard_limit: inodes,
            valid: QIF_LIMITS,
            ..Dqblk::default()
        };
        // SAFETY: this command reads one `if_dqblk`.
        unsafe { self.call(Q_SETQUOTA, project, &mut quota) }
            .io_context(|| format!("limit project {project}"))
    }

    /// # Safety
    /// `T` must have the layout that `command` reads or writes.
    unsafe fn call<T>(&self, command: u32, id: u32, data: &mut T) -> nix::Result<()> {
        let (fd, command) = (self.0.as_raw_fd(), command << 8 | PROJECT);
        // SAFETY: the descriptor is open, and the caller vouches for `data`.
        let result =
            unsafe { libc::syscall(libc::SYS_quotactl_fd, fd, command, id, &raw mut *data) };
        Errno::result(result).map(drop)
    }
}

/// The project in which new files in `folder` are counted.
pub fn project_of(folder: &Path) -> io::Result<Option<u32>> {
    let attributes = attributes(File::open(folder)?.as_fd())
        .io_context(|| format!("read the project of {}", folder.display()))?;
    Ok((attributes.fsx_xflags & FS_XFLAG_PROJINHERIT != 0).then_some(attributes.fsx_projid))
}

/// Puts the empty `folder`, and all that is ever made in it, in `project`.
pub fn assign(folder: &Path, project: u32) -> io::Result<()> {
    let file = File::open(folder)?;
    assign_one(file.as_fd(), true, project)
        .io_context(|| format!("set the project of {}", folder.display()))?;
    file.sync_all()
}

/// Puts one open file or folder in `project`.
pub fn assign_one(file: BorrowedFd<'_>, is_folder: bool, project: u32) -> nix::Result<()> {
    let mut attributes = attributes(file)?;
    attributes.fsx_projid = project;
    if is_folder {
        attributes.fsx_xflags |= FS_XFLAG_PROJINHERIT;
    }
    // SAFETY: the descriptor is open, and `attributes` outlives the call.
    unsafe { set_attributes(file.as_raw_fd(), &attributes) }.map(drop)
}

fn attributes(file: BorrowedFd<'_>) -> nix::Result<fsxattr> {
    // SAFETY: the structure is plain integers, for which zero is valid.
    let mut attributes: fsxattr = unsafe { std::mem::zeroed() };
    // SAFETY: the descriptor is open, and the kernel writes one such structure.
    unsafe { get_attributes(file.as_raw_fd(), &mut attributes) }?;
    Ok(attributes)
}
