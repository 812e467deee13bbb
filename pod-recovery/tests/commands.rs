//! `status` and `boots`, run as processes on a temporary folder.
#![cfg(test)]

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

/// The exit code and the JSON output, with no runtime and no API server.
fn run(root: &Path, verb: &str, kubeconfig: &str) -> (Option<i32>, Value) {
    let output = Command::new(env!("CARGO_BIN_EXE_pod-recovery"))
        .args([verb, "--output=json", "--kubeconfig", kubeconfig, "--node-name=node"])
        .args(["--kubelet-root=.", "--runtime-endpoint=cri.sock", "--conf-dir=.", "--run-dir=."])
        .current_dir(root)
        .envs([("RELIGHT_CONFIG_DIR", root), ("RELIGHT_STATE_DIR", root)])
        .output()
        .unwrap();
    (output.status.code(), serde_json::from_slice(&output.stdout).unwrap())
}

fn needs_attention(root: &Path, kubeconfig: &str, code: &str) -> bool {
    let (_, status) = run(root, "status", kubeconfig);
    let is_it = |problem: &Value| problem["code"] == code && problem["severity"] == "error";
    status["problems"].as_array().unwrap().iter().any(is_it)
}

#[test]
fn a_missing_kubeconfig_needs_attention_once_a_kubelet_runs() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    assert!(!needs_attention(root, "absent", "CredentialMissing"));
    std::fs::create_dir(root.join("pod-resources")).unwrap();
    let _kubelet = UnixListener::bind(root.join("pod-resources/kubelet.sock")).unwrap();
    assert!(needs_attention(root, "absent", "CredentialMissing"));
}

#[test]
fn a_runtime_that_cannot_be_reached_needs_attention_before_any_pod_is_due() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("empty"), "").unwrap();
    assert!(needs_attention(folder.path(), "empty", "RuntimeUnreachable"));
}

#[test]
fn boots_prints_the_history_or_no_items() {
    let folder = tempfile::tempdir().unwrap();
    let boots = || {
        let (code, output) = run(folder.path(), "boots", "absent");
        (code, output["items"].clone())
    };
    assert_eq!(boots(), (Some(0), json!([])));
    let history = include_str!("boots-format-1.json");
    std::fs::write(folder.path().join("pod-recovery.boots.json"), history).unwrap();
    assert_eq!(
        boots(),
        (Some(0), serde_json::from_str::<Value>(history).unwrap()["boots"].clone())
    );
}

#[test]
fn the_histories_can_be_read_while_the_settings_have_a_mistake() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("pod-recovery.env"), "RELIGHT_GRASE=1m\n").unwrap();
    for verb in ["boots", "repairs"] {
        assert_eq!(run(folder.path(), verb, "absent").0, Some(0), "{verb}");
    }
}
