//! The second half of a decision: applies all the rules and gates to all the pods.

use std::collections::BTreeMap;

use super::clock::Clock;
use super::decision::Decision;
use super::{gates, rule};
use crate::ledger::{GateState, Ledger, Restart};
use crate::look::pod::Pod;
use crate::rules::{Method, Rules};

pub struct Plan<'a> {
    /// One for each pod that matches. The gates' pods come first, and the rest in the order of the rules.
    pub decisions: Vec<Decision<'a>>,
    /// The states to record for the gates that have been needed in this boot.
    pub gates: BTreeMap<String, GateState>,
}

pub fn plan<'a>(ledger: &Ledger, rules: &'a Rules, pods: &[&'a Pod], clock: Clock) -> Plan<'a> {
    let has_gate = |rule| rules.gates.iter().any(|gate| gates::applies(ledger, gate, rule, pods));
    let gated: Vec<_> = rules.rules.iter().map(has_gate).collect();

    let mut decisions = Vec::new();
    for pod in pods.iter().filter(|pod| needs_decision(ledger, pod)) {
        let matches: Vec<_> = (rules.rules.iter().zip(&gated).enumerate())
            .filter_map(|(order, (rule, &is_gated))| {
                Some((order, rule::apply(ledger, rule, is_gated, rules.grace, pod, clock)?))
            })
            .collect();
        let is_down = matches.iter().any(|(_, it)| it.is_down && it.is_due());
        // A deletion also satisfies a rule that asks for a restart in place, so it is preferred.
        let rank = |it: &Decision<'_>| (it.verdict, !(it.is_due() && it.method == Method::Delete));
        let winner = matches.into_iter().min_by_key(|(_, decision)| rank(decision));
        decisions.extend(winner.map(|(order, it)| (order, Decision { is_down, ..it })));
    }
    decisions.sort_by_key(|(order, decision)| (*order, &decision.pod.name));
    let mut decisions = decisions.into_iter().map(|(_, decision)| decision).collect();

    let gates = rules.gates.iter().filter_map(|gate| {
        Some((gate.name.clone(), gates::apply(ledger, gate, pods, clock, &mut decisions)?))
    });
    Plan { gates: gates.collect(), decisions }
}

fn needs_decision(ledger: &Ledger, pod: &Pod) -> bool {
    let is_restarting = ledger.restarts.get(&pod.uid).is_some_and(Restart::is_in_progress);
    // A terminating pod is of interest only if the boot may have left it hanging.
    let may_hang = pod.unknown && !pod.finished && pod.rejected.is_none();
    !ledger.has_deleted(&pod.uid) && !is_restarting && (!pod.terminating || may_hang)
}
