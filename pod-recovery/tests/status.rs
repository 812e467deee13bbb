//! `status` on a temporary kubelet root.
#![cfg(test)]

use std::os::unix::net::UnixListener;
use std::process::Command;

use serde_json::Value;

/// What needs attention beside a kubelet, with no runtime. The file `empty` is there.
fn attention(kubeconfig: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    std::fs::write(root.join("empty"), "").unwrap();
    std::fs::create_dir(root.join("pod-resources")).unwrap();
    let _kubelet = UnixListener::bind(root.join("pod-resources/kubelet.sock")).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_pod-recovery"))
        .args(["status", "--output=json", "--kubeconfig", kubeconfig, "--node-name=node"])
        .args(["--kubelet-root=.", "--runtime-endpoint=cri.sock", "--conf-dir=.", "--run-dir=."])
        .current_dir(root)
        .envs([("RELIGHT_CONFIG_DIR", root), ("RELIGHT_STATE_DIR", root)])
        .output()
        .unwrap();
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["attention"].to_string()
}

#[test]
fn a_missing_kubeconfig_needs_attention_once_a_kubelet_runs() {
    assert!(attention("absent").contains("set RELIGHT_KUBECONFIG"));
}

#[test]
fn a_runtime_that_cannot_be_reached_needs_attention_before_any_pod_is_due() {
    assert!(attention("empty").contains("--runtime-endpoint"));
}
