//! From pods, rules and the ledger to verdicts. No disk, no clock and no network is touched here.

mod gates;
pub mod owners;
#[cfg(test)]
mod tests;
pub mod verify;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::ledger::{BootPass, Ledger};
use crate::look::pod::Pod;
use crate::rules::{Rule, Rules, State, When};

/// How long the kubelet may take to bring the API server up to date, after a boot or an outage.
pub const CATCH_UP: Duration = Duration::from_secs(30);
/// The controllers that are known to replace a pod that is deleted.
const RECREATING: [&str; 4] = ["DaemonSet", "ReplicaSet", "ReplicationController", "StatefulSet"];

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    /// The uptime.
    pub now: Duration,
    /// For how long the watch has held without a break.
    pub watched: Duration,
}

impl Clock {
    /// What is left of a `period` that began at `since`. None ends on news that may be stale.
    pub fn left(self, period: Duration, since: Duration) -> Option<Duration> {
        let left = period.saturating_sub(self.now.saturating_sub(since));
        Some(left.max(period.min(CATCH_UP).saturating_sub(self.watched)))
            .filter(|left| !left.is_zero())
    }
}

#[derive(Debug)]
pub struct Case<'a> {
    pub pod: &'a Pod,
    /// The name of the rule or the gate.
    pub rule: &'a str,
    pub when: When,
    /// The pod has been dead for a while, and so loses nothing.
    pub lifeless: bool,
    pub verdict: Verdict,
    pub why: String,
}

/// Of several rules' verdicts on one pod, the least holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Restart,
    /// It needs help, and may not be deleted.
    Stuck,
    Wait(Duration),
    /// A rule names it, and it may not be deleted.
    Spare,
}

/// Takes the pods as those from before the boot. After an earlier pass, the replacements that it
/// caused stay out, so that nothing is restarted twice.
pub fn begin_pass(
    ledger: &mut Ledger,
    pods: &[&Pod],
    dead_containers: BTreeSet<String>,
    now: Duration,
) {
    let earlier = ledger.pass.take().unwrap_or_default();
    let is_replacement = |pod: &Pod| {
        let mut owners = ledger.actions.values().filter_map(|action| action.owner.as_ref());
        let is_a_sibling = ledger.owners.values().any(|rounds| rounds.known.contains(&pod.uid));
        !is_a_sibling && owners.any(|owner| pod.belongs_to(&owner.uid))
    };
    let new = pods.iter().filter(|pod| !is_replacement(pod)).map(|pod| pod.uid.clone());
    let first_list = new.chain(earlier.first_list.iter().cloned()).collect();
    ledger.pass = Some(BootPass { began: now, first_list, dead_containers, ..BootPass::default() });
}

/// Brings the ledger's timers and gates up to date, and judges each pod that a rule names.
///
/// The cases come in the order of their rules, with the gates' pods first.
pub fn assess<'a>(
    ledger: &mut Ledger,
    rules: &'a Rules,
    pods: &[&'a Pod],
    clock: Clock,
) -> Vec<Case<'a>> {
    track_states(ledger, rules, pods, clock.now);
    owners::review(ledger, pods, clock.now);
    let mut cases = Vec::new();
    // One that is being deleted needs nothing from us, unless the boot has left it hanging.
    let may_hang = |pod: &Pod| pod.unknown && !pod.finished && pod.rejected.is_none();
    for pod in
        pods.iter().filter(|pod| (!pod.terminating || may_hang(pod)) && !ledger.has_restarted(pod))
    {
        let all = rules.rules.iter().enumerate();
        let all: Vec<_> = all
            .filter_map(|(order, rule)| Some((order, judge(ledger, rules, rule, pod, clock)?)))
            .collect();
        let lifeless =
            all.iter().any(|(_, case)| case.lifeless && case.verdict == Verdict::Restart);
        let first = all.into_iter().min_by_key(|(_, case)| case.verdict);
        cases.extend(first.map(|(order, case)| (order, Case { lifeless, ..case })));
    }
    cases.sort_by_key(|(order, case)| (*order, &case.pod.name));
    let mut cases = cases.into_iter().map(|(_, case)| case).collect();
    for gate in &rules.gates {
        gates::apply(ledger, gate, pods, clock, &mut cases);
    }
    let due = cases.iter().filter(|case| case.verdict == Verdict::Restart);
    let due: BTreeSet<_> = due.map(|case| &case.pod.uid).collect();
    ledger.held.retain(|uid, _| due.contains(uid));
    cases
}

