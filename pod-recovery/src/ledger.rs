//! What this boot has seen and done, so that a restart of the daemon repeats nothing.
//!
//! Pods are known by UID and never by a time, as these nodes often boot with the wrong date.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use common::disk::durable::missing_is_fine;
use common::disk::stored::Format;
use common::time::Boot;
use serde::{Deserialize, Serialize};

use crate::look::pod::{Owner, Pod, PodName};
use crate::look::runtime::Sandboxes;
use crate::rules::State;

const FORMAT: Format = Format { version: 2, size_limit: 16 << 20 };
/// Format 2 only adds fields, which have defaults.
const FORMAT_1: Format = Format { version: 1, ..FORMAT };

/// A first start later than this is an installation, and the pods have long been well.
const LATE: Duration = Duration::from_secs(15 * 60);

/// Pods and owners are keyed by UID, and every time is an uptime.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ledger {
    pub boot_id: String,
    /// False after a first start long after the boot.
    pub boot_pass: bool,
    /// From this boot's first list on.
    pub pass: Option<BootPass>,
    /// Since when each pod that a rule names has been in each bad state.
    pub since: BTreeMap<String, BTreeMap<State, Duration>>,
    /// Why a restart that is due has not happened.
    pub held: BTreeMap<String, Hold>,
    /// The pods that were deleted.
    pub actions: BTreeMap<String, Action>,
    /// The last restart in place of each pod that still exists.
    #[serde(default)]
    pub in_place: BTreeMap<String, InPlace>,
    pub owners: BTreeMap<String, Rounds>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BootPass {
    pub began: Duration,
    /// When safe mode last held one of its deletions back.
    #[serde(default)]
    pub extended: Option<Duration>,
    pub ended: bool,
    /// The pods from before the boot.
    pub first_list: BTreeSet<String>,
    /// The last boot's containers, which that list still called running.
    pub dead_containers: BTreeSet<String>,
    /// By name.
    pub gates: BTreeMap<String, GateState>,
    /// The pods that were still owed a restart at its end, each with the reason.
    pub missed: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum GateState {
    ClosedSince(Duration),
    Open,
    TimedOut,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub since: Duration,
    pub why: String,
}

/// One pod's deletion. It is written down before it is asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Action {
    pub pod: PodName,
    pub owner: Option<Owner>,
    pub rule: String,
    pub why: String,
    pub was_rejected: bool,
    /// It was rejected for a label or a taint of the node, so its DaemonSet may not want one here.
    #[serde(default)]
    pub was_misplaced: bool,
    /// The pod's own date, by the API server's clock.
    pub created: String,
    pub at: Duration,
    /// The API server is known to have taken the request.
    pub confirmed: bool,
    /// The pod has its event.
    pub announced: bool,
    pub gone_at: Option<Duration>,
    /// The UID of the pod that was last seen in its place on this node, Ready or not.
    #[serde(default)]
    pub replacement: Option<String>,
    pub result: Fate,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Fate {
    Following,
    /// With the UID of the Ready pod that has taken its place.
    Recovered(String),
    /// It has gone, and no replacement is in sight.
    Unseen,
    /// The deadline has passed. It may still recover.
    Late(String),
    /// Since then, the replacement that was made has gone again.
    ReplacementDeleted(Duration),
    /// Its owner has gone, or an operator has dismissed it.
    Unwanted,
}

/// One pod's restart in place. It is written down before the runtime is asked for anything.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InPlace {
    pub pod: PodName,
    pub rule: String,
    pub why: String,
    pub was_ready: bool,
    /// Those to remove. A sandbox that the kubelet makes meanwhile is never touched.
    pub sandboxes: Sandboxes,
    /// A Ready status that names one of these is from before the restart.
    pub old_containers: BTreeSet<String>,
    pub phase: Phase,
    /// When it began, when its sandboxes had gone, or when it recovered, whichever came last.
    pub since: Duration,
    /// Why the last try to remove the sandboxes failed.
    pub error: Option<String>,
    /// Counting this one.
    pub in_a_row: u32,
    /// The pod has its event.
    pub announced: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    Stopping,
    Starting,
    Recovered,
    /// The deadline has passed. It may still recover.
    Failed,
}

impl BootPass {
    /// The start of the time that the pass may take.
    pub fn counts_from(&self) -> Duration {
        self.extended.unwrap_or(self.began)
    }
}

impl InPlace {
    pub fn new(pod: &Pod, rule: &str, why: &str, now: Duration) -> Self {
        Self {
            pod: pod.name.clone(),
            rule: rule.into(),
            why: why.into(),
            was_ready: pod.ready,
            sandboxes: Sandboxes::default(),
            old_containers: pod.containers.iter().cloned().collect(),
            phase: Phase::Stopping,
            since: now,
            error: None,
            in_a_row: 1,
            announced: false,
        }
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.phase, Phase::Stopping | Phase::Starting)
    }
}

impl Action {
    pub fn new(pod: &Pod, rule: &str, why: &str, now: Duration) -> Self {
        Self {
            pod: pod.name.clone(),
            owner: pod.owner.clone(),
            rule: rule.into(),
            why: why.into(),
            was_rejected: pod.rejected.is_some(),
            was_misplaced: matches!(
                pod.rejected.as_deref(),
                Some("NodeAffinity" | "TaintToleration")
            ),
            created: pod.created.clone(),
            at: now,
            confirmed: false,
            announced: false,
            gone_at: None,
            replacement: None,
            result: Fate::Following,
        }
    }

