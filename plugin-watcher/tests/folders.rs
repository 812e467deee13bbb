//! Runs the executable on a temporary kubelet root.
#![cfg(test)]

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

const STATE: &str = "state";

fn watcher(root: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_plugin-watcher"));
    command
        .args(line.split(' '))
        .env_clear()
        .env("RELIGHT_CONFIG_DIR", root)
        .env("RELIGHT_KUBELET_ROOT", root);
    command.env("RELIGHT_RUN_DIR", root.join("run")).env("RELIGHT_KUBECONFIG", root.join("none"));
    command.env("RELIGHT_STATE_DIR", root.join(STATE));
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
    paths.retain(|path| !path.starts_with(STATE));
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
    dead(root, "plugins/vendor/csi.sock");
    dead(root, "device-plugins/kubelet.sock");
    symlink("../device-plugins", root.join("plugins_registry/kubelets-own")).unwrap();
    let kept = tree(root);
    dead(root, "plugins_registry/de\nad\x1b[2J.sock");
    dead(root, "plugins_registry/a/.b/dead.sock");
    let all = tree(root);

    for (line, words) in [("status", "removes it"), ("run --once --dry-run", "would remove")] {
        let output = run(root, line);
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(said.matches(words).count(), 2, "{said}");
        assert!(said.contains(r"de\nad\u{1b}[2J.sock"), "{said}");
        assert_eq!(tree(root), all);
    }
    assert_eq!(
        run(root, "run --once").status.code(),
        Some(3),
        "the link and the silent socket need a person"
    );
    assert_eq!(tree(root), kept);
    let repairs = String::from_utf8(run(root, "repairs").stdout).unwrap();
    assert_eq!(repairs.matches("DeadSocket").count(), 2, "{repairs}");
}

