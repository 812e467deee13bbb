//! Restricts verdicts while a settings file has a mistake.
//!
//! The line that could not be read may have set a longer grace period or another folder. So torn
//! files, which keep the node down, still go to quarantine, and everything else waits.

use std::path::Path;

use common::problem::Problem;

use crate::code::Code;
use crate::verdict::{Change, Verdict};

pub fn restrict(path: &Path, verdict: Verdict) -> Verdict {
    let Verdict::Clear(mut plan) = verdict else { return verdict };
    if matches!(
        plan.code,
        Code::OrphanedPodFolder | Code::StaleCniFile | Code::UnfinishedCheckpoint
    ) {
        plan.steps.clear();
    }
    // A torn file is moved to quarantine instead of unlinked, and the folder around it stays.
    plan.steps.retain_mut(|step| match step.change {
        Change::Unlink(stamp) => {
            step.change = Change::QuarantineFile { stamp, blank: stamp.size == 0 };
            true
        }
        Change::QuarantineFile { .. } | Change::QuarantineData | Change::Relink { .. } => true,
        Change::Detach | Change::RemoveEmptyTree | Change::DeleteTree | Change::Rmdir => false,
    });
    if !plan.steps.is_empty() {
        return Verdict::Clear(plan);
    }
    let message = format!("{} stays for now, although {}.", path.display(), plan.why);
    let remedy = "Correct the mistake in the settings, and it is cleared.";
    Verdict::Report(Problem::warning(Code::CleanupOnHold, path.display(), message, remedy))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::FileStamp;
    use crate::verdict::{Plan, Step};

    fn clear(changes: impl IntoIterator<Item = Change>) -> Verdict {
        let steps = changes.into_iter().map(|change| Step { path: "a".into(), change }).collect();
        Verdict::Clear(Plan::new(Code::TornCniFile, Path::new("root"), steps, ""))
    }

    #[test]
    fn a_torn_file_is_set_aside_and_nothing_is_deleted() {
        let (path, stamp) = (Path::new("root/a"), FileStamp::example());
        let set_aside = clear([Change::QuarantineFile { stamp, blank: false }]);
        assert_eq!(
            restrict(path, clear([Change::Unlink(stamp), Change::RemoveEmptyTree])),
            set_aside
        );
        for change in [Change::RemoveEmptyTree, Change::DeleteTree, Change::Rmdir, Change::Detach] {
            assert!(matches!(restrict(path, clear([change])), Verdict::Report(_)));
        }
        for code in [Code::OrphanedPodFolder, Code::StaleCniFile, Code::UnfinishedCheckpoint] {
            let steps =
                [Change::QuarantineData, Change::Unlink(stamp)].map(|it| Step::new(path, it));
            let verdict = Verdict::Clear(Plan::new(code, Path::new("root"), steps.into(), ""));
            assert!(matches!(restrict(path, verdict), Verdict::Report(_)));
        }
    }
}