    /// Whether its replacement is still expected, in time or late.
    pub fn is_awaited(&self) -> bool {
        matches!(self.result, Fate::Following | Fate::Late(_))
    }
}

/// How often in a row we have had to act on pods that an owner made since the time before.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rounds {
    pub count: u32,
    pub last: Duration,
    /// Those left of the owner's pods when the last round began. Any other is a replacement.
    pub known: BTreeSet<String>,
}

impl Ledger {
    /// This boot's ledger in `folder`, or a new one.
    pub fn load(folder: &Path, boot: &Boot) -> anyhow::Result<Self> {
        let path = file_in(folder);
        let stored = FORMAT.read::<Self>(&path).or_else(|error| match error.kind() {
            ErrorKind::InvalidData => FORMAT_1.read(&path).or(Err(error)),
            _ => Err(error),
        });
        let stored = missing_is_fine(stored).with_context(|| {
            format!(
                "cannot read {} (without that file, labelled pods may restart again)",
                path.display()
            )
        })?;
        Ok(stored.filter(|ledger| ledger.boot_id == boot.id).unwrap_or_else(|| Self {
            boot_id: boot.id.clone(),
            boot_pass: boot.uptime < LATE,
            ..Self::default()
        }))
    }

    pub fn save(&self, folder: &Path) -> std::io::Result<()> {
        FORMAT.write(&file_in(folder), self)
    }

    pub fn open_pass(&self) -> Option<&BootPass> {
        self.pass.as_ref().filter(|pass| !pass.ended)
    }

    /// Whether the pod has a container that started in this boot, and none from the last.
    pub fn has_started(&self, pod: &Pod) -> bool {
        let is_dead = |id| self.pass.as_ref().is_some_and(|pass| pass.dead_containers.contains(id));
        !pod.containers.is_empty() && !pod.containers.iter().any(is_dead)
    }

    /// Whether the pod is Ready in this boot.
    pub fn is_up(&self, pod: &Pod) -> bool {
        pod.ready && pod.is_alive() && self.has_started(pod)
    }

    pub fn has_deleted(&self, pod: &Pod) -> bool {
        self.actions.get(&pod.uid).is_some_and(|action| action.confirmed)
    }
}

fn file_in(folder: &Path) -> PathBuf {
    folder.join("boot.json")
}

#[cfg(test)]
mod tests {
    use common::testing::{check_size_limit, damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const FIXTURE_1: &str = include_str!("../tests/boot-format-1.json");
    const FIXTURE_2: &str = include_str!("../tests/boot-format-2.json");

    fn load(folder: &Path, content: &[u8]) -> anyhow::Result<Ledger> {
        std::fs::write(file_in(folder), content).unwrap();
        Ledger::load(folder, &boot("b", 1))
    }

    fn boot(id: &str, minutes: u64) -> Boot {
        Boot { id: id.into(), uptime: Duration::from_secs(minutes * 60) }
    }

    #[test]
    fn only_a_first_start_soon_after_the_boot_gets_the_boot_pass() {
        let folder = tempfile::tempdir().unwrap();
        let load = |id, minutes| Ledger::load(folder.path(), &boot(id, minutes)).unwrap();
        assert!(!load("a", 16).boot_pass);
        load("a", 1).save(folder.path()).unwrap();
        assert!(load("a", 600).boot_pass, "a restart must not forget a pass that still waits");
        assert!(!load("b", 600).boot_pass, "the last boot's ledger does not count");
    }

    #[test]
    fn formats_1_and_2_are_read_whole_and_a_later_one_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        let saved_again = |fixture: &str| {
            load(folder.path(), fixture.as_bytes()).unwrap().save(folder.path()).unwrap();
            json(&std::fs::read_to_string(file_in(folder.path())).unwrap())
        };
        assert_eq!(saved_again(FIXTURE_2), json(FIXTURE_2));

        let mut upgraded = json(FIXTURE_1);
        (upgraded["format"], upgraded["inPlace"]) = (2.into(), json("{}"));
        upgraded["pass"]["extended"] = json("null");
        for action in upgraded["actions"].as_object_mut().unwrap().values_mut() {
            (action["wasMisplaced"], action["replacement"]) = (false.into(), json("null"));
        }
        assert_eq!(saved_again(FIXTURE_1), upgraded);

        let later = FIXTURE_2.replace("\"format\": 2", "\"format\": 3");
        assert!(load(folder.path(), later.as_bytes()).is_err());
    }

    #[test]
    fn a_torn_ledger_never_passes_for_a_new_boots() {
        let folder = tempfile::tempdir().unwrap();
        proptest!(seeded(), |(content in damaged(FIXTURE_2.as_bytes()))| {
            if let Ok(ledger) = load(folder.path(), &content) {
                let text = String::from_utf8_lossy(&content);
                let said: serde_json::Value = serde_json::from_str(&text).unwrap();
                prop_assert_eq!(ledger.actions.is_empty(), said["bootId"] != "b");
            }
        });
    }

    #[test]
    fn a_ledger_may_have_16_mib() {
        let folder = tempfile::tempdir().unwrap();
        let read = || Ledger::load(folder.path(), &boot("b", 1));
        check_size_limit(&file_in(folder.path()), FIXTURE_2.as_bytes(), 16 << 20, read).unwrap();
    }
}
