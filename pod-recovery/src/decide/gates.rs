//! A gate holds a rule's pods back until its own pods are up.

use super::guards::forbids;
use super::{Case, Clock, Verdict};
use crate::ledger::{GateState, Ledger};
use crate::look::pod::Pod;
use crate::rules::{Allowed, Gate, Method, Rule, When};

/// Whether `rule` waits for the gate on this node. The gate's pod may be gone for the moment.
pub fn holds_back(ledger: &Ledger, gate: &Gate, rule: &Rule, pods: &[&Pod]) -> bool {
    let has_closed = ledger.pass.as_ref().is_some_and(|pass| pass.gates.contains_key(&gate.name));
    gate.before == rule.name && (has_closed || pods.iter().any(|pod| gate.selector.matches(pod)))
}

pub fn apply<'a>(
    ledger: &mut Ledger,
    gate: &'a Gate,
    pods: &[&'a Pod],
    clock: Clock,
    cases: &mut Vec<Case<'a>>,
) {
    let Some(pass) = &ledger.pass else { return };
    let own: Vec<_> =
        pods.iter().filter(|pod| gate.selector.matches(pod) && !pod.finished).collect();
    let mut alive = own.iter().filter(|pod| pod.is_alive()).peekable();
    let is_up = alive.peek().is_some() && alive.all(|pod| ledger.is_up(pod));
    let is_behind = |case: &Case<'_>| {
        case.rule == gate.before
            && case.verdict == Verdict::Restart
            && !gate.selector.matches(case.pod)
    };

    let state = match pass.gates.get(&gate.name) {
        None if pass.ended || own.is_empty() || !cases.iter().any(is_behind) => return,
        _ if is_up => GateState::Open,
        Some(GateState::TimedOut) if own.is_empty() => GateState::Open,
        None => GateState::ClosedSince(clock.now),
        Some(state) => *state,
    };
    let left = match state {
        GateState::ClosedSince(since) => clock.left(gate.timeout, since),
        GateState::Open | GateState::TimedOut => None,
    };
    if let Some(left) = left {
        for case in cases.iter_mut().filter(|case| is_behind(case)) {
            (case.verdict, case.why) =
                (Verdict::Wait(left), format!("it waits for the gate {}", gate.name));
        }
        let method =
            |pod: &Pod| if pod.rejected.is_some() { Method::Delete } else { Method::InPlace };
        let is_owed = |pod: &Pod| {
            pass.first_list.contains(&pod.uid)
                && !(pod.terminating || ledger.is_up(pod) || ledger.has_deleted(pod))
                && !ledger.in_place.contains_key(&pod.uid)
                && forbids(method(pod), pod, &Allowed::default()).is_none()
        };
        for pod in own.into_iter().filter(|pod| is_owed(pod)) {
            let why = format!(
                "it has not come up in this boot, and the rule {} waits for it",
                gate.before
            );
            let lifeless = pod.rejected.is_some();
            cases.retain(|case| case.pod.uid != pod.uid);
            cases.insert(
                0,
                Case {
                    pod,
                    rule: &gate.name,
                    when: When::Boot,
                    method: method(pod),
                    lifeless,
                    verdict: Verdict::Restart,
                    why,
                },
            );
        }
    }
    let has_timed_out = matches!(state, GateState::ClosedSince(_)) && left.is_none();
    if let Some(pass) = &mut ledger.pass {
        pass.gates
            .insert(gate.name.clone(), if has_timed_out { GateState::TimedOut } else { state });
    }
}
