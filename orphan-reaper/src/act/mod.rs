//! Executes a plan. The kernel itself refuses any step that would follow a link or enter a mount.
//!
//! Removals are not synced. Whatever comes back after another power cut is removed again.

mod detach;

use std::collections::HashSet;
use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use common::disk::durable::{self, missing_is_fine};
use common::disk::lock::Lock;
use common::disk::tree;
use common::problem::Problem;
use common::report::Reporter;
use common::text;
use rustix::fs::{AtFlags, unlinkat};

use self::detach::Detacher;
use crate::cli::Settings;
use crate::disk;
use crate::quarantine::Quarantine;
use crate::verdict::{Change, Plan, Step};

/// The address allocator holds its lock for milliseconds, and at boot nobody holds it.
const LOCK_TIMEOUT: Duration = Duration::from_millis(50);

pub struct Executor {
    reporter: Reporter,
    pub quarantine: Quarantine,
    detacher: Detacher,
    /// In a dry run, the lines that have been logged. `None` in a real run.
    dry_run_log: Option<HashSet<String>>,
}

impl Executor {
    pub fn new(reporter: &Reporter, settings: &Settings, dry_run: bool) -> Self {
        Self {
            reporter: reporter.clone(),
            quarantine: Quarantine::new(settings),
            detacher: Detacher::new(),
            dry_run_log: dry_run.then(HashSet::new),
        }
    }

