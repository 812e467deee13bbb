//! Times how long each pod that a rule selects has been in a bad state.

use super::Inputs;
use crate::ledger::{Ledger, Timers};
use crate::rules::State;

/// Starts a timer for each bad state that a pod has entered, and drops those that it has left.
pub fn follow(ledger: &Ledger, Inputs { rules, pods, clock, .. }: Inputs) -> Timers {
    let mut timers = Timers::new();
    for pod in pods.iter().filter(|pod| rules.rules.iter().any(|rule| rule.selector.matches(pod))) {
        let states = [State::Unknown, State::Rejected, State::NotReady];
        for state in states.into_iter().filter(|state| state.matches(pod)) {
            let since = ledger.timers.get(&pod.uid).and_then(|running| running.get(&state));
            timers.entry(pod.uid.clone()).or_default().insert(state, *since.unwrap_or(&clock.now));
        }
    }
    timers
}
