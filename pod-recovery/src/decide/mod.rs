//! From pods, rules and the ledger to verdicts. No disk, no clock and no network is touched here.

mod gates;
pub mod guards;
pub mod in_place;
mod judge;
pub mod owners;
#[cfg(test)]
mod tests;
pub mod verify;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::judge::judge;
use crate::ledger::{BootPass, InPlace, Ledger};
use crate::look::pod::Pod;
use crate::rules::{Method, Rules, State, When};

/// How long the kubelet may take to bring the API server up to date, after a boot or an outage.
pub const CATCH_UP: Duration = Duration::from_secs(30);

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
    pub method: Method,
    /// The pod was rejected or is Unknown, so it serves nobody and loses nothing.
    pub lifeless: bool,
    pub verdict: Verdict,
    pub why: String,
}

/// Of several rules' verdicts on one pod, the least holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Restart,
    /// It needs help, and a guard keeps it.
    Stuck,
    Wait(Duration),
    /// A rule names it, and a guard keeps it.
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
    in_place::forget_old_counts(ledger, clock.now);
    let is_gated =
        |rule| rules.gates.iter().any(|gate| gates::holds_back(ledger, gate, rule, pods));
    let gated_rules: Vec<_> = rules.rules.iter().map(|rule| (rule, is_gated(rule))).collect();
    let is_in_hand = |pod: &Pod| {
        ledger.has_deleted(pod) || ledger.in_place.get(&pod.uid).is_some_and(InPlace::is_under_way)
    };
    let mut cases = Vec::new();
    // One that is being deleted needs nothing from us, unless the boot has left it hanging.
    let may_hang = |pod: &Pod| pod.unknown && !pod.finished && pod.rejected.is_none();
    for pod in pods.iter().filter(|pod| (!pod.terminating || may_hang(pod)) && !is_in_hand(pod)) {
        let all = gated_rules.iter().copied().enumerate();
        let all: Vec<_> = all
            .filter_map(|(order, rule)| Some((order, judge(ledger, rules, rule, pod, clock)?)))
            .collect();
        let lifeless =
            all.iter().any(|(_, case)| case.lifeless && case.verdict == Verdict::Restart);
        // A deletion that is due serves a rule that wants a restart in place as well.
        let is_deletion_due =
            |case: &Case<'_>| (case.verdict, case.method) == (Verdict::Restart, Method::Delete);
        let first = all.into_iter().min_by_key(|(_, case)| (case.verdict, !is_deletion_due(case)));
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

/// Keeps the boot pass open while safe mode holds one of its deletions back, so that the deletion
/// happens once the mistake is mended.
pub fn extend_pass_in_safe_mode(
    ledger: &mut Ledger,
    cases: &[Case<'_>],
    safe_mode: Option<&str>,
    now: Duration,
) {
    let mut owed =
        cases.iter().filter(|it| it.when == When::Boot && it.verdict == Verdict::Restart);
    if let Some(pass) = &mut ledger.pass
        && owed.any(|case| guards::held_by_safe_mode(case, safe_mode).is_some())
    {
        pass.extended = Some(now);
    }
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
