//! `csi-plugin recover`, on a pool in a temporary folder.

use std::fs;
use std::process::Command;

#[test]
fn a_name_from_the_disk_cannot_steer_the_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let pool = folder.path().join("pool");
    fs::create_dir_all(pool.join("live/v/data")).unwrap();
    fs::write(pool.join("pool.json"), include_str!("../fixtures/pool-v1/pool.json")).unwrap();
    let name = "a\u{9b}2J\u{202e}b";
    let record = serde_json::json!({
        "format": 1, "name": "v", "capacityBytes": 1, "backend": "directory",
        "claim": {"namespace": "n", "name": name, "uid": "1", "storageClass": "c", "accessModes": [], "mountOptions": []},
    });
    fs::write(pool.join("live/v/volume.json"), record.to_string()).unwrap();

    let output = Command::new(env!("CARGO_BIN_EXE_csi-plugin"))
        .args(["recover", "v", "--node-name", "here"])
        .env("RELIGHT_CONFIG_DIR", folder.path())
        .env("RELIGHT_KUBELET_ROOT", folder.path())
        .env("RELIGHT_POOL", pool)
        .output()
        .unwrap();
    assert!(output.status.success() && output.stdout.is_ascii(), "{output:?}");
    let list: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(list["items"][1]["metadata"]["name"], name);
}
