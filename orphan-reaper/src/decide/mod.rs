//! Turns facts into verdicts. These are pure functions, which use no disk, clock or network.

pub mod cni;
pub mod cni_config;
pub mod orphan;
pub mod pods;
pub mod refusal;
pub mod safe_mode;
pub mod torn;

use std::path::Path;
use std::time::Duration;

use common::problem::Problem;

use crate::look::runtime::Activity;
use crate::verdict::Verdict;

/// A file that stays torn for this long is not merely between its creation and its first write.
const SETTLE_TIME: Duration = Duration::from_secs(2);
/// How often in one boot a repair is made whose damage something may cause again and again.
const MOST_REPAIRS: u64 = 5;

/// Leaves a repair to a person once it has been made too often. `earlier` counts those of this boot.
pub fn limit_repeats(path: &Path, verdict: Verdict, earlier: u64) -> Verdict {
    match verdict {
        Verdict::Clear(plan) if earlier >= MOST_REPAIRS => {
            let (path, why) = (path.display(), plan.why);
            let message = format!(
                "{path} stays, although {why}. The same repair was made {earlier} times in this boot."
            );
            let remedy = "Find what keeps damaging the file. Then repair it by hand, or reboot.";
            let problem = Problem::error(plan.code, path, message, remedy);
            Verdict::Report(problem.with_command("orphan-reaper repairs"))
        }
        other => other,
    }
}

/// Puts the verdict on a damaged file off until a writer has had time to finish. At boot there is none.
pub fn settle(verdict: Verdict, activity: &Activity, age: Duration) -> Verdict {
    let left = remaining(SETTLE_TIME, age).filter(|_| *activity != Activity::Off);
    left.map_or(verdict, |left| Verdict::Wait(left, "it may still be being written".into()))
}

/// What is left of `period`, if anything.
pub fn remaining(period: Duration, age: Duration) -> Option<Duration> {
    period.checked_sub(age).filter(|left| !left.is_zero())
}
