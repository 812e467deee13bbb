//! One row for each pod that was restarted in this boot, or that a rule matches now.

use std::collections::{BTreeMap, HashMap};

use common::problem::Problem;
use common::report::Row;
use common::text;
use serde::Serialize;

use super::problems;
use crate::decide::{Decision, Verdict};
use crate::ledger::{Deletion, DeletionState, GateState, Ledger, Phase, Restart};
use crate::look::{Pod, PodName};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PodState {
    Recovered,
    Deleted,
    Restarting,
    Pending,
    Waiting,
    Spared,
    Held,
    Stuck,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct PodRow {
    #[serde(flatten)]
    pub pod: PodName,
    pub uid: String,
    pub rule: String,
    pub state: PodState,
    pub reason: String,
    #[serde(skip)]
    pub problem: Option<Problem>,
}

impl Row for PodRow {
    const HEADER: &[&str] = &["NAMESPACE", "POD", "RULE", "STATE", "REASON"];

    fn cells(&self) -> Vec<String> {
        let Self { pod, rule, state, reason, .. } = self;
        [&pod.namespace, &pod.name, rule, &state.to_string(), reason].map(String::clone).into()
    }
}

#[derive(Debug)]
pub struct Overview {
    /// What has been done comes first, in the order in which it was done.
    pub rows: Vec<PodRow>,
    timed_out_gates: Vec<String>,
    /// One for each pod that has not come back, and has no restart to come and no other problem.
    not_back: Vec<Problem>,
    restarted: usize,
}

impl Overview {
    /// `node` is this node's name, for the commands in the problems.
    pub fn new(node: &str, ledger: &Ledger, pods: &[&Pod], decisions: &[Decision<'_>]) -> Self {
        use PodState::{Pending, Restarting, Waiting};
        let causes = pods.iter().filter_map(|it| Some((&it.uid, it.why_down.as_deref()?)));
        let causes: HashMap<_, _> = causes.collect();
        let restarts = ledger
            .restarts
            .iter()
            .map(|(uid, it)| (uid, (it.since, restart_row(uid, it, causes.get(uid).copied()))));
        let mut done: BTreeMap<_, _> = restarts.collect();
        let mut from_earlier_boots = 0;
        for (uid, deletion) in ledger.deletions.iter().filter(|(_, it)| it.confirmed) {
            if !deletion.is_from_earlier_boot || deletion.awaits_replacement() {
                from_earlier_boots += usize::from(deletion.is_from_earlier_boot);
                done.insert(uid, (deletion.at, deletion_row(uid, deletion)));
            }
        }
        let restarted = done.len() - from_earlier_boots;

        // A pod has only one row. A decision replaces what was done before, but must not hide a failure.
        let mut open = Vec::new();
        for decision in decisions.iter().filter(|it| !ledger.has_deleted(&it.pod.uid)) {
            let row = decision_row(node, ledger, decision);
            match (done.get(&row.uid).map(|(_, earlier)| earlier.state), row.state) {
                (Some(Restarting), _) => {}
                (Some(PodState::Failed), Waiting | PodState::Spared) => {}
                _ => {
                    done.remove(&row.uid);
                    open.push(row);
                }
            }
        }
        let mut done: Vec<_> = done.into_values().collect();
        done.sort_by_key(|(at, _)| *at);
        let gates = ledger.pass.iter().flat_map(|pass| &pass.gates);
        let timed_out = gates.filter(|(_, state)| **state == GateState::TimedOut);
        let rows: Vec<_> = done.into_iter().map(|(_, row)| row).chain(open).collect();
        let is_in_hand = |uid: &str| {
            let is_open = |it: &PodRow| matches!(it.state, Restarting | Pending | Waiting);
            let is_replacement = |it: &Deletion| {
                it.awaits_replacement() && it.replacement.as_ref().is_some_and(|it| it.uid == uid)
            };
            rows.iter().any(|it| it.uid == uid && (it.problem.is_some() || is_open(it)))
                || ledger.deletions.values().any(is_replacement)
        };
        let after_boot = ledger.pass.iter().flat_map(|it| &it.awaited);
        let after_pressure = ledger.pressure.iter().flat_map(|it| &it.awaited);
        let awaited = after_boot
            .map(|it| (it, "the boot"))
            .chain(after_pressure.map(|it| (it, "the node's disk pressure")));
        let not_back = awaited.filter(|((uid, it), _)| it.is_overdue && !is_in_hand(uid));
        Self {
            not_back: not_back
                .map(|((uid, it), since)| {
                    problems::not_back(&it.pod, since, causes.get(uid).copied())
                })
                .collect(),
            rows,
            timed_out_gates: timed_out.map(|(name, _)| name.clone()).collect(),
            restarted,
        }
    }

    pub fn has(&self, states: &[PodState]) -> bool {
        self.rows.iter().any(|row| states.contains(&row.state))
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let gates = self.timed_out_gates.iter().map(|gate| problems::gate_timed_out(gate));
        let of_rows = self.rows.iter().filter_map(|row| row.problem.clone());
        gates.chain(of_rows).chain(self.not_back.iter().cloned())
    }

    /// Such as "3 pods restarted in this boot (3 recovered, 5 spared)".
    pub fn summary(&self) -> String {
        let mut counts = BTreeMap::new();
        for row in &self.rows {
            *counts.entry(row.state).or_insert(0_usize) += 1;
        }
        let mut details: Vec<_> = counts.iter().map(|(state, n)| format!("{n} {state}")).collect();
        if let pods @ 1.. = self.not_back.len() {
            details.push(format!("{pods} not back"));
        }
        if let gates @ 1.. = self.timed_out_gates.len() {
            details.push(format!("{} timed out", text::count(gates, "gate")));
        }
        let start = format!("{} restarted in this boot", text::count(self.restarted, "pod"));
        if details.is_empty() { start } else { format!("{start} ({})", details.join(", ")) }
    }
}

fn restart_row(uid: &str, restart: &Restart, cause: Option<&str>) -> PodRow {
    let Restart { pod, rule, why, phase, error, .. } = restart;
    let (state, result) = match (phase, error) {
        (Phase::Stopping, _) => (PodState::Restarting, "it is being stopped"),
        (Phase::Starting, _) => (PodState::Restarting, "the kubelet is starting it again"),
        (Phase::Recovered, _) => (PodState::Recovered, "it is Ready after a restart in place"),
        (Phase::Failed, Some(_)) => (PodState::Failed, "its restart in place failed"),
        (Phase::Failed, None) => (PodState::Failed, "it is not Ready after a restart in place"),
    };
    let problem = (state == PodState::Failed).then(|| problems::failed_restart(restart, cause));
    let reason = format!("{why}; {result}");
    PodRow { pod: pod.clone(), uid: uid.into(), rule: rule.clone(), state, reason, problem }
}

fn deletion_row(uid: &str, deletion: &Deletion) -> PodRow {
    use DeletionState::{NotSeen, Overdue, Recovered, Superseded, Unwanted, Waiting};
    let Deletion { pod, owner, rule, why, .. } = deletion;
    let (state, result) = match (&deletion.state, owner) {
        (Waiting, _) => (PodState::Restarting, "its replacement is awaited"),
        (Recovered(_), _) => (PodState::Recovered, "its replacement is Ready"),
        (NotSeen, None) => (PodState::Deleted, "nothing recreates it"),
        (NotSeen, Some(_)) => (PodState::Deleted, "no replacement was seen on this node"),
        (Superseded, _) => (PodState::Deleted, "its replacement had to be deleted too"),
        (Unwanted, _) => (PodState::Deleted, "no replacement is wanted any more"),
        (Overdue(what), _) => (PodState::Failed, &*format!("it was deleted, and {what}")),
    };
    let problem = match (&deletion.state, owner) {
        (Overdue(what), _) => Some(problems::overdue_deletion(deletion, what)),
        (NotSeen, Some(owner)) => Some(problems::replacement_not_seen(pod, owner)),
        _ => None,
    };
    let reason = format!("{why}; {result}");
    PodRow { pod: pod.clone(), uid: uid.into(), rule: rule.clone(), state, reason, problem }
}

fn decision_row(node: &str, ledger: &Ledger, decision: &Decision<'_>) -> PodRow {
    let (pod, uid, why) = (decision.pod.name.clone(), decision.pod.uid.clone(), &decision.why);
    let (state, reason, problem) = match (decision.verdict, ledger.held.get(&uid)) {
        (Verdict::Restart, Some(held)) => {
            (PodState::Held, &held.hold.why, Some(problems::held(node, &pod, &held.hold)))
        }
        (Verdict::Restart, None) => (PodState::Pending, why, None),
        (Verdict::Stuck, _) => (PodState::Stuck, why, Some(problems::stuck(&pod, why))),
        (Verdict::Wait(_), _) => (PodState::Waiting, why, None),
        (Verdict::Spare, _) => (PodState::Spared, why, None),
    };
    PodRow { pod, uid, rule: decision.rule.into(), state, reason: reason.clone(), problem }
}
