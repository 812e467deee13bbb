//! The executable on a temporary kubelet root.
#![cfg(test)]

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Output};

use tempfile::TempDir;

fn watcher(root: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_plugin-watcher"));
    command
        .args(line.split(' '))
        .env_clear()
        .env("RELIGHT_CONFIG_DIR", root)
        .env("RELIGHT_KUBELET_ROOT", root);
    command
}

fn run(root: &Path, line: &str) -> Output {
    watcher(root, line).output().unwrap()
}

fn listen(root: &Path, path: &str) -> UnixListener {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    UnixListener::bind(path).unwrap()
}

/// A socket that was never open in this process, so that no child of another test can have inherited it.
fn dead(root: &Path, path: &str) {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    nix::sys::stat::mknod(&path, nix::sys::stat::SFlag::S_IFSOCK, nix::sys::stat::Mode::S_IRWXU, 0)
        .unwrap();
}

fn tree(root: &Path) -> Vec<String> {
    let found = Command::new("find")
        .args([".", "!", "-type", "d", "-printf", "%P\\0"])
        .current_dir(root)
        .output()
        .unwrap();
    let mut paths: Vec<_> =
        String::from_utf8(found.stdout).unwrap().split_terminator('\0').map(String::from).collect();
    paths.sort();
    paths
}

#[test]
fn dead_sockets_go_and_nothing_else_does() {
    let scratch = TempDir::new().unwrap();
    let root = scratch.path();
    let _live = listen(root, "plugins_registry/live.sock");
    dead(root, "plugins_registry/.hidden.sock");
    dead(root, "elsewhere/dead.sock");
    fs::write(root.join("plugins_registry/file.sock"), "").unwrap();
    symlink("../elsewhere", root.join("plugins_registry/folder-link")).unwrap();
    symlink("../elsewhere/dead.sock", root.join("plugins_registry/link.sock")).unwrap();
    let kept = tree(root);
    dead(root, "plugins_registry/de\nad\x1b[2J.sock");
    dead(root, "plugins_registry/a/.b/dead.sock");
    let all = tree(root);

    for line in ["status", "run --once --dry-run"] {
        let output = run(root, line);
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(said.matches("remove").count(), 2, "{said}");
        assert!(said.contains(r"de\nad\u{1b}[2J.sock"), "{said}");
        assert_eq!(tree(root), all);
    }
    assert_eq!(run(root, "run --once").status.code(), Some(0));
    assert_eq!(tree(root), kept);
}

#[test]
fn beside_a_running_kubelet_a_dead_socket_is_only_reported() {
    let scratch = TempDir::new().unwrap();
    let _kubelet = listen(scratch.path(), "pod-resources/kubelet.sock");
    dead(scratch.path(), "plugins_registry/dead.sock");
    assert_eq!(run(scratch.path(), "run --once").status.code(), Some(3));
    assert_eq!(tree(scratch.path()).len(), 2);
}

#[test]
fn a_flag_beats_the_environment_which_beats_the_files() {
    let scratch = TempDir::new().unwrap();
    let root = scratch.path();
    for name in ["file", "variable", "flag"] {
        dead(root, &format!("{name}/plugins_registry/from-the-{name}"));
    }
    fs::write(
        root.join("relight.env"),
        format!("\u{feff}RELIGHT_KUBELET_ROOT = {}/file\r\n", root.display()),
    )
    .unwrap();
    let says = |command: &mut Command, words| {
        String::from_utf8(command.current_dir(root).output().unwrap().stdout)
            .unwrap()
            .contains(words)
    };
    assert!(says(watcher(root, "status").env("RELIGHT_KUBELET_ROOT", ""), "from-the-file"));
    assert!(says(watcher(root, "status").env_remove("RELIGHT_KUBELET_ROOT"), "from-the-file"));
    assert!(says(
        watcher(root, "status").env("RELIGHT_KUBELET_ROOT", "variable"),
        "from-the-variable"
    ));
    assert!(says(
        watcher(root, "status --kubelet-root flag").env("RELIGHT_KUBELET_ROOT", "variable"),
        "from-the-flag"
    ));

    fs::write(root.join("plugin-watcher.env"), "RELIGHT_TYPO=1").unwrap();
    assert_eq!(run(root, "status").status.code(), Some(2));
}

#[test]
fn a_closed_pipe_is_no_panic() {
    let scratch = TempDir::new().unwrap();
    let (_, writer) = std::io::pipe().unwrap();
    assert_eq!(watcher(scratch.path(), "status").stdout(writer).status().unwrap().code(), Some(0));
}
