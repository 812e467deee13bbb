//! From facts to verdicts. These are pure functions: no disk, no clock and no network.

pub mod cni;
pub mod credential;
pub mod pods;
pub mod safe_mode;
pub mod torn;

use std::time::Duration;

use crate::look::runtime::Activity;

/// A file that stays torn for this long is not merely between its creation and its first write.
const SETTLE: Duration = Duration::from_secs(2);

/// How much longer a writer may be about to finish something. At boot there is no writer.
fn unsettled(activity: &Activity, age: Duration) -> Option<Duration> {
    remaining(SETTLE, age).filter(|_| *activity != Activity::Off)
}

/// What is left of `period`, if anything.
pub fn remaining(period: Duration, age: Duration) -> Option<Duration> {
    period.checked_sub(age).filter(|left| !left.is_zero())
}