/// How long to wait for the pods that have not been heard from in this boot. A rejection can
/// reach the API server many seconds after it happened.
pub fn awaits_news(ledger: &Ledger, pods: &[&Pod], clock: Clock) -> Option<Duration> {
    let pass = ledger.open_pass()?;
    let is_silent = |pod: &&Pod| {
        pass.first_list.contains(&pod.uid) && pod.is_alive() && !ledger.has_started(pod)
    };
    clock.left(CATCH_UP, pass.began).filter(|_| pods.iter().any(is_silent))
}

fn track_states(ledger: &mut Ledger, rules: &Rules, pods: &[&Pod], now: Duration) {
    let mut earlier = std::mem::take(&mut ledger.since);
    for pod in pods.iter().filter(|pod| rules.rules.iter().any(|rule| rule.selector.matches(pod))) {
        let earlier = earlier.remove(&pod.uid).unwrap_or_default();
        let states: BTreeMap<_, _> = [State::Unknown, State::Rejected, State::NotReady]
            .into_iter()
            .filter(|state| state.holds_for(pod))
            .map(|state| (state, earlier.get(&state).copied().unwrap_or(now)))
            .collect();
        if !states.is_empty() {
            ledger.since.insert(pod.uid.clone(), states);
        }
    }
}

fn judge<'a>(
    ledger: &Ledger,
    rules: &Rules,
    rule: &'a Rule,
    pod: &'a Pod,
    clock: Clock,
) -> Option<Case<'a>> {
    if !rule.selector.matches(pod) || !rule.state.holds_for(pod) {
        return None;
    }
    let lifeless = pod.rejected.is_some() || rule.state == State::Unknown;
    let case = |verdict, why| {
        Some(Case { pod, rule: &rule.name, when: rule.when, lifeless, verdict, why })
    };
    let guard = guard(pod, rule.bare, &rule.owners)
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
    let trouble = match state {
        State::Any => "it is from before the boot".into(),
        State::Unknown => "it is Unknown".into(),
        State::NotReady => "it is not ready".into(),
        State::Rejected => {
            format!("it was rejected ({})", pod.rejected.as_deref().unwrap_or_default())
        }
    };
    match (guard, clock.left(grace, since)) {
        // A Job sees to its own failed pods.
        (Some(guard), _) if state == State::Any || pod.finished && pod.owner.is_some() => {
            case(Verdict::Spare, guard)
        }
        (_, Some(left)) => {
            case(Verdict::Wait(left), format!("{trouble}, and its grace period has not passed"))
        }
        (Some(guard), None) => case(Verdict::Stuck, format!("{trouble}, but {guard}")),
        (None, None) => case(Verdict::Restart, trouble),
    }
}

/// Why the pod must never be deleted.
fn guard(pod: &Pod, bare: bool, trusted: &[String]) -> Option<&'static str> {
    match pod.owner.as_ref().map(|owner| owner.kind.as_str()) {
        _ if pod.terminating => Some("it hangs in deletion, which is never forced"),
        _ if pod.opted_out => Some("it is annotated relight.dev/recover=false"),
        _ if pod.mirror => Some("it mirrors a static pod, which deleting does not restart"),
        _ if pod.finished => Some("it has finished"),
        None if bare => None,
        None => Some("it has no controller, so nothing would recreate it"),
        Some("Job") if pod.rejected.is_some() => None,
        Some("Job") => Some("deleting it would count against its Job's back-off limit"),
        Some(kind) if RECREATING.contains(&kind) || trusted.iter().any(|it| it == kind) => None,
        Some(_) => Some("its owner is not of a kind that is known to recreate it"),
    }
}
