//! Carrying out a plan. The kernel itself refuses any step through a link or into a mount.
//!
//! Removals are not synced: what comes back after another cut is removed again.

mod detach;

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use common::disk::durable::{self, missing_is_fine};
use common::disk::lock::Lock;
use common::disk::tree;
use common::legacy::logging;
use rustix::fs::{AtFlags, unlinkat};

use crate::disk;
use crate::quarantine::Quarantine;
use crate::verdict::{Change, Plan, Step};

/// The allocator holds its lock for milliseconds, and at boot nobody holds it.
const LOCK_PATIENCE: Duration = Duration::from_millis(50);

/// Says whether the plan was carried out. It is dropped if a file has changed since it was judged.
pub async fn carry_out(plan: &Plan, reason: &str, quarantine: &Quarantine) -> io::Result<bool> {
    let lock = plan.lock.as_ref().map(|path| missing_is_fine(Lock::acquire(path, LOCK_PATIENCE)));
    let _lock = lock.transpose()?;
    let Some(base) = disk::open_root(&plan.base)? else { return Ok(false) };
    let mut open: Option<(&Path, OwnedFd)> = None;
    for step in &plan.steps {
        let above = durable::parent(&step.path);
        let taken = async {
            let folder = match open.take().filter(|(path, _)| *path == above) {
                Some((_, folder)) => folder,
                None => tree::open_folder(base.as_fd(), above)?,
            };
            take(plan, step, reason, open.insert((above, folder)).1.as_fd(), quarantine).await
        };
        match missing_is_fine(taken.await) {
            Ok(None) if step.change == Change::Detach => return Ok(false),
            // The kubelet clears orphans too, and may have been quicker.
            Ok(None | Some(true)) => {}
            Ok(Some(false)) => return Ok(false),
            Err(error) => {
                let message = format!("{}: {error}", step.path.display());
                return Err(io::Error::new(error.kind(), message));
            }
        }
    }
    Ok(true)
}

/// What [`carry_out`] would log, or the error that it would meet in the quarantine.
pub fn foretell(plan: &Plan, quarantine: &Quarantine) -> io::Result<Vec<String>> {
    let news = plan.steps.iter().filter(|step| is_news(plan, step)).map(|step| {
        let room = || quarantine.has_room_for(&plan.base.join(&step.path));
        Ok(match &step.change {
            Change::Relink { target, .. } => {
                line(plan, step, "would point", &format!(" at {}", target.display()))
            }
            Change::Detach => line(plan, step, "would detach", ""),
            Change::SetAside { blank: true, .. } if room().is_err() => {
                line(plan, step, "would remove", "")
            }
            change if change.quarantines() => {
                room().map(|()| line(plan, step, "would move", " to quarantine"))?
            }
            _ => line(plan, step, "would remove", ""),
        })
    });
    news.collect()
}

async fn take(
    plan: &Plan,
    step: &Step,
    reason: &str,
    folder: BorrowedFd<'_>,
    quarantine: &Quarantine,
) -> io::Result<bool> {
    let entry = Path::new(step.path.file_name().ok_or(io::ErrorKind::InvalidInput)?);
    let name = CString::new(entry.as_os_str().as_bytes())?;
    if let Change::Unlink(stamp) | Change::SetAside { stamp, .. } | Change::Relink { stamp, .. } =
        step.change
        && disk::examine(folder, entry)?.1 != stamp
    {
        return Ok(false);
    }
    let (mut action, mut verb, mut place) = ("remove", "removed", String::new());
    match &step.change {
        Change::Relink { target, .. } => {
            relink(folder, &name, target)?;
            (action, verb, place) = ("restore", "pointed", format!(" at {}", target.display()));
        }
        Change::Detach => {
            detach::detach(folder, entry).await?;
            (action, verb) = ("unmount", "detached");
        }
        Change::Rescue | Change::SetAside { .. } => {
            match quarantine.admit(folder, &plan.base.join(&step.path), &why(plan, step)) {
                Ok(id) => {
                    (action, verb, place) =
                        ("quarantine", "moved", format!(" to quarantine as {id}"))
                }
                // A full disk must not keep the kubelet down for the sake of an empty file.
                Err(_) if matches!(step.change, Change::SetAside { blank: true, .. }) => {
                    unlinkat(folder, &name, AtFlags::empty())?;
                }
                // Whatever is missing, it must not pass for the files having gone.
                Err(error) if disk::examine(folder, entry).is_ok() => {
                    return Err(io::Error::other(format!(
                        "the quarantine cannot take it: {error}"
                    )));
                }
                Err(error) => return Err(error),
            }
        }
        Change::Unlink(_) => unlinkat(folder, &name, AtFlags::empty())?,
        Change::Prune => tree::remove_folders_at(folder, &name)?,
        Change::Delete => tree::remove_at(folder, &name)?,
        Change::Rmdir => unlinkat(folder, &name, AtFlags::REMOVEDIR)?,
    }
    if is_news(plan, step) {
        logging::change(
            action,
            reason,
            plan.base.join(&step.path).display(),
            line(plan, step, verb, &place),
        );
    }
    Ok(true)
}

/// The link is replaced in one step, so a cut leaves the old one or the new.
fn relink(folder: BorrowedFd<'_>, link: &CStr, target: &OsStr) -> io::Result<()> {
    const DRAFT: &str = ".relight-link";
    missing_is_fine(unlinkat(folder, DRAFT, AtFlags::empty()).map_err(Into::into))?;
    rustix::fs::symlinkat(target, folder, DRAFT)?;
    rustix::fs::renameat(folder, DRAFT, folder, link)?;
    Ok(rustix::fs::fsync(folder)?)
}

/// The last step stands for all the plain removals before it.
fn is_news(plan: &Plan, step: &Step) -> bool {
    matches!(step.change, Change::Detach | Change::Relink { .. })
        || step.change.quarantines()
        || plan.steps.last() == Some(step)
}

fn why(plan: &Plan, step: &Step) -> String {
    match step.change {
        Change::Rescue => format!("{}, and this may be the only copy", plan.why),
        _ => plan.why.clone(),
    }
}

fn line(plan: &Plan, step: &Step, verb: &str, place: &str) -> String {
    let path = plan.base.join(&step.path);
    format!("{verb} {}{place}: {}", path.display(), why(plan, step))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use clap::Parser;

    use super::*;
    use crate::cli::Cli;

    #[tokio::test]
    async fn a_file_that_has_changed_since_it_was_judged_is_left_alone() {
        let root = tempfile::tempdir().unwrap();
        let flags = ["kubelet-root", "quarantine"]
            .map(|flag| format!("--{flag}={}/{flag}", root.path().display()));
        let cli = Cli::parse_from(["orphan-reaper", "status", &flags[0], &flags[1]]);
        let (file, folder) =
            (root.path().join("file"), disk::open_root(root.path()).unwrap().unwrap());
        fs::write(&file, "").unwrap();
        let (_, stamp) = disk::examine(folder.as_fd(), Path::new("file")).unwrap();
        fs::write(&file, "whole").unwrap();
        for change in [
            Change::Unlink(stamp),
            Change::SetAside { stamp, blank: true },
            Change::Relink { stamp, target: "other".into() },
        ] {
            let steps = vec![Step { path: "file".into(), change }];
            let plan = Plan { base: root.path().into(), lock: None, steps, why: String::new() };
            assert!(!carry_out(&plan, "test", &Quarantine::new(&cli.settings)).await.unwrap());
            assert_eq!(fs::read_to_string(&file).unwrap(), "whole");
        }
    }
}
