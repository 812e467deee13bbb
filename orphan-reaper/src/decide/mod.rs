//! Turns facts into verdicts. These are pure functions, which use no disk, clock or network.

pub mod cni;
pub mod orphan;
pub mod pods;
pub mod safe_mode;
pub mod torn;

use std::time::Duration;

use crate::look::runtime::Activity;
use crate::verdict::Verdict;

/// A file that stays torn for this long is not merely between its creation and its first write.
const SETTLE_TIME: Duration = Duration::from_secs(2);

/// Puts the verdict on a damaged file off until a writer has had time to finish. At boot there is none.
pub fn settle(verdict: Verdict, activity: &Activity, age: Duration) -> Verdict {
    let left = remaining(SETTLE_TIME, age).filter(|_| *activity != Activity::Off);
    left.map_or(verdict, |left| Verdict::Wait(left, "it may still be being written".into()))
}

/// What is left of `period`, if anything.
pub fn remaining(period: Duration, age: Duration) -> Option<Duration> {
    period.checked_sub(age).filter(|left| !left.is_zero())
}