    /// Returns whether the plan was executed. It is dropped if a file has changed since it was judged.
    ///
    /// `reason` is the label for the metrics and the journal.
    pub async fn execute(&mut self, plan: &Plan, reason: &str) -> io::Result<bool> {
        if let Some(logged) = &mut self.dry_run_log {
            let lines = dry_run_lines(plan, &self.quarantine)?;
            for line in lines.into_iter().filter(|line| logged.insert(line.clone())) {
                tracing::info!("{}", text::printable(&line));
            }
            return Ok(false);
        }
        let lock = |path| missing_is_fine(Lock::acquire(path, LOCK_TIMEOUT));
        let _lock = plan.lock.as_deref().map(lock).transpose()?;
        let Some(base) = disk::open_root(&plan.base)? else { return Ok(false) };
        // Steps in the same folder share its descriptor.
        let mut open: Option<(&Path, OwnedFd)> = None;
        for step in &plan.steps {
            let parent = durable::parent(&step.path);
            let result = async {
                let folder = match open.take().filter(|(path, _)| *path == parent) {
                    Some((_, folder)) => folder,
                    None => tree::open_folder(base.as_fd(), parent)?,
                };
                self.execute_step(plan, step, reason, open.insert((parent, folder)).1.as_fd()).await
            };
            match missing_is_fine(result.await) {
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

    /// `folder` holds the step's file. Returns false if that has changed since it was judged.
    async fn execute_step(
        &self,
        plan: &Plan,
        step: &Step,
        reason: &str,
        folder: BorrowedFd<'_>,
    ) -> io::Result<bool> {
        let path = plan.base.join(&step.path);
        let entry = Path::new(step.path.file_name().ok_or(io::ErrorKind::InvalidInput)?);
        let name = CString::new(entry.as_os_str().as_bytes())?;
        if let Change::Unlink(stamp)
        | Change::QuarantineFile { stamp, .. }
        | Change::Relink { stamp, .. } = step.change
            && disk::examine(folder, entry)?.1 != stamp
        {
            return Ok(false);
        }
        let unlink = |flags| unlinkat(folder, &name, flags);
        let (mut action, mut verb, mut place) = ("remove", "Removed", String::new());
        match &step.change {
            Change::Relink { target, .. } => {
                relink(folder, &name, target)?;
                (action, verb, place) = ("restore", "Pointed", format!(" at {}", target.display()));
            }
            Change::Detach => {
                self.detacher.detach(folder, entry).await?;
                (action, verb) = ("unmount", "Detached");
            }
            Change::QuarantineData | Change::QuarantineFile { .. } => {
                match self.quarantine.add(folder, &path, &why(plan, step)) {
                    Ok(id) => {
                        (action, verb) = ("quarantine", "Moved");
                        place = format!(" to quarantine as {id}");
                    }
                    // A full disk must not keep the kubelet down for the sake of an empty file.
                    Err(_) if step.change.is_blank_file() => unlink(AtFlags::empty())?,
                    // The caller takes "not found" to mean that the files have gone, and they have not.
                    Err(error) if disk::examine(folder, entry).is_ok() => {
                        let message = format!("the quarantine cannot take it: {error}");
                        return Err(io::Error::other(message));
                    }
                    Err(error) => return Err(error),
                }
            }
            Change::Unlink(_) => unlink(AtFlags::empty())?,
            Change::RemoveEmptyTree => tree::remove_folders_at(folder, &name)?,
            Change::DeleteTree => tree::remove_at(folder, &name)?,
            Change::Rmdir => unlink(AtFlags::REMOVEDIR)?,
        }
        if is_reported(plan, step) {
            let message = describe(plan, step, verb, &place);
            let repair = Problem::repaired(plan.code, path.display(), message);
            self.reporter.repaired(action, reason, repair);
        }
        Ok(true)
    }
}

/// What a real run would log, or the error that it would get from the quarantine.
fn dry_run_lines(plan: &Plan, quarantine: &Quarantine) -> io::Result<Vec<String>> {
    let line = |step: &Step| {
        let check_room = || quarantine.check_room_for(&plan.base.join(&step.path));
        let (verb, place) = match &step.change {
            Change::Relink { target, .. } => ("would point", format!(" at {}", target.display())),
            Change::Detach => ("would detach", String::new()),
            change if change.quarantines() => match check_room() {
                Ok(()) => ("would move", " to quarantine".into()),
                Err(_) if change.is_blank_file() => ("would remove", String::new()),
                Err(error) => return Err(error),
            },
            _ => ("would remove", String::new()),
        };
        Ok(describe(plan, step, verb, &place))
    };
    plan.steps.iter().filter(|step| is_reported(plan, step)).map(line).collect()
}

/// Replaces the link in one step, so that a power cut leaves either the old one or the new.
fn relink(folder: BorrowedFd<'_>, link: &CStr, target: &OsStr) -> io::Result<()> {
    const DRAFT: &str = ".relight-link";
    missing_is_fine(unlinkat(folder, DRAFT, AtFlags::empty()).map_err(Into::into))?;
    rustix::fs::symlinkat(target, folder, DRAFT)?;
    rustix::fs::renameat(folder, DRAFT, folder, link)?;
    Ok(rustix::fs::fsync(folder)?)
}

/// Plain removals are reported once, by the last step of their plan.
fn is_reported(plan: &Plan, step: &Step) -> bool {
    matches!(step.change, Change::Detach | Change::Relink { .. })
        || step.change.quarantines()
        || plan.steps.last() == Some(step)
}

fn why(plan: &Plan, step: &Step) -> String {
    match step.change {
        Change::QuarantineData => format!("{}, and this may be the only copy", plan.why),
        _ => plan.why.clone(),
    }
}

fn describe(plan: &Plan, step: &Step, verb: &str, place: &str) -> String {
    let path = plan.base.join(&step.path);
    format!("{verb} {}{place}, because {}.", path.display(), why(plan, step))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use clap::Parser;

    use super::*;
    use crate::cli::Cli;
    use crate::code::Code;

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
            Change::QuarantineFile { stamp, blank: true },
            Change::Relink { stamp, target: "other".into() },
        ] {
            let steps = vec![Step { path: "file".into(), change }];
            let plan = Plan::new(Code::TornKubeletState, root.path(), steps, "");
            let mut executor = Executor::new(&Reporter::default(), &cli.settings, false);
            assert!(!executor.execute(&plan, "test").await.unwrap());
            assert_eq!(fs::read_to_string(&file).unwrap(), "whole");
        }
    }
}
