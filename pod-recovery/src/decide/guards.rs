//! The checks that protect a pod from a restart. Each gives its reason in words for the operator.

use super::Decision;
use crate::hold::{Cause, Hold};
use crate::ledger::Ledger;
use crate::look::Pod;
use crate::rules::{Allowed, Method};

/// The controllers that are known to replace a pod that is deleted.
const RECREATING: [&str; 4] = ["DaemonSet", "ReplicaSet", "ReplicationController", "StatefulSet"];

/// Why `method` must never be used on the pod.
pub fn forbids(method: Method, pod: &Pod, allowed: &Allowed) -> Option<&'static str> {
    let is_trusted =
        |kind: &str| RECREATING.contains(&kind) || allowed.owners.iter().any(|it| it == kind);
    match (method, pod.owner.as_ref().map(|owner| owner.kind.as_str())) {
        _ if pod.terminating => Some("it hangs in deletion, which is never forced"),
        _ if pod.opted_out => Some("it is annotated relight.dev/recover=false"),
        _ if pod.mirror => Some("it is a static pod, which is left to the kubelet"),
        _ if pod.finished => Some("it has finished"),
        (Method::Delete, Some("Job")) if pod.rejected.is_some() => None,
        (_, Some("Job")) => Some("a restart would count against its Job's back-off limit"),
        (_, Some(kind)) if !is_trusted(kind) => {
            Some("its owner is not of a kind that is known to survive its restart")
        }
        (Method::Delete, None) if !allowed.bare => {
            Some("it has no controller, so nothing would recreate it")
        }
        // With OnFailure, a container that exits cleanly when it is stopped would end the pod too.
        (Method::InPlace, _) if !pod.always_restarts => {
            Some("its restartPolicy is not Always, so a restart in place could end it")
        }
        _ => None,
    }
}

/// Safe mode holds back every deletion. A restart in place keeps the pod, so it goes ahead.
pub fn held_by_safe_mode(decision: &Decision<'_>, safe_mode: Option<&str>) -> Option<Hold> {
    let mistake = safe_mode.filter(|_| decision.method == Method::Delete)?;
    let why = format!("{}, but no pod is deleted until this is corrected: {mistake}", decision.why);
    Some(Hold::new(Cause::SafeMode, why))
}

/// A restart in place waits while the runtime contradicts the API server, which says `has_started`.
pub fn held_by_runtime(
    decision: &Decision<'_>,
    has_started: bool,
    sandboxes: &[String],
    running: &[String],
) -> Option<Hold> {
    if has_started && sandboxes.is_empty() {
        Some(Hold::new(Cause::Runtime, "the runtime does not know it"))
    } else if decision.is_down && running.iter().any(|id| !decision.pod.containers.contains(id)) {
        Some(Hold::new(Cause::Kubelet, "it has started, and the kubelet has not reported that yet"))
    } else {
        None
    }
}

/// Whether a Ready pod has to wait until another in its namespace is back from its restart.
///
/// A dry-run eviction reserves nothing in a disruption budget, so two pods in a row would both pass it.
/// The kubelet's credential may not read which pods of the namespace a budget covers.
pub fn waits_for_neighbour(ledger: &Ledger, pod: &Pod) -> bool {
    let mut in_progress = ledger.restarts.values().filter(|it| it.is_in_progress());
    pod.ready && in_progress.any(|it| it.was_ready && it.pod.namespace == pod.name.namespace)
}
