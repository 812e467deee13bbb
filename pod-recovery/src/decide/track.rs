//! The first half of a decision: works out how the ledger's entries have moved on since the last step.

use std::time::Duration;

use super::clock::Clock;
use super::{deletions, owners, restarts};
use crate::ledger::{Deletions, Ledger, Owners, Restarts, Timers};
use crate::look::cluster::Cluster;
use crate::look::pod::Pod;
use crate::rules::{Rules, State};

/// The new values of the ledger's fields of the same names.
pub struct Update {
    pub timers: Timers,
    pub deletions: Deletions,
    pub restarts: Restarts,
    pub owners: Owners,
    /// How long until a deadline passes.
    pub next_deadline: Option<Duration>,
}

pub fn track(
    ledger: &Ledger,
    rules: &Rules,
    pods: &[&Pod],
    cluster: &Cluster,
    deadline: Duration,
    clock: Clock,
) -> Update {
    let timers = timers(ledger, rules, pods, clock.now);
    let (deletions, deletion_due) = deletions::follow(ledger, pods, cluster, deadline, clock);
    let (restarts, restart_due) = restarts::follow(ledger, &timers, pods, deadline, clock);
    let owners = owners::review(ledger, &deletions, pods, clock.now);
    let next_deadline = deletion_due.into_iter().chain(restart_due).min();
    Update { timers, deletions, restarts, owners, next_deadline }
}

/// Starts a timer for each bad state that a selected pod has entered, and drops those that it has left.
fn timers(ledger: &Ledger, rules: &Rules, pods: &[&Pod], now: Duration) -> Timers {
    let mut timers = Timers::new();
    for pod in pods.iter().filter(|pod| rules.rules.iter().any(|rule| rule.selector.matches(pod))) {
        let states = [State::Unknown, State::Rejected, State::NotReady];
        for state in states.into_iter().filter(|state| state.matches(pod)) {
            let since = ledger.timers.get(&pod.uid).and_then(|running| running.get(&state));
            timers.entry(pod.uid.clone()).or_default().insert(state, since.copied().unwrap_or(now));
        }
    }
    timers
}
