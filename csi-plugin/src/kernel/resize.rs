//! Growing a mounted filesystem. The kernel journals that, so unlike an offline resize it survives
//! a power cut. Asking for the size that it already has changes nothing.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use crate::error::IoContext;

/// The share of an XFS that inodes may take. Growing has to restate it.
pub const XFS_INODE_PERCENT: u32 = 25;

#[repr(C)]
pub struct XfsGrowth {
    blocks: u64,
    inode_percent: u32,
}

nix::ioctl_write_ptr!(ext4_resize, b'f', 16, u64);
nix::ioctl_write_ptr!(xfs_grow, b'X', 110, XfsGrowth);

pub fn ext4(root: &OwnedFd, blocks: u64) -> io::Result<()> {
    // SAFETY: the descriptor is open, and `blocks` outlives the call.
    unsafe { ext4_resize(root.as_raw_fd(), &blocks) }
        .map(drop)
        .io_context(|| "grow the ext4 filesystem".into())
}

pub fn xfs(root: &OwnedFd, blocks: u64) -> io::Result<()> {
    let growth = XfsGrowth { blocks, inode_percent: XFS_INODE_PERCENT };
    // SAFETY: the descriptor is open, and `growth` outlives the call.
    unsafe { xfs_grow(root.as_raw_fd(), &growth) }
        .map(drop)
        .io_context(|| "grow the XFS filesystem".into())
}
