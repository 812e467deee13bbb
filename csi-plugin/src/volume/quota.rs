//! The quota back end: a folder in an XFS project of its own.

use std::io;
use std::path::Path;

use crate::kernel::quota::{self, Quotas, Usage};
use crate::pool::{PROJECTS, Pool};

/// Inodes take disk that a limit on blocks does not count. At one for each block, only a flood of
/// empty files meets this limit first.
const BYTES_PER_INODE: u64 = 4096;

pub fn of(pool: &Pool) -> io::Result<Quotas> {
    pool.quotas()?
        .ok_or_else(|| io::Error::other("the pool's filesystem is not XFS mounted with prjquota"))
}

/// Drawn at random, so that a project that has just been freed is not taken again at once.
pub fn free_project(quotas: &Quotas) -> io::Result<u32> {
    loop {
        let project = fastrand::u32(PROJECTS);
        if quotas.usage(project)? == Usage::default() {
            return Ok(project);
        }
    }
}

pub fn limit(quotas: &Quotas, project: u32, size: u64) -> io::Result<()> {
    quotas.set_limits(project, size, size / BYTES_PER_INODE)
}

/// Fails, with the way out, if the kernel does not hold `data` to a limit.
pub fn check(pool: &Pool, data: &Path, project: u32) -> io::Result<Usage> {
    let usage = of(pool)?.usage(project)?;
    if quota::project_of(data)? != Some(project) {
        return Err(io::Error::other(format!(
            "its folder has left project {project}; put it back with xfs_quota's `project -s -p`"
        )));
    }
    Ok(usage)
}
