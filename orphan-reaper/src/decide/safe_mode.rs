//! What is left of a verdict while a settings file has a mistake.
//!
//! The line that could not be read may have set a longer grace period or another folder. So torn
//! files, which keep the node down, still go to quarantine, and all else waits.

use crate::verdict::{Change, Plan, Problem, Step, Verdict};

/// For an orphaned folder or a stale file, which can wait.
pub fn hold(verdict: Verdict) -> Verdict {
    match verdict {
        Verdict::Clear(plan) => held(&plan),
        other => other,
    }
}

/// For a torn file: it is moved and not unlinked, and the folder around it stays.
pub fn keep_originals(verdict: Verdict) -> Verdict {
    let Verdict::Clear(mut plan) = verdict else { return verdict };
    let harmless = |Step { path, change }| {
        let change = match change {
            Change::Unlink(stamp) => Change::SetAside { stamp, blank: stamp.size == 0 },
            Change::SetAside { .. } | Change::Rescue | Change::Relink { .. } => change,
            Change::Detach | Change::Prune | Change::Delete | Change::Rmdir => return None,
        };
        Some(Step { path, change })
    };
    plan.steps = std::mem::take(&mut plan.steps).into_iter().filter_map(harmless).collect();
    if plan.steps.is_empty() { held(&plan) } else { Verdict::Clear(plan) }
}

fn held(plan: &Plan) -> Verdict {
    Verdict::Warn(Problem::new(&plan.why, "it stays until the mistake in the settings is mended"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::Stamp;

    fn clear(changes: impl IntoIterator<Item = Change>) -> Verdict {
        let steps = changes.into_iter().map(|change| Step { path: "a".into(), change }).collect();
        Verdict::Clear(Plan { base: "root".into(), lock: None, steps, why: String::new() })
    }

    #[test]
    fn a_torn_file_is_set_aside_and_nothing_is_deleted() {
        let stamp = Stamp::example();
        let set_aside = clear([Change::SetAside { stamp, blank: false }]);
        assert_eq!(keep_originals(clear([Change::Unlink(stamp), Change::Prune])), set_aside);
        for change in [Change::Prune, Change::Delete, Change::Rmdir, Change::Detach] {
            assert!(matches!(keep_originals(clear([change])), Verdict::Warn(_)));
        }
        assert!(matches!(hold(clear([Change::Rescue, Change::Rmdir])), Verdict::Warn(_)));
    }
}
