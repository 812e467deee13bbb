//! A gate holds back a rule's restarts until the gate's own pods are Ready.

use super::{Decision, Inputs, Verdict, guards};
use crate::ledger::{GateState, Ledger};
use crate::look::Pod;
use crate::rules::{Allowed, Gate, Method, Rule, When};

/// Whether `rule` waits for a gate on this node. The gate's pod may be absent while it is replaced.
pub fn is_gated(ledger: &Ledger, Inputs { rules, pods, .. }: Inputs, rule: &Rule) -> bool {
    rules.gates.iter().filter(|gate| gate.before == rule.name).any(|gate| {
        let was_needed = ledger.pass.as_ref().is_some_and(|it| it.gates.contains_key(&gate.name));
        was_needed || pods.iter().any(|pod| gate.selector.matches(pod))
    })
}

/// Returns the gate's new state, or `None` if nothing has needed it in this boot.
///
/// While the gate is closed, its rule's pods are made to wait, and its own are put first in `decisions`.
pub fn apply<'a>(
    ledger: &Ledger,
    Inputs { pods, clock, .. }: Inputs<'a>,
    gate: &'a Gate,
    decisions: &mut Vec<Decision<'a>>,
) -> Option<GateState> {
    let pass = ledger.pass.as_ref()?;
    let own: Vec<_> =
        pods.iter().filter(|pod| gate.selector.matches(pod) && !pod.finished).collect();
    let mut active = own.iter().filter(|pod| pod.is_active()).peekable();
    let is_up = active.peek().is_some() && active.all(|pod| ledger.is_up(pod));
    let is_behind_gate =
        |it: &Decision<'_>| it.rule == gate.before && it.is_due() && !gate.selector.matches(it.pod);

    let closed_since = match pass.gates.get(&gate.name) {
        None if pass.ended || own.is_empty() || !decisions.iter().any(is_behind_gate) => {
            return None;
        }
        _ if is_up => return Some(GateState::Open),
        Some(GateState::TimedOut) if own.is_empty() => return Some(GateState::Open),
        Some(state @ (GateState::Open | GateState::TimedOut)) => return Some(*state),
        Some(GateState::ClosedSince(since)) => *since,
        None => clock.now,
    };
    let Some(left) = clock.left(gate.timeout, closed_since) else {
        return Some(GateState::TimedOut);
    };
    for decision in decisions.iter_mut().filter(|it| is_behind_gate(it)) {
        decision.verdict = Verdict::Wait(left);
        decision.why = format!("it waits for the gate {}", gate.name);
    }
    let from_before_boot = own.into_iter().filter(|pod| pass.first_list.contains(&pod.uid));
    for restart in from_before_boot.filter_map(|pod| restart_own_pod(ledger, gate, pod)) {
        decisions.retain(|it| it.pod.uid != restart.pod.uid);
        decisions.insert(0, restart);
    }
    Some(GateState::ClosedSince(closed_since))
}

/// A gate's pod that has not come up is restarted once, if the guards allow that.
fn restart_own_pod<'a>(ledger: &Ledger, gate: &'a Gate, pod: &'a Pod) -> Option<Decision<'a>> {
    let is_down = pod.rejected.is_some();
    let method = if is_down { Method::Delete } else { Method::InPlace };
    let was_restarted = ledger.has_deleted(&pod.uid) || ledger.restarts.contains_key(&pod.uid);
    let is_guarded = guards::forbids(method, pod, &Allowed::default()).is_some();
    if ledger.is_up(pod) || was_restarted || is_guarded {
        return None;
    }
    let Gate { name: rule, before, .. } = gate;
    let why = format!("it has not come up since the boot, and the rule {before} waits for it");
    Some(Decision { pod, rule, when: When::Boot, method, is_down, verdict: Verdict::Restart, why })
}
