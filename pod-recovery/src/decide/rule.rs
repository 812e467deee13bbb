//! Applies one rule to one pod: whether to restart it, how, and when.

use std::time::Duration;

use super::{Decision, Inputs, Verdict, gates, guards, owners, restarts};
use crate::ledger::{Ledger, Phase};
use crate::look::Pod;
use crate::rules::{Method, Rule, State, When};

/// Returns `None` if the rule does not match the pod, or has finished with it.
pub fn apply<'a>(
    ledger: &Ledger,
    inputs: Inputs,
    rule: &'a Rule,
    pod: &'a Pod,
) -> Option<Decision<'a>> {
    if !rule.selector.matches(pod) || !rule.state.matches(pod) {
        return None;
    }
    let last_restart = ledger.restarts.get(&pod.uid);
    let restarts_failed = last_restart.is_some_and(restarts::has_not_helped);
    // The kubelet hands out devices at admission, and a restart in place keeps the same ones.
    let needs_new_devices = pod.has_devices && gates::is_gated(ledger, inputs, rule);
    let is_better_deleted = needs_new_devices || restarts_failed && rule.escalates(pod);
    // A replacement has to get past webhooks, quotas and the scheduler, so a pod is deleted only if a
    // restart in place cannot work.
    let may_be_deleted = guards::forbids(Method::Delete, pod, &rule.allowed).is_none();
    let needs_deletion = pod.rejected.is_some() || is_better_deleted && may_be_deleted;
    let method = if needs_deletion { Method::Delete } else { rule.method };

    // A restart in place is not repeated after it has failed, and a boot rule makes only one.
    let was_final =
        last_restart.is_some_and(|it| it.phase == Phase::Failed || rule.when == When::Boot);
    if method == Method::InPlace && was_final {
        return None;
    }
    let matched = Match { ledger, inputs, rule, pod, method, restarts_failed };
    let (verdict, why) = match rule.when {
        When::Boot => matched.boot_verdict()?,
        When::Always => matched.verdict()?,
    };
    let is_down = pod.rejected.is_some() || rule.state == State::Unknown;
    Some(Decision { pod, rule: &rule.name, when: rule.when, method, is_down, verdict, why })
}

/// A pod with a rule that matches it. Each verdict comes with its reason, in words for the operator.
struct Match<'a> {
    ledger: &'a Ledger,
    inputs: Inputs<'a>,
    rule: &'a Rule,
    pod: &'a Pod,
    method: Method,
    restarts_failed: bool,
}

impl Match<'_> {
    /// A boot rule acts only on pods from before the boot, and only during the boot pass.
    fn boot_verdict(&self) -> Option<(Verdict, String)> {
        let Some(pass) = &self.ledger.pass else {
            let why = "pod-recovery first started long after this boot (see --boot-pass)";
            return Some((Verdict::Spare, why.into()));
        };
        if let Some(why) = pass.missed.get(&self.pod.uid) {
            let why = format!("the boot pass ended without its restart: {why}");
            return Some((Verdict::Stuck, why));
        }
        // A guarded pod is still reported after the pass, so that `status` says why it was left alone.
        let is_of_interest = !pass.ended || self.guard().is_some();
        self.verdict().filter(|_| pass.first_list.contains(&self.pod.uid) && is_of_interest)
    }

    fn verdict(&self) -> Option<(Verdict, String)> {
        match self.guard() {
            Some(guard) => self.verdict_if_guarded(guard),
            None => self.verdict_if_allowed(),
        }
    }

    /// Why the pod must not be restarted by this method.
    fn guard(&self) -> Option<String> {
        let is_futile = self.method == Method::InPlace && self.restarts_failed;
        guards::forbids(self.method, self.pod, &self.rule.allowed)
            .or(is_futile.then_some("restarts in place do not help"))
            .map(String::from)
            .or_else(|| owners::has_given_up(self.ledger, self.pod))
    }

    fn verdict_if_allowed(&self) -> Option<(Verdict, String)> {
        let (state, symptom) = (self.rule.state, self.symptom(self.rule.state));
        let since = self.since(state)?;
        if let Some(left) = self.inputs.clock.left(self.rule.grace, since) {
            return Some(in_grace_period(&symptom, left));
        }
        // Before the pod's first start in this boot, a restart in place would restart nothing.
        if state == State::Any
            && self.method == Method::InPlace
            && !self.ledger.has_started(self.pod)
            && let Some(left) = self.inputs.clock.left(self.inputs.rules.grace, since)
        {
            return Some((Verdict::Wait(left), format!("{symptom}, and has not started yet")));
        }
        Some((Verdict::Restart, symptom))
    }

    /// A guarded pod is stuck if it stays in a bad state for the grace period. Otherwise it is spared.
    fn verdict_if_guarded(&self, guard: String) -> Option<(Verdict, String)> {
        let pod = self.pod;
        let (state, grace) = match self.rule.state {
            State::Any if pod.unknown && !pod.finished => (State::Unknown, self.inputs.rules.grace),
            State::Any => return Some((Verdict::Spare, guard)),
            // An owner such as a Job deals with its own finished pods.
            _ if pod.finished && pod.owner.is_some() => return Some((Verdict::Spare, guard)),
            state => (state, self.rule.grace),
        };
        let symptom = self.symptom(state);
        Some(match self.inputs.clock.left(grace, self.since(state)?) {
            Some(left) => in_grace_period(&symptom, left),
            None => (Verdict::Stuck, format!("{symptom}, but {guard}")),
        })
    }

    /// When the grace period for `state` began. It begins again after a restart that has succeeded.
    fn since(&self, state: State) -> Option<Duration> {
        if state == State::Any {
            return Some(self.ledger.pass.as_ref()?.began);
        }
        let entered = *self.ledger.timers.get(&self.pod.uid)?.get(&state)?;
        let restart = self.ledger.restarts.get(&self.pod.uid);
        let recovered = restart.filter(|it| it.phase == Phase::Recovered).map(|it| it.since);
        Some(entered.max(recovered.unwrap_or_default()))
    }

    fn symptom(&self, state: State) -> String {
        let reason = self.pod.rejected.as_deref().unwrap_or_default();
        let mut symptom = match state {
            State::Any => "it is from before the boot".into(),
            State::Unknown => "it is Unknown".into(),
            State::NotReady => "it is not ready".into(),
            State::Rejected => format!("it was rejected ({reason})"),
        };
        if self.restarts_failed && self.method == Method::Delete {
            symptom += ", and a restart in place did not help";
        }
        symptom
    }
}

fn in_grace_period(symptom: &str, left: Duration) -> (Verdict, String) {
    (Verdict::Wait(left), format!("{symptom}, and its grace period has not passed"))
}
