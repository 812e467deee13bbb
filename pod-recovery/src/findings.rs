//! What was done in this boot and what remains, as both the log and `status` tell it.

use std::collections::BTreeMap;

use common::text;
use serde::Serialize;

use crate::decide::{Case, Verdict};
use crate::ledger::{Fate, GateState, Ledger};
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
        let mut actions: Vec<_> = ledger.actions.iter().filter(|(_, it)| it.confirmed).collect();
        actions.sort_by_key(|(_, action)| action.at);
        let restarted = actions.len();
        let done = actions.into_iter().map(|(uid, action)| {
            let (state, result) = match (&action.result, &action.owner) {
                (Fate::Following, _) => (Progress::Restarting, "its replacement is awaited".into()),
                (Fate::Recovered(_), _) => (Progress::Recovered, "its replacement is Ready".into()),
                (Fate::Unseen, None) => (Progress::Deleted, "nothing recreates it".into()),
                (Fate::Unseen, _) => (
                    Progress::Deleted,
                    "no replacement was seen on this node, so check its owner".into(),
                ),
                (Fate::Late(what), _) => (Progress::Failed, format!("after its restart {what}")),
            };
            let reason = format!("{}; {result}", action.why);
            Finding {
                pod: action.pod.clone(),
                uid: uid.clone(),
                rule: action.rule.clone(),
                state,
                reason,
            }
        });
        let open = cases.iter().filter(|case| !ledger.has_restarted(case.pod)).map(|case| {
            let (state, reason) = match (case.verdict, ledger.held.get(&case.pod.uid)) {
                (Verdict::Restart, Some(hold)) => (Progress::Held, &hold.why),
                (Verdict::Restart, None) => (Progress::Pending, &case.why),
                (Verdict::Stuck, _) => (Progress::Stuck, &case.why),
                (Verdict::Wait(_), _) => (Progress::Waiting, &case.why),
                (Verdict::Spare, _) => (Progress::Spared, &case.why),
            };
            let (pod, uid) = (case.pod.name.clone(), case.pod.uid.clone());
            Finding { pod, uid, rule: case.rule.into(), state, reason: reason.clone() }
        });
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
                Progress::Failed => "; `kubectl describe pod` says why",
                _ => "",
            };
            format!("{} is {}: {}{way_out}", finding.pod, finding.state.name(), finding.reason)
        };
        let pods = self.pods.iter().filter(|finding| finding.state.needs_a_person());
        self.gates.iter().cloned().chain(pods.map(line)).collect()
    }

    /// The restarts whose end we could not see.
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
