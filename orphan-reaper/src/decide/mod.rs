//! Turns facts into verdicts. These are pure functions, which use no disk, clock or network.

pub mod cni;
pub mod credential;
pub mod orphan;
pub mod pods;
pub mod safe_mode;
pub mod torn;

use std::time::Duration;

use crate::look::runtime::Activity;

/// A file that stays torn for this long is not merely between its creation and its first write.
const SETTLE_TIME: Duration = Duration::from_secs(2);

/// How much longer to wait for a writer to finish the file. At boot there is no writer.
fn settle_time_left(activity: &Activity, age: Duration) -> Option<Duration> {
    remaining(SETTLE_TIME, age).filter(|_| *activity != Activity::Off)
}

/// What is left of `period`, if anything.
pub fn remaining(period: Duration, age: Duration) -> Option<Duration> {
    period.checked_sub(age).filter(|left| !left.is_zero())
}
