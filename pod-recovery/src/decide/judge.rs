//! One rule's verdict on one pod, and the choice between a restart in place and a deletion.

use super::guards::forbids;
use super::{Case, Clock, Verdict, in_place, owners};
use crate::ledger::{Ledger, Phase};
use crate::look::pod::Pod;
use crate::rules::{Method, Rule, Rules, State, When};

/// `is_gated` says that the rule waits for a gate that has pods on this node.
pub fn judge<'a>(
    ledger: &Ledger,
    rules: &Rules,
    (rule, is_gated): (&'a Rule, bool),
    pod: &'a Pod,
    clock: Clock,
) -> Option<Case<'a>> {
    if !rule.selector.matches(pod) || !rule.state.holds_for(pod) {
        return None;
    }
    let earlier = ledger.in_place.get(&pod.uid);
    let was_in_vain = earlier.is_some_and(in_place::has_not_helped);
    let method = choose(rule, is_gated, pod, was_in_vain);
    // A restart in place is not repeated if it has failed, and a boot rule gets only one.
    let has_had_its_turn = |phase| phase == Phase::Failed || rule.when == When::Boot;
    if method == Method::InPlace && earlier.is_some_and(|it| has_had_its_turn(it.phase)) {
        return None;
    }

    let lifeless = pod.rejected.is_some() || rule.state == State::Unknown;
    let case = |verdict, why| {
        Some(Case { pod, rule: &rule.name, when: rule.when, method, lifeless, verdict, why })
    };
    let guard = forbids(method, pod, &rule.allowed)
        .or((method == Method::InPlace && was_in_vain).then_some("restarts in place do not help"))
        .map(String::from)
        .or_else(|| owners::given_up(ledger, pod));
    if rule.when == When::Boot {
        let Some(pass) = &ledger.pass else {
            return case(
                Verdict::Spare,
                "pod-recovery first started long after this boot (see --boot-pass)".into(),
            );
        };
        match pass.missed.get(&pod.uid) {
            Some(why) => {
                return case(
                    Verdict::Stuck,
                    format!("the boot pass ended without its restart: {why}"),
                );
            }
            None if !pass.first_list.contains(&pod.uid) || pass.ended && guard.is_none() => {
                return None;
            }
            None => {}
        }
    }

    // A pod that is only owed a restart is not stuck, unless it is Unknown as well.
    let (state, grace) = match (rule.state, &guard) {
        (State::Any, Some(_)) if pod.unknown && !pod.finished => (State::Unknown, rules.grace),
        _ => (rule.state, rule.grace),
    };
    let since = match state {
        State::Any => ledger.pass.as_ref()?.began,
        state => *ledger.since.get(&pod.uid)?.get(&state)?,
    };
    // A state that outlasts a successful restart gets a new grace period.
    let recovered = earlier.filter(|it| it.phase == Phase::Recovered && state != State::Any);
    let since = recovered.map_or(since, |it| since.max(it.since));
    let mut trouble = match state {
        State::Any => "it is from before the boot".into(),
        State::Unknown => "it is Unknown".into(),
        State::NotReady => "it is not ready".into(),
        State::Rejected => {
            format!("it was rejected ({})", pod.rejected.as_deref().unwrap_or_default())
        }
    };
    if was_in_vain && method == Method::Delete {
        trouble += ", and a restart in place did not help";
    }
    // Before its first start in this boot, a restart in place would restart nothing.
    let first_start = clock
        .left(rules.grace, since)
        .filter(|_| state == State::Any && method == Method::InPlace && !ledger.has_started(pod));
    match (guard, clock.left(grace, since), first_start) {
        // A Job sees to its own failed pods.
        (Some(guard), ..) if state == State::Any || pod.finished && pod.owner.is_some() => {
            case(Verdict::Spare, guard)
        }
        (_, Some(left), _) => {
            case(Verdict::Wait(left), format!("{trouble}, and its grace period has not passed"))
        }
        (Some(guard), ..) => case(Verdict::Stuck, format!("{trouble}, but {guard}")),
        (_, _, Some(left)) => {
            case(Verdict::Wait(left), format!("{trouble}, and has not started in this one yet"))
        }
        (None, None, None) => case(Verdict::Restart, trouble),
    }
}

/// A replacement has to get past webhooks, quotas and the scheduler, so a pod is deleted only if
/// nothing less will do.
fn choose(rule: &Rule, is_gated: bool, pod: &Pod, was_in_vain: bool) -> Method {
    // The kubelet hands out devices at admission, and a restart in place keeps the same ones.
    let needs_new_devices = is_gated && pod.has_devices;
    let is_better_deleted = needs_new_devices || was_in_vain && rule.escalates(pod);
    let may_be_deleted = forbids(Method::Delete, pod, &rule.allowed).is_none();
    if pod.rejected.is_some() || is_better_deleted && may_be_deleted {
        Method::Delete
    } else {
        rule.method
    }
}
