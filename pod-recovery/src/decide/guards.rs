//! What may be done to a pod. Each guard returns its reason, in words for the operator.

use super::Case;
use crate::look::pod::Pod;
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

/// Why a deletion has to wait, given [`common::legacy::safe_mode::reason`]. A restart in place keeps the
/// pod, and so goes ahead.
pub fn held_by_safe_mode(case: &Case<'_>, safe_mode: Option<&str>) -> Option<String> {
    let mistake = safe_mode.filter(|_| case.method == Method::Delete)?;
    Some(format!("{}, but no pod is deleted until this is mended: {mistake}", case.why))
}

/// Why a restart in place has to wait, given what the runtime has of the pod. `has_started` is the
/// API server's view.
pub fn held_by_runtime(
    case: &Case<'_>,
    has_started: bool,
    sandboxes: &[String],
    running: &[String],
) -> Option<&'static str> {
    if has_started && sandboxes.is_empty() {
        Some("the runtime does not know it; set --runtime-endpoint to the kubelet's runtime")
    } else if case.lifeless && running.iter().any(|id| !case.pod.containers.contains(id)) {
        Some("it has started, and the kubelet has not reported that yet; check the kubelet's log")
    } else {
        None
    }
}
