//! What the decisions are made from, besides the ledger.

use std::time::Duration;

use crate::look::Pod;
use crate::rules::Rules;

/// How long the kubelet may take to bring the API server up to date, after a boot or an outage.
pub const CATCH_UP: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    pub rules: &'a Rules,
    pub pods: &'a [&'a Pod],
    /// How long a restarted pod, or a deleted pod's replacement, may take to be Ready.
    pub deadline: Duration,
    pub clock: Clock,
    pub has_disk_pressure: bool,
}

/// The time, as the decisions see it.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    /// The uptime.
    pub now: Duration,
    /// How long the watch on the pods has run without a break.
    pub watched: Duration,
}

impl Clock {
    /// A clock that does not wait for the kubelet to catch up.
    pub fn at(now: Duration) -> Self {
        Self { now, watched: Duration::MAX }
    }

    /// What is left of a `period` that began at `since`, or `None` if it is over.
    ///
    /// The statuses may be stale when a watch begins, so no period ends until they have caught up.
    pub fn left(self, period: Duration, since: Duration) -> Option<Duration> {
        let left = period.saturating_sub(self.now.saturating_sub(since));
        let until_caught_up = period.min(CATCH_UP).saturating_sub(self.watched);
        Some(left.max(until_caught_up)).filter(|left| !left.is_zero())
    }
}
