//! What was done in this boot and what remains, as both the log and `status` tell it.

use std::collections::BTreeMap;

use common::text;
use serde::Serialize;

use crate::decide::{Case, Verdict};
use crate::ledger::{Action, Fate, GateState, InPlace, Ledger, Phase};
use crate::look::pod::PodName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Progress {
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

impl Progress {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn needs_a_person(self) -> bool {
        matches!(self, Self::Held | Self::Stuck | Self::Failed)
    }
}

#[derive(Debug, Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub pod: PodName,
    pub uid: String,
    pub rule: String,
    pub state: Progress,
    pub reason: String,
}

#[derive(Debug)]
pub struct Findings {
    pub pods: Vec<Finding>,
    gates: Vec<String>,
    restarted: usize,
}

impl Findings {
    pub fn of(ledger: &Ledger, cases: &[Case<'_>]) -> Self {
        let deleted = ledger.actions.iter().filter(|(_, it)| it.confirmed);
        let mut done: BTreeMap<_, _> = ledger
            .in_place
            .iter()
            .map(|(uid, it)| (uid, (it.since, of_restart(uid, it))))
            .collect();
        done.extend(deleted.map(|(uid, it)| (uid, (it.at, of_deletion(uid, it)))));
        let restarted = done.len();

        // Each pod has one finding. What is open now replaces what was done before, but a wait does
        // not hide a failure.
        let mut open = Vec::new();
        for case in cases.iter().filter(|case| !ledger.has_deleted(case.pod)) {
            let finding = of_case(ledger, case);
            let is_idle = matches!(finding.state, Progress::Waiting | Progress::Spared);
            match done.get(&case.pod.uid).map(|(_, earlier)| earlier.state) {
                Some(Progress::Restarting) => {}
                Some(Progress::Failed) if is_idle => {}
                _ => {
                    done.remove(&case.pod.uid);
                    open.push(finding);
                }
            }
        }
        let mut done: Vec<_> = done.into_values().collect();
        done.sort_by_key(|(at, _)| *at);
        let done = done.into_iter().map(|(_, finding)| finding);
        let gates = ledger.pass.iter().flat_map(|pass| &pass.gates);
        let gates = gates.filter(|(_, state)| **state == GateState::TimedOut).map(|(name, _)| {
            format!(
                "the gate {name} timed out, and holds its pods back no longer; \
                 mend its pod, and then restart any that came up without it"
            )
        });
        Self { pods: done.chain(open).collect(), gates: gates.collect(), restarted }
    }

    /// What needs a person, each with the way out.
    pub fn attention(&self) -> Vec<String> {
        let line = |finding: &Finding| {
            let way_out = match finding.state {
                Progress::Stuck => "; mend the cause, and recreate the pod by hand",
                _ => "",
            };
            format!("{} is {}: {}{way_out}", finding.pod, finding.state.name(), finding.reason)
        };
        let pods = self.pods.iter().filter(|finding| finding.state.needs_a_person());
        self.gates.iter().cloned().chain(pods.map(line)).collect()
    }

    /// The deletions whose end we could not see.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let deleted = self.pods.iter().filter(|finding| finding.state == Progress::Deleted);
        deleted.map(|finding| format!("{} is deleted: {}", finding.pod, finding.reason))
    }

    pub fn summary(&self) -> String {
        let mut counts = BTreeMap::new();
        for finding in &self.pods {
            *counts.entry(finding.state).or_insert(0_usize) += 1;
        }
        let counts = counts.iter().map(|(state, count)| format!("{count} {}", state.name()));
        let gates = (!self.gates.is_empty())
            .then(|| format!("{} timed out", text::count(self.gates.len(), "gate")));
        let details = counts.chain(gates).collect::<Vec<_>>().join(", ");
        let start = format!("{} restarted in this boot", text::count(self.restarted, "pod"));
        if details.is_empty() { start } else { format!("{start} ({details})") }
    }
}

fn of_restart(uid: &str, restart: &InPlace) -> Finding {
    let PodName { namespace, name } = &restart.pod;
    let (state, result) = match (restart.phase, &restart.error) {
        (Phase::Stopping, _) => (Progress::Restarting, "it is being stopped".into()),
        (Phase::Starting, _) => (Progress::Restarting, "the kubelet is starting it again".into()),
        (Phase::Recovered, _) => {
            (Progress::Recovered, "it is Ready after a restart in place".into())
        }
        (Phase::Failed, Some(error)) => (
            Progress::Failed,
            format!("its restart in place failed ({error}); the runtime's log says more"),
        ),
        (Phase::Failed, None) => (
            Progress::Failed,
            format!(
                "it is not Ready after a restart in place; `kubectl describe pod -n {namespace} {name}` says why"
            ),
        ),
    };
    let reason = format!("{}; {result}", restart.why);
    Finding { pod: restart.pod.clone(), uid: uid.into(), rule: restart.rule.clone(), state, reason }
}

fn of_deletion(uid: &str, action: &Action) -> Finding {
    let (state, result) = match (&action.result, &action.owner) {
        (Fate::Following, _) => (Progress::Restarting, "its replacement is awaited".into()),
        (Fate::Recovered(_), _) => (Progress::Recovered, "its replacement is Ready".into()),
        (Fate::Unseen, None) => (Progress::Deleted, "nothing recreates it".into()),
        (Fate::Unseen, _) => {
            (Progress::Deleted, "no replacement was seen on this node, so check its owner".into())
        }
        (Fate::ReplacementDeleted(_), _) => {
            (Progress::Deleted, "its replacement has been deleted since".into())
        }
        (Fate::Unwanted, _) => (Progress::Deleted, "no replacement is wanted any more".into()),
        (Fate::Late(what), _) => (Progress::Failed, format!("it was deleted, and {what}")),
    };
    let reason = format!("{}; {result}", action.why);
    Finding { pod: action.pod.clone(), uid: uid.into(), rule: action.rule.clone(), state, reason }
}

fn of_case(ledger: &Ledger, case: &Case<'_>) -> Finding {
    let (state, reason) = match (case.verdict, ledger.held.get(&case.pod.uid)) {
        (Verdict::Restart, Some(hold)) => (Progress::Held, &hold.why),
        (Verdict::Restart, None) => (Progress::Pending, &case.why),
        (Verdict::Stuck, _) => (Progress::Stuck, &case.why),
        (Verdict::Wait(_), _) => (Progress::Waiting, &case.why),
        (Verdict::Spare, _) => (Progress::Spared, &case.why),
    };
    let (pod, uid) = (case.pod.name.clone(), case.pod.uid.clone());
    Finding { pod, uid, rule: case.rule.into(), state, reason: reason.clone() }
}
