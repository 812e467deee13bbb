//! The executable on temporary folders.
#![cfg(test)]

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

const TORN: [(&str, &str); 4] = [
    ("kubelet/cpu_manager_state", ""),
    ("cni/results/net-1-eth0", "\0\0\0"),
    ("cni/networks/net/10.0.0.2", ""),
    ("cni/networks/net/fd00::2", ""),
];
const SOUND: [(&str, &str); 7] = [
    ("kubelet/memory_manager_state", "{}"),
    ("kubelet/dra_manager_state", "\0half"),
    ("kubelet/kubeadm-flags.env", ""),
    ("cni/networks/net/10.0.0.3", "sandbox\r\neth0"),
    ("cni/networks/net/lock", ""),
    ("cni/networks/net/last_reserved_ip.0", ""),
    ("elsewhere/10.0.0.4", ""),
];

fn node() -> TempDir {
    let root = TempDir::new().unwrap();
    for (path, content) in TORN.iter().chain(&SOUND) {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    symlink("../../elsewhere", root.path().join("cni/networks/link")).unwrap();
    symlink("../../elsewhere/10.0.0.4", root.path().join("cni/results/link")).unwrap();
    root
}

/// The exit code, and all that it said.
fn reaper(root: &Path, line: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_orphan-reaper"));
    command.args(line.split(' ')).args([
        "--kubelet-root=kubelet",
        "--cni-root=cni",
        "--runtime-endpoint=cri.sock",
    ]);
    let output =
        command.current_dir(root).env_clear().env("RELIGHT_CONFIG_DIR", root).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn torn_left(root: &Path) -> usize {
    for (path, content) in SOUND {
        assert_eq!(fs::read_to_string(root.join(path)).unwrap(), content, "{path}");
    }
    assert!(root.join("cni/results/link").is_symlink());
    TORN.iter().filter(|(path, _)| root.join(path).exists()).count()
}

#[test]
fn blank_files_go_and_nothing_else_does() {
    let root = node();
    for line in ["status", "run --once --dry-run"] {
        let (_, said) = reaper(root.path(), line);
        assert_eq!((said.matches("remove").count(), torn_left(root.path())), (4, 4), "{said}");
    }
    assert_eq!((reaper(root.path(), "run --once").0, torn_left(root.path())), (0, 0));
}

#[test]
fn a_link_in_place_of_a_cni_folder_is_not_followed() {
    let root = node();
    fs::rename(root.path().join("cni/results"), root.path().join("moved")).unwrap();
    symlink("../moved", root.path().join("cni/results")).unwrap();
    assert_eq!((reaper(root.path(), "run --once").0, torn_left(root.path())), (0, 1));
}

#[test]
fn a_runtime_that_does_not_answer_is_not_taken_for_an_idle_one() {
    let root = node();
    let _silent = UnixListener::bind(root.path().join("cri.sock")).unwrap();
    let (code, said) = reaper(root.path(), "run --once");
    assert_eq!((code, torn_left(root.path())), (3, 4));
    assert!(said.contains("unknown whether pods run"), "{said}");
}

#[test]
fn a_lease_stays_while_the_allocator_has_its_lock_and_stops_nothing_else() {
    let root = node();
    let lock = fs::File::open(root.path().join("cni/networks/net/lock")).unwrap();
    lock.lock().unwrap();
    assert_eq!((reaper(root.path(), "run --once").0, torn_left(root.path())), (1, 2));
}
