//! Replaces or removes a small file, after copying it to quarantine.
//!
//! The name is never missing on the way to new content. Otherwise a power cut could make the file
//! look as if an administrator had removed it, and the runtime would read the next one meanwhile.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::path::Path;

use common::disk::durable::missing_is_fine;
use rustix::fs::{self, AtFlags, Mode, OFlags};

use crate::disk::{self, FileStamp};

/// No runtime reads a file with this extension.
const DRAFT: &str = ".relight-draft";

/// Gives `name` the new `content`, or removes it. Returns false if it has changed since it was judged.
pub fn replace(
    folder: BorrowedFd<'_>,
    name: &Path,
    stamp: FileStamp,
    content: Option<&str>,
) -> io::Result<bool> {
    let attempt = || -> io::Result<bool> {
        if let Some(content) = content {
            write_draft(folder, name, content)?;
        }
        // Syncing takes time, in which the file's owner may have written it again.
        if disk::examine(folder, name)?.1 != stamp {
            return Ok(false);
        }
        match content {
            Some(_) => fs::renameat(folder, DRAFT, folder, name)?,
            None => fs::unlinkat(folder, name, AtFlags::empty())?,
        }
        Ok(true)
    };
    let result = attempt();
    // A draft that stays does no harm, and the next attempt removes it.
    let _ = remove_draft(folder);
    result
}

fn write_draft(folder: BorrowedFd<'_>, name: &Path, content: &str) -> io::Result<()> {
    remove_draft(folder)?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut draft = File::from(fs::openat(folder, DRAFT, flags, Mode::RUSR | Mode::WUSR)?);
    draft.write_all(content.as_bytes())?;
    let mode = fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode & 0o777;
    fs::fchmod(&draft, Mode::from_raw_mode(mode))?;
    draft.sync_all()
}

fn remove_draft(folder: BorrowedFd<'_>) -> io::Result<()> {
    missing_is_fine(fs::unlinkat(folder, DRAFT, AtFlags::empty()).map_err(Into::into)).map(drop)
}
