//! Applies all the rules and gates to all the pods.

use super::{Decision, Inputs, gates, rule};
use crate::ledger::{Gates, Ledger, Restart};
use crate::look::Pod;
use crate::rules::Method;

/// Returns a decision for each pod that matches, and the states of the gates that have been needed.
///
/// The gates' pods come first, and the rest in the order of the rules.
pub fn plan<'a>(ledger: &Ledger, inputs: Inputs<'a>) -> (Vec<Decision<'a>>, Gates) {
    let mut decisions = Vec::new();
    for pod in inputs.pods.iter().filter(|pod| needs_decision(ledger, pod)) {
        let matches: Vec<_> = (inputs.rules.rules.iter().enumerate())
            .filter_map(|(order, rule)| Some((order, rule::apply(ledger, inputs, rule, pod)?)))
            .collect();
        let is_down = matches.iter().any(|(_, it)| it.is_down && it.is_due());
        // A deletion also satisfies a rule that asks for a restart in place, so it is preferred.
        let rank = |it: &Decision<'_>| (it.verdict, !(it.is_due() && it.method == Method::Delete));
        let winner = matches.into_iter().min_by_key(|(_, decision)| rank(decision));
        decisions.extend(winner.map(|(order, it)| (order, Decision { is_down, ..it })));
    }
    decisions.sort_by_key(|(order, decision)| (*order, &decision.pod.name));
    let mut decisions = decisions.into_iter().map(|(_, decision)| decision).collect();

    let gates = inputs.rules.gates.iter().filter_map(|gate| {
        Some((gate.name.clone(), gates::apply(ledger, inputs, gate, &mut decisions)?))
    });
    let gates = gates.collect();
    (decisions, gates)
}

fn needs_decision(ledger: &Ledger, pod: &Pod) -> bool {
    let is_restarting = ledger.restarts.get(&pod.uid).is_some_and(Restart::is_in_progress);
    // A terminating pod is of interest only if the boot may have left it hanging.
    let may_hang = pod.unknown && !pod.finished && pod.rejected.is_none();
    !ledger.has_deleted(&pod.uid) && !is_restarting && (!pod.terminating || may_hang)
}
