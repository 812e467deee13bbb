//! The quota back end: a folder in an XFS project of its own.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use common::disk::tree;
use common::problem::Problem;
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::Errno;

use crate::code::Code;
use crate::kernel::quota::{self, Quotas, Usage};
use crate::pool::{Backend, PROJECTS, Pool, Record, Volume};

/// Inodes take disk that a limit on blocks does not count. At one for each block, only a flood of
/// empty files meets this limit first.
const BYTES_PER_INODE: u64 = 4096;

pub fn of(pool: &Pool) -> io::Result<Quotas> {
    pool.quotas()?
        .ok_or_else(|| io::Error::other("the pool's filesystem is not XFS mounted with prjquota"))
}

/// Picks an unused project at random, so that one which has just been freed is not reused at once.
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

/// Returns the project's usage. It fails if `data` is not in that project.
pub fn check(pool: &Pool, data: &Path, project: u32) -> io::Result<Usage> {
    let usage = of(pool)?.usage(project)?;
    if quota::project_of(data)? != Some(project) {
        return Err(io::Error::other(format!("its folder is not in project {project}")));
    }
    Ok(usage)
}

/// Gives the volume its project and its limit again. A copy, a restore or a repair can lose both.
pub fn restore(pool: &Pool, volume: &Volume, mut project: u32) -> io::Result<()> {
    let (quotas, data) = (of(pool)?, volume.folder.data());
    if quota::project_of(&data)? != Some(project) {
        // Use a new project, because the volume that this was copied from may still have the old one.
        project = free_project(&quotas)?;
        let record = Record { backend: Backend::Quota { project }, ..volume.record.clone() };
        volume.folder.save(&record)?;
        assign_tree(&data, project)?;
    }
    if quotas.usage(project)?.limit == 0 {
        limit(&quotas, project, volume.record.capacity_bytes)?;
        let message =
            format!("Gave {} its size limit again, in project {project}.", volume.describe());
        let repair = Problem::repaired(Code::VolumeLimitRestored, &volume.id, message);
        pool.reporter().repaired("repair", "project", repair);
    }
    Ok(())
}

/// The top folder comes last, so that work which was interrupted is done again.
fn assign_tree(data: &Path, project: u32) -> io::Result<()> {
    let top = fs_err::File::open(data)?;
    tree::walk(top.as_fd(), c".", &mut |folder, name, is_folder| {
        let mode = fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
        // Links, devices and pipes cannot be opened for this, and hold no data.
        if !is_folder && FileType::from_raw_mode(mode) != FileType::RegularFile {
            return Ok(());
        }
        let file = tree::open(folder, name, OFlags::RDONLY | OFlags::NONBLOCK)?;
        quota::assign_one(file.as_fd(), is_folder, project)
            .map_err(|errno| Errno::from_raw_os_error(errno as i32))
    })
}
