//! The executable on a temporary kubelet root.
#![cfg(test)]

use std::os::unix::net::UnixListener;
use std::process::Command;

#[test]
fn a_missing_kubeconfig_needs_attention_once_a_kubelet_runs() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    std::fs::create_dir(root.join("pod-resources")).unwrap();
    let _kubelet = UnixListener::bind(root.join("pod-resources/kubelet.sock")).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_pod-recovery"))
        .args(["status", "--kubelet-root=.", "--kubeconfig=absent", "--conf-dir=.", "--run-dir=."])
        .current_dir(root)
        .envs([("RELIGHT_CONFIG_DIR", root), ("RELIGHT_LAST_GOOD_DIR", root)])
        .output()
        .unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.code() == Some(3) && said.contains("set RELIGHT_KUBECONFIG"), "{said}");
}
