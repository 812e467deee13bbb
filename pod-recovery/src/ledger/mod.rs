//! What has been seen and done in this boot, so that a restart of the daemon repeats nothing.
//!
//! Pods and owners are keyed by UID. Every `Duration` is an uptime, because these nodes often boot
//! with the wrong date. The serialized names are part of the stored format.

pub mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::hold::Hold;
use crate::look::runtime::Sandboxes;
use crate::look::{Owner, Pod, PodName};
use crate::rules::State;

pub type AwaitedPods = BTreeMap<String, Awaited>;
pub type Deletions = BTreeMap<String, Deletion>;
pub type Restarts = BTreeMap<String, Restart>;
pub type Gates = BTreeMap<String, GateState>;
pub type Owners = BTreeMap<String, OwnerRecord>;
/// Since when each pod has been in each bad state.
pub type Timers = BTreeMap<String, BTreeMap<State, Duration>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ledger {
    pub boot_id: String,
    /// False if pod-recovery was installed long after the boot.
    #[serde(rename = "bootPass")]
    pub wants_boot_pass: bool,
    /// `None` until the pods have been listed in this boot.
    pub pass: Option<BootPass>,
    #[serde(rename = "since")]
    pub timers: Timers,
    pub held: BTreeMap<String, HeldPod>,
    #[serde(rename = "actions")]
    pub deletions: Deletions,
    /// The last restart in place of each pod that still exists.
    #[serde(default, rename = "inPlace")]
    pub restarts: Restarts,
    pub owners: Owners,
    /// `None` if the Node has had no disk pressure in this boot.
    #[serde(default)]
    pub pressure: Option<Pressure>,
}

/// The Node's last disk pressure, and the pods that were down during it or just after it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pressure {
    /// `None` while it lasts.
    pub ended: Option<Duration>,
    pub awaited: AwaitedPods,
}

/// The period after a boot in which the rules with `when = "boot"` act.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BootPass {
    pub began: Duration,
    /// When safe mode last held back one of its deletions. The time limit counts from then.
    pub extended: Option<Duration>,
    pub ended: bool,
    /// The pods from before the boot.
    pub first_list: BTreeSet<String>,
    /// The last boot's containers, which the first list still showed as running.
    pub dead_containers: BTreeSet<String>,
    pub gates: Gates,
    /// The pods that were still due for a restart when the pass ended, each with the reason.
    pub missed: BTreeMap<String, String>,
    /// This outlasts the pass.
    #[serde(default)]
    pub awaited: AwaitedPods,
}

/// A pod that has yet to stay Ready, after the boot or after disk pressure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Awaited {
    pub pod: PodName,
    /// The UID of its controller.
    pub owner: Option<String>,
    pub since: Duration,
    pub up_since: Option<Duration>,
    pub is_overdue: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum GateState {
    ClosedSince(Duration),
    Open,
    TimedOut,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldPod {
    pub since: Duration,
    #[serde(flatten)]
    pub hold: Hold,
}

/// One pod's deletion. It is recorded before the request is sent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Deletion {
    pub pod: PodName,
    pub owner: Option<Owner>,
    pub rule: String,
    pub why: String,
    pub was_rejected: bool,
    /// The pod was rejected for a label or a taint of the node, so its DaemonSet may not want one here.
    #[serde(default)]
    pub was_misplaced: bool,
    /// See [`Pod::created`].
    pub created: String,
    /// See [`Pod::rejected_at`].
    pub rejected_at: Option<String>,
    pub at: Duration,
    #[serde(default)]
    pub is_from_earlier_boot: bool,
    /// The API server is known to have accepted the request.
    pub confirmed: bool,
    #[serde(rename = "announced")]
    pub has_event: bool,
    pub gone_at: Option<Duration>,
    /// The pod that has taken its place, whether Ready or not. No two deletions have the same one.
    pub replacement: Option<Replacement>,
    #[serde(rename = "result")]
    pub state: DeletionState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replacement {
    pub uid: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DeletionState {
    #[default]
    #[serde(rename = "following")]
    Waiting,
    /// The replacement with this UID is Ready.
    Recovered(String),
    /// The pod has gone. No replacement has come, and none has to come to this node.
    #[serde(rename = "unseen")]
    NotSeen,
    /// The deadline has passed, and the text says what is missing. It may still recover.
    #[serde(rename = "late")]
    Overdue(String),
    /// We have deleted the replacement too, and follow that deletion instead.
    Superseded,
    /// The owner has gone, or an operator has dismissed the deletion.
    Unwanted,
}

/// One pod's restart in place. It is recorded before the runtime is asked to stop anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restart {
    pub pod: PodName,
    pub rule: String,
    pub why: String,
    pub was_ready: bool,
    /// Only these are removed, and never a sandbox that the kubelet makes meanwhile.
    pub sandboxes: Sandboxes,
    /// A status that names one of these containers is from before the restart.
    pub old_containers: BTreeSet<String>,
    pub phase: Phase,
    /// When the restart began, or last reached `Starting` or `Recovered`.
    pub since: Duration,
    /// Why the last attempt to remove the sandboxes failed.
    pub error: Option<String>,
    /// How many restarts in a row the pod has had, including this one.
    pub in_a_row: u32,
    #[serde(rename = "announced")]
    pub has_event: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    #[default]
    Stopping,
    Starting,
    Recovered,
    /// The deadline has passed. The pod may still recover.
    Failed,
}

/// Counts the rounds of deletions among one owner's pods. Deleting a replacement begins a new round.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnerRecord {
    #[serde(rename = "count")]
    pub rounds: u32,
    #[serde(rename = "last")]
    pub last_deletion: Duration,
    /// The owner's pods when the last round began. Any other pod of the owner is a replacement.
    #[serde(rename = "known")]
    pub original_pods: BTreeSet<String>,
}

