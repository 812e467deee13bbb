//! The words of each problem: what is wrong, and what to do about it.

use std::fmt::Display;
use std::path::Path;

use common::api;
use common::problem::{CommonCode, Problem};
use common::text::shell_word;

use crate::cli::Settings;
use crate::code::Code;
use crate::hold::{CORDON_TAINT, Cause, Hold};
use crate::ledger::{Deletion, Restart};
use crate::look::PodName;

const FIND_THE_CAUSE: &str = "The pod's events give the cause.";

pub fn held(node: &str, pod: &PodName, hold: &Hold) -> Problem {
    let message = format!("The pod {pod} is held: {}.", hold.why);
    let error = |code: Code, remedy: &str| Problem::error(code, pod, &message, remedy);
    let blocked = |remedy| error(Code::PodRestartBlocked, remedy);
    let problem = match hold.cause {
        Cause::Unschedulable if *hold == Hold::tainted(CORDON_TAINT) => {
            error(Code::NodeUnschedulable, "Uncordon the node.")
                .with_command(format!("kubectl uncordon {}", shell_word(node)))
        }
        Cause::Unschedulable => error(Code::NodeUnschedulable, "Remove that taint, or its cause.")
            .with_command(format!("kubectl describe node {}", shell_word(node))),
        Cause::CsiDriver => error(Code::CsiDriverMissing, "Start that driver."),
        Cause::DisruptionBudget => {
            error(Code::DisruptionNotAllowed, "Relax the budget, or delete the pod by hand.")
        }
        Cause::BootId => Problem::error(
            CommonCode::NodeBootIdMismatch,
            pod,
            &message,
            "Check whether another machine has this name.",
        ),
        Cause::ApiServer => blocked("Check the API server. The restart is tried again."),
        Cause::SafeMode => blocked("Correct that file."),
        Cause::Kubelet => blocked("Check the kubelet's journal, and RELIGHT_KUBELET_ROOT."),
        Cause::Runtime => {
            blocked("Start the runtime, or set RELIGHT_RUNTIME_ENDPOINT to the kubelet's runtime.")
        }
    };
    // Every boot has short holds, while drivers register and the node's taints are removed.
    problem.expected_at_boot()
}

pub fn stuck(pod: &PodName, why: &str) -> Problem {
    let remedy = "Fix the cause that its events give, and recreate the pod by hand.";
    Problem::error(Code::PodStuck, pod, format!("The pod {pod} is stuck: {why}."), remedy)
        .with_command(describe(&pod.namespace, &pod.name))
}

pub fn not_back(pod: &PodName, since: &str, cause: Option<&str>) -> Problem {
    let message = format!("The pod {pod} has not come up since {since}{}.", in_brackets(cause));
    Problem::error(Code::PodNotBack, pod, message, "Its events or its log give the cause.")
        .with_command(describe(&pod.namespace, &pod.name))
}

pub fn disk_pressure(node: &str) -> Problem {
    let message = format!(
        "The node {node} is short of disk space or inodes, so the kubelet evicts pods and deletes unused images."
    );
    let remedy = "Free some space. Pods are scheduled again about five minutes later.";
    Problem::error(Code::DiskPressure, node, message, remedy).with_command("df -h; df -i")
}

pub fn failed_restart(Restart { pod, error, .. }: &Restart, cause: Option<&str>) -> Problem {
    if let Some(error) = error {
        let message = format!("The pod {pod} could not be restarted in place ({error}).");
        let remedy = "The runtime's journal gives the cause. Fix that, and delete the pod by hand.";
        return Problem::error(Code::SandboxNotRemoved, pod, message, remedy);
    }
    let message =
        format!("The pod {pod} is not Ready after a restart in place{}.", in_brackets(cause));
    Problem::error(Code::PodNotReadyAfterRestart, pod, message, FIND_THE_CAUSE)
        .with_command(describe(&pod.namespace, &pod.name))
}

pub fn overdue_deletion(deletion: &Deletion, what_is_missing: &str) -> Problem {
    let Deletion { pod, replacement, gone_at, owner, .. } = deletion;
    let problem = |code, remedy: &str| {
        Problem::error(
            code,
            pod,
            format!("The pod {pod} was deleted, and {what_is_missing}."),
            remedy,
        )
    };
    if let Some(replacement) = replacement {
        return problem(Code::ReplacementNotReady, FIND_THE_CAUSE)
            .with_command(describe(&pod.namespace, &replacement.name));
    }
    if gone_at.is_none() {
        return problem(
            Code::PodStuckTerminating,
            "Look for a finalizer, or a volume that is busy.",
        )
        .with_command(describe(&pod.namespace, &pod.name));
    }
    let mut remedy = format!(
        "If none is wanted any more, run `pod-recovery dismiss {}` on the node.",
        shell_word(pod)
    );
    if owner.as_ref().is_some_and(|owner| owner.kind != "DaemonSet") {
        remedy +=
            " If it may be on another node, set RELIGHT_OTHER_NODES=true in pod-recovery.env.";
    }
    remedy += " Otherwise, look for a quota, a webhook or the scheduler in the namespace's events.";
    problem(Code::ReplacementMissing, &remedy)
        .with_command(format!("kubectl get events -n {}", shell_word(&pod.namespace)))
}

pub fn replacement_not_seen(pod: &PodName, owner: impl Display) -> Problem {
    let message = format!("The pod {pod} was deleted, and no replacement was seen on this node.");
    Problem::warning(Code::ReplacementNotSeen, pod, message, format!("Check {owner}."))
}

pub fn gate_timed_out(gate: &str) -> Problem {
    let message =
        format!("The gate {gate} timed out, so pods were restarted without waiting for it.");
    let remedy = "Fix the gate's pod, and then restart the pods that need it.";
    Problem::error(Code::GateTimedOut, gate, message, remedy)
}

pub fn boot_not_reported(node: &str) -> Problem {
    let message =
        format!("The Node {node} has not reported this boot yet, so no pod is recovered.");
    let remedy = "Check that the kubelet runs, and that RELIGHT_NODE_NAME is this machine's name.";
    Problem::error(CommonCode::NodeBootIdMismatch, node, message, remedy).expected_at_boot()
}

pub fn api_error(error: &api::Error, settings: &Settings) -> Problem {
    // A kubelet has a kubeconfig before it serves. If there is neither, the node has yet to join.
    let has_not_joined = matches!(error, api::Error::NoCredential(_))
        && !settings.kubelet.is_running().unwrap_or(true);
    error.problem("no pod is recovered").only_warn_if(has_not_joined)
}

pub fn state_not_saved(folder: &Path, error: impl Display) -> Problem {
    let message = format!("The next boot will not know what happened in this one ({error}).");
    let remedy = format!("Free some space on the disk of {}.", folder.display());
    Problem::warning(Code::RecoveryStateNotSaved, folder.display(), message, remedy)
}

fn in_brackets(words: Option<&str>) -> String {
    words.map(|words| format!(" ({words})")).unwrap_or_default()
}

fn describe(namespace: &str, pod: &str) -> String {
    format!("kubectl describe pod -n {} {}", shell_word(namespace), shell_word(pod))
}