/// A daemon that is killed when the test ends.
struct Daemon(std::process::Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// It gives up before the daemon's rescan would come, so only an event or a poll can make it pass.
fn await_removal(root: &Path, path: &str) {
    let started = Instant::now();
    while root.join(path).exists() {
        assert!(started.elapsed() < Duration::from_secs(25), "{path} is still there");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn beside_a_running_kubelet_a_dead_socket_stays_until_its_time() {
    let scratch = TempDir::new().unwrap();
    let root = scratch.path();
    let _kubelet = listen(root, "pod-resources/kubelet.sock");
    dead(root, "plugins_registry/dead.sock");
    // It has ended its first pass when it complains of this one.
    let _silent = listen(root, "plugins_registry/silent.sock");
    let mut patient = Daemon(
        watcher(root, "run --dead-after 1h --grace 0s").stderr(Stdio::piped()).spawn().unwrap(),
    );
    let first = BufReader::new(patient.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(
        first.contains("PluginNotAnswering") && root.join("plugins_registry/dead.sock").exists(),
        "{first}"
    );
    run(root, "run --once --dead-after 10ms");
    assert!(!root.join("plugins_registry/dead.sock").exists());
}

#[test]
fn a_plugin_that_misses_a_call_is_no_problem_within_the_grace_period() {
    let scratch = TempDir::new().unwrap();
    let root = scratch.path();
    let _kubelet = listen(root, "pod-resources/kubelet.sock");
    let _silent = listen(root, "plugins_registry/silent.sock");
    // This goes in a later pass than the first, which has logged its problems by then.
    dead(root, "plugins_registry/dead.sock");
    let mut daemon = watcher(root, "run --dead-after 10ms --grace 1h");
    let mut daemon = Daemon(daemon.stderr(Stdio::piped()).spawn().unwrap());
    let first = BufReader::new(daemon.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(first.contains("Removed the dead socket"), "{first}");
}

#[test]
fn it_follows_a_folder_that_is_absent_replaced_or_flooded() {
    let scratch = TempDir::new().unwrap();
    let root = &scratch.path().join("not/yet");
    let daemon = Daemon(watcher(root, "run").stderr(Stdio::null()).spawn().unwrap());
    let signal = |signal| kill(Pid::from_raw(daemon.0.id().cast_signed()), signal).unwrap();
    let leave_dead = |path| {
        dead(root, path);
        await_removal(root, path);
    };
    leave_dead("plugins_registry/a/first");
    fs::rename(root.join("plugins_registry"), root.join("old")).unwrap();
    leave_dead("plugins_registry/second");
    leave_dead("plugins_registry/third");

    signal(Signal::SIGSTOP);
    let queue: usize = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    let [here, there] =
        ["plugins_registry/.here", "plugins_registry/.there"].map(|name| root.join(name));
    fs::write(&here, "").unwrap();
    for _ in 0..queue.min(200_000) / 4 + 1 {
        fs::rename(&here, &there).and_then(|()| fs::rename(&there, &here)).unwrap();
    }
    dead(root, "plugins_registry/b/lost-in-the-flood");
    signal(Signal::SIGCONT);
    await_removal(root, "plugins_registry/b/lost-in-the-flood");
    // More than the events that are still queued could account for.
    for _ in 0..5 {
        leave_dead("plugins_registry/b/after-the-flood");
    }
}

#[test]
fn out_of_watches_it_says_so_and_rescans() {
    let scratch = TempDir::new().unwrap();
    let root = scratch.path();
    // In a user namespace of its own the limit is the daemon's alone.
    let script = r#"echo 0 >/proc/sys/user/max_inotify_watches && exec "$0" run"#;
    let mut starved = Command::new("unshare");
    starved.args(["-Ur", "sh", "-c", script, env!("CARGO_BIN_EXE_plugin-watcher")]);
    starved
        .envs(watcher(root, "run").get_envs().filter_map(|(key, value)| Some((key, value?))))
        .stderr(Stdio::piped());
    let mut daemon = Daemon(starved.spawn().unwrap());
    let first = BufReader::new(daemon.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(first.contains("fs.inotify.max_user_watches"), "{first}");
    dead(root, "plugins_registry/dead.sock");
    await_removal(root, "plugins_registry/dead.sock");
}

#[test]
fn a_repair_that_was_killed_half_way_is_finished_and_replaces_no_successor() {
    let scratch = TempDir::new().unwrap();
    let root = scratch.path();
    let stranded = listen(root, "plugins_registry/.relight-parked.a.sock");
    dead(root, "plugins_registry/.relight-parked.b.sock");
    let successor = listen(root, "plugins_registry/b.sock");
    run(root, "run --once");
    assert_eq!(tree(root), ["plugins_registry/a.sock", "plugins_registry/b.sock"]);
    for (listener, path) in
        [(stranded, "plugins_registry/a.sock"), (successor, "plugins_registry/b.sock")]
    {
        let _client = UnixStream::connect(root.join(path)).unwrap();
        listener.set_nonblocking(true).unwrap();
        listener.accept().unwrap();
    }
}

#[test]
fn the_stand_in_needs_a_socket_and_refuses_a_link_into_a_live_kubelets_folder() {
    let scratch = TempDir::new().unwrap();
    let [live, own] = ["live", "own"].map(|name| scratch.path().join(name));
    let _sockets = ["pod-resources/kubelet.sock", "plugins_registry/vendor/a.sock"]
        .map(|path| listen(&live, path));
    fs::create_dir_all(own.join("plugins_registry")).unwrap();
    assert_eq!(run(&own, "stand-in --once").status.code(), Some(3));
    symlink(live.join("plugins_registry/vendor/a.sock"), own.join("plugins_registry/a.sock"))
        .unwrap();
    assert_eq!(run(&own, "stand-in --once").status.code(), Some(1));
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
    fs::create_dir(scratch.path().join("pods")).unwrap();
    let (_, writer) = std::io::pipe().unwrap();
    assert_eq!(watcher(scratch.path(), "status").stdout(writer).status().unwrap().code(), Some(0));
}
