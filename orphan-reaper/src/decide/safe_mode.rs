//! Restricts verdicts while a settings file has a mistake.
//!
//! The line that could not be read may have set a longer grace period or another folder. So torn
//! files, which keep the node down, still go to quarantine, and everything else waits.

use std::path::Path;

use common::problem::Problem;

use crate::code::Code;
use crate::verdict::{Change, Plan, Step, Verdict};

/// Postpones the clearing of an orphaned folder or a stale file.
pub fn hold(path: &Path, verdict: Verdict) -> Verdict {
    match verdict {
        Verdict::Clear(plan) => on_hold(path, &plan),
        other => other,
    }
}

/// Has a torn file moved to quarantine instead of unlinked, and keeps the folder around it.
pub fn keep_originals(path: &Path, verdict: Verdict) -> Verdict {
    let Verdict::Clear(mut plan) = verdict else { return verdict };
    let harmless = |Step { path, change }| {
        let change = match change {
            Change::Unlink(stamp) => Change::QuarantineFile { stamp, blank: stamp.size == 0 },
            Change::QuarantineFile { .. } | Change::QuarantineData | Change::Relink { .. } => {
                change
            }
            Change::Detach | Change::RemoveEmptyTree | Change::DeleteTree | Change::Rmdir => {
                return None;
            }
        };
        Some(Step { path, change })
    };
    plan.steps = std::mem::take(&mut plan.steps).into_iter().filter_map(harmless).collect();
    if plan.steps.is_empty() { on_hold(path, &plan) } else { Verdict::Clear(plan) }
}

fn on_hold(path: &Path, plan: &Plan) -> Verdict {
    let path = path.display();
    let message = format!("{path} stays for now, although {}.", plan.why);
    let remedy = "Correct the mistake in the settings, and it is cleared.";
    Verdict::Report(Problem::warning(Code::CleanupOnHold, path, message, remedy))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::FileStamp;

    fn clear(changes: impl IntoIterator<Item = Change>) -> Verdict {
        let steps = changes.into_iter().map(|change| Step { path: "a".into(), change }).collect();
        Verdict::Clear(Plan::new(Code::TornCniFile, Path::new("root"), steps, ""))
    }

    #[test]
    fn a_torn_file_is_set_aside_and_nothing_is_deleted() {
        let (path, stamp) = (Path::new("root/a"), FileStamp::example());
        let set_aside = clear([Change::QuarantineFile { stamp, blank: false }]);
        assert_eq!(
            keep_originals(path, clear([Change::Unlink(stamp), Change::RemoveEmptyTree])),
            set_aside
        );
        for change in [Change::RemoveEmptyTree, Change::DeleteTree, Change::Rmdir, Change::Detach] {
            assert!(matches!(keep_originals(path, clear([change])), Verdict::Report(_)));
        }
        assert!(matches!(
            hold(path, clear([Change::QuarantineData, Change::Rmdir])),
            Verdict::Report(_)
        ));
    }
}