impl Ledger {
    pub fn open_pass(&self) -> Option<&BootPass> {
        self.pass.as_ref().filter(|pass| !pass.ended)
    }

    /// Whether the pod has a container that started in this boot, and none from the last.
    pub fn has_started(&self, pod: &Pod) -> bool {
        let is_dead = |id| self.pass.as_ref().is_some_and(|pass| pass.dead_containers.contains(id));
        !pod.containers.is_empty() && !pod.containers.iter().any(is_dead)
    }

    /// Whether the pod is Ready in this boot. The API server may still show the last boot's status.
    pub fn is_up(&self, pod: &Pod) -> bool {
        pod.ready && pod.is_active() && self.has_started(pod)
    }

    pub fn has_deleted(&self, uid: &str) -> bool {
        self.deletions.get(uid).is_some_and(|deletion| deletion.confirmed)
    }

    /// The UIDs of the owners that still have to replace a pod.
    pub fn short_owners(&self) -> BTreeSet<&str> {
        let awaiting = self.deletions.values().filter(|it| it.awaits_replacement());
        awaiting.filter_map(Deletion::owner_uid).collect()
    }
}

impl Awaited {
    pub fn new(pod: &Pod, since: Duration) -> Self {
        let owner = pod.owner.as_ref().map(|it| it.uid.clone());
        Self { pod: pod.name.clone(), owner, since, up_since: None, is_overdue: false }
    }
}

impl Deletion {
    pub fn new(pod: &Pod, rule: &str, why: &str, now: Duration) -> Self {
        let reason = pod.rejected.as_deref();
        Self {
            pod: pod.name.clone(),
            owner: pod.owner.clone(),
            rule: rule.into(),
            why: why.into(),
            was_rejected: reason.is_some(),
            was_misplaced: matches!(reason, Some("NodeAffinity" | "TaintToleration")),
            created: pod.created.clone(),
            rejected_at: pod.rejected_at.clone(),
            at: now,
            ..Self::default()
        }
    }

    pub fn awaits_replacement(&self) -> bool {
        matches!(self.state, DeletionState::Waiting | DeletionState::Overdue(_))
    }

    pub fn owner_uid(&self) -> Option<&str> {
        Some(&self.owner.as_ref()?.uid)
    }
}

impl Restart {
    pub fn new(pod: &Pod, rule: &str, why: &str, now: Duration) -> Self {
        Self {
            pod: pod.name.clone(),
            rule: rule.into(),
            why: why.into(),
            was_ready: pod.ready,
            old_containers: pod.containers.iter().cloned().collect(),
            since: now,
            in_a_row: 1,
            ..Self::default()
        }
    }

    pub fn is_in_progress(&self) -> bool {
        matches!(self.phase, Phase::Stopping | Phase::Starting)
    }
}
