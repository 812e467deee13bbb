//! Following each restart until its replacement is Ready.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::Clock;
use super::owners::Families;
use crate::ledger::{Action, Fate, Ledger};
use crate::look::pod::{Owner, Pod};

/// A replacement that has not come here by then has probably gone to another node.
const LOOK_AROUND: Duration = Duration::from_secs(15);
/// Beyond this many, the oldest that need no more care are forgotten.
const MOST_ACTIONS: usize = 1000;

/// Some owners' pods on all nodes, by the owner's UID.
pub type Elsewhere = BTreeMap<String, Vec<Pod>>;

/// The pods on this node.
struct Here<'a> {
    by_uid: HashMap<&'a str, &'a Pod>,
    families: Families<'a>,
}

/// Brings each action's result up to date. Returns when one may next change by itself.
pub fn follow(
    ledger: &mut Ledger,
    pods: &[&Pod],
    elsewhere: &Elsewhere,
    deadline: Duration,
    clock: Clock,
) -> Option<Duration> {
    let is_open = |action: &Action| match action.result {
        Fate::Following | Fate::Late(_) => true,
        Fate::Unseen => clock.now.saturating_sub(action.at) < deadline,
        Fate::Recovered(_) => false,
    };
    let open = ledger.actions.iter().filter(|(_, action)| is_open(action));
    let by_uid = pods.iter().map(|&pod| (pod.uid.as_str(), pod)).collect();
    let here = Here { by_uid, families: Families::new(pods) };
    let mut waits = Vec::new();
    for (uid, mut action) in open.map(|(uid, it)| (uid.clone(), it.clone())).collect::<Vec<_>>() {
        let old = here.by_uid.get(uid.as_str());
        // We may have died between the request and its answer.
        action.confirmed |= old.is_none_or(|pod| pod.terminating);
        if old.is_none() {
            action.gone_at.get_or_insert(clock.now);
        }
        ledger.actions.insert(uid.clone(), action.clone());
        if action.confirmed {
            let (result, wait) = fate(ledger, &action, &here, elsewhere, deadline, clock);
            ledger.actions.insert(uid, Action { result, ..action });
            waits.extend(wait);
        }
    }
    while ledger.actions.len() > MOST_ACTIONS {
        let closed = ledger.actions.iter().filter(|(_, action)| !is_open(action));
        let Some((oldest, _)) = closed.min_by_key(|(_, action)| action.at) else { break };
        ledger.actions.remove(&oldest.clone());
    }
    waits.into_iter().min()
}

/// The namespaces and owners of the restarts that have no replacement on this node.
pub fn out_of_sight<'a>(ledger: &'a Ledger, pods: &[&Pod]) -> Vec<(&'a str, &'a Owner)> {
    let families = Families::new(pods);
    let open = ledger.actions.values().filter(|it| it.is_awaited());
    open.filter(|action| action.gone_at.is_some())
        .filter_map(|action| Some((action, action.owner.as_ref()?)))
        .filter(|(action, owner)| {
            owner.kind != "DaemonSet" && heirs(ledger, action, owner, &families).is_empty()
        })
        .map(|(action, owner)| (action.pod.namespace.as_str(), owner))
        .collect()
}

fn fate(
    ledger: &Ledger,
    action: &Action,
    here: &Here<'_>,
    elsewhere: &Elsewhere,
    deadline: Duration,
    clock: Clock,
) -> (Fate, Option<Duration>) {
    let not_yet = |what: String| match clock.left(deadline, action.at) {
        Some(left) if !matches!(action.result, Fate::Late(_)) => (Fate::Following, Some(left)),
        _ => (Fate::Late(what), None),
    };
    let is_well = |pod: &&&Pod| ledger.is_up(pod) || pod.succeeded;
    if let Some(owner) = &action.owner {
        let mut heirs = heirs(ledger, action, owner, &here.families);
        let is_elsewhere = heirs.is_empty();
        if is_elsewhere {
            let all = elsewhere.get(&owner.uid).into_iter().flatten();
            heirs.extend(
                all.filter(|pod| pod.is_alive() && !here.by_uid.contains_key(pod.uid.as_str())),
            );
        }
        // Where we cannot tell which one is the replacement, all have to be well.
        let needs_all = action.was_rejected || is_elsewhere;
        match (heirs.iter().find(is_well), heirs.iter().find(|pod| !is_well(pod))) {
            (Some(heir), unwell) if unwell.is_none() || !needs_all => {
                return (Fate::Recovered(heir.uid.clone()), None);
            }
            (_, Some(heir)) => {
                return not_yet(format!("its replacement {} is not Ready", heir.name.name));
            }
            _ => {}
        }
    }
    match (action.gone_at, &action.owner) {
        (None, _) => not_yet("it is still terminating".into()),
        (_, None) => (Fate::Unseen, None),
        // It belongs on this node, unless that is why it was rejected.
        (_, Some(owner)) if owner.kind == "DaemonSet" && !action.was_rejected => {
            not_yet(format!("DaemonSet {} has made no replacement", owner.name))
        }
        (Some(gone_at), _) => match clock.left(LOOK_AROUND.min(deadline), gone_at) {
            Some(left) if action.result == Fate::Following => (Fate::Following, Some(left)),
            _ => (Fate::Unseen, None),
        },
    }
}

/// The pods here that may have taken the place of `action`'s.
fn heirs<'a>(
    ledger: &Ledger,
    action: &Action,
    owner: &Owner,
    families: &Families<'a>,
) -> Vec<&'a Pod> {
    let is_new =
        |pod: &Pod| ledger.owners.get(&owner.uid).is_none_or(|it| !it.known.contains(&pod.uid));
    let is_taken = |pod: &Pod| {
        let mut others = ledger.actions.values().filter(|other| !other.was_rejected);
        others.any(|other| matches!(&other.result, Fate::Recovered(uid) if *uid == pod.uid))
    };
    let is_heir = |pod: &Pod| match owner.kind.as_str() {
        "StatefulSet" => pod.name == action.pod,
        // A ReplicaSet or a Job has replaced a rejected pod before we see it. A sibling that is well
        // proves nothing unless it is younger, and has not lived through the reboot.
        _ if action.was_rejected && !is_new(pod) => {
            let is_younger = pod.created > action.created && !pod.has_restarts;
            pod.is_alive() && (is_younger || !ledger.is_up(pod))
        }
        _ => is_new(pod) && !is_taken(pod),
    };
    let own = families.of(&owner.uid).iter().copied().filter(|pod| !pod.terminating);
    own.filter(|pod| !ledger.has_restarted(pod) && is_heir(pod)).collect()
}
