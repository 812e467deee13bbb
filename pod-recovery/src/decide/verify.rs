//! Following each deletion until its replacement is Ready.

use std::collections::HashMap;
use std::time::Duration;

use super::Clock;
use super::owners::Families;
use crate::ledger::{Action, Fate, Ledger};
use crate::look::cluster::Cluster;
use crate::look::pod::{Owner, Pod, PodName};

/// A replacement that has not come here by then has probably gone to another node.
const LOOK_AROUND: Duration = Duration::from_secs(15);
/// Beyond this many, the oldest that need no more care are forgotten.
const MOST_ACTIONS: usize = 1000;

/// The pods on this node.
struct Here<'a> {
    by_uid: HashMap<&'a str, &'a Pod>,
    families: Families<'a>,
}

/// Brings each action's result up to date. Returns when one may next change by itself.
pub fn follow(
    ledger: &mut Ledger,
    pods: &[&Pod],
    cluster: &Cluster,
    deadline: Duration,
    clock: Clock,
) -> Option<Duration> {
    let is_open = |action: &Action| match action.result {
        Fate::Following | Fate::Late(_) => true,
        Fate::Unseen => clock.now.saturating_sub(action.at) < deadline,
        // If only the replacement was deleted, its owner makes another.
        Fate::ReplacementDeleted(at) => clock.now.saturating_sub(at) < deadline,
        Fate::Recovered(_) | Fate::Unwanted => false,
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
            action.replacement = replacement(ledger, &action, &here);
            let (result, wait) = fate(ledger, &action, &here, cluster, deadline, clock);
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

/// The owners of the deleted pods that have no replacement on this node, each with its namespace.
pub fn out_of_sight<'a>(ledger: &'a Ledger, pods: &[&Pod]) -> Vec<(&'a str, &'a Owner)> {
    let families = Families::new(pods);
    let open = ledger.actions.values().filter(|it| it.is_awaited() && it.gone_at.is_some());
    let owners: HashMap<_, _> = open
        .filter_map(|action| Some((action, action.owner.as_ref()?)))
        .filter(|(action, owner)| heirs(ledger, action, owner, &families).is_empty())
        .map(|(action, owner)| (&owner.uid, (action.pod.namespace.as_str(), owner)))
        .collect();
    owners.into_values().collect()
}

/// The pod here that stands in for `action`'s or, if that has been deleted, the one that did.
fn replacement(ledger: &Ledger, action: &Action, here: &Here<'_>) -> Option<String> {
    let heirs = heirs(ledger, action, action.owner.as_ref()?, &here.families);
    // One that is still here, and is no heir any more, has turned out to replace another pod.
    let is_deleted = |uid: &String| {
        here.by_uid.get(uid.as_str()).is_none_or(|pod| pod.terminating || ledger.has_deleted(pod))
    };
    heirs.first().map(|heir| heir.uid.clone()).or(action.replacement.clone().filter(is_deleted))
}

fn fate(
    ledger: &Ledger,
    action: &Action,
    here: &Here<'_>,
    cluster: &Cluster,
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
        let is_elsewhere = heirs.is_empty() && owner.kind != "DaemonSet";
        if is_elsewhere {
            let all = cluster.pods.get(&owner.uid).into_iter().flatten();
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
                return not_yet(format!(
                    "its replacement {name} is not Ready; `kubectl describe pod -n {} {name}` says why",
                    heir.name.namespace,
                    name = heir.name.name
                ));
            }
            _ => {}
        }
    }

    let Some(gone_at) = action.gone_at else {
        let PodName { namespace, name } = &action.pod;
        return not_yet(format!(
            "it is still terminating; `kubectl describe pod -n {namespace} {name}` says why"
        ));
    };
    let Some(owner) = &action.owner else { return (Fate::Unseen, None) };
    let has_successor =
        here.by_uid.values().any(|pod| ledger.is_up(pod) && succeeds(pod, action, owner));
    match action.result {
        _ if has_successor || cluster.deleted_owners.contains(&owner.uid) => (Fate::Unwanted, None),
        Fate::Unseen | Fate::ReplacementDeleted(_) => (action.result.clone(), None),
        // Either its owner went with it, or we deleted it, and then that deletion is followed.
        _ if action.replacement.is_some() => (Fate::ReplacementDeleted(clock.now), None),
        _ if must_be_replaced_in_sight(action, owner, cluster) => {
            not_yet(never_replaced(action, owner, cluster))
        }
        _ => match clock.left(LOOK_AROUND.min(deadline), gone_at) {
            Some(left) if action.result == Fate::Following => (Fate::Following, Some(left)),
            _ => (Fate::Unseen, None),
        },
    }
}

/// Whether seeing no replacement means that the workload is down. Unless other nodes are known to
/// exist, it has nowhere else to be.
fn must_be_replaced_in_sight(action: &Action, owner: &Owner, cluster: &Cluster) -> bool {
    match owner.kind.as_str() {
        // It may have finished or given up, and reports that itself.
        "Job" => false,
        "DaemonSet" => !action.was_misplaced,
        _ => !cluster.has_other_nodes || cluster.pods.contains_key(&owner.uid),
    }
}

fn never_replaced(action: &Action, Owner { kind, name, uid }: &Owner, cluster: &Cluster) -> String {
    let may_be_elsewhere = kind != "DaemonSet" && !cluster.pods.contains_key(uid);
    format!(
        "no replacement has come, so {kind} {name} is a pod short. A quota, a webhook or the scheduler \
         may be in the way: see `kubectl get events -n {}`. If none is wanted any more, run \
         `pod-recovery dismiss {}`{}",
        action.pod.namespace,
        action.pod,
        if may_be_elsewhere { ". If the cluster has other nodes, set --other-nodes" } else { "" }
    )
}

/// Whether `pod` is from a later version of `owner`: one that was made again, or the next ReplicaSet
/// of the same Deployment, whose name differs in its last part.
fn succeeds(pod: &Pod, action: &Action, owner: &Owner) -> bool {
    fn workload(owner: &Owner) -> (&str, &str) {
        let deployment = owner.name.rsplit_once('-').filter(|_| owner.kind == "ReplicaSet");
        (&owner.kind, deployment.map_or(&owner.name, |(name, _hash)| name))
    }
    pod.name.namespace == action.pod.namespace
        && pod.created > action.created
        && pod
            .owner
            .as_ref()
            .is_some_and(|it| it.uid != owner.uid && workload(it) == workload(owner))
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
        // proves nothing unless it is younger, and has not lived through the reboot. On a first start
        // long after the boot, the rejection may be many boots old.
        _ if action.was_rejected && !is_new(pod) => {
            let is_younger =
                pod.created > action.created && !(pod.has_restarts && ledger.boot_pass);
            pod.is_alive() && (is_younger || !ledger.is_up(pod))
        }
        _ => is_new(pod) && !is_taken(pod),
    };
    let own = families.of(&owner.uid).iter().copied().filter(|pod| !pod.terminating);
    own.filter(|pod| !ledger.has_deleted(pod) && is_heir(pod)).collect()
}
