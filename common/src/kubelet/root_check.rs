//! Checks that a kubelet uses the root that a daemon was given. With a wrong one, it repairs nothing.

use std::path::PathBuf;
use std::time::Duration;

use super::Kubelet;
use crate::grpc::socket;
use crate::problem::{CommonCode, Problem};
use crate::report::OpenProblems;
use crate::time::Backoff;

/// Why no kubelet uses this root. One that is merely stopped or starting still counts as using it.
pub(crate) fn problem(kubelet: &Kubelet) -> Option<Problem> {
    if is_used(kubelet) {
        return None;
    }
    let root = kubelet.root().display();
    let sockets = fs_err::read("/proc/net/unix").unwrap_or_default();
    let other =
        roots_in(&String::from_utf8_lossy(&sockets)).find(|root| is_used(&Kubelet::at(root)));
    let remedy = match other {
        // It may have come up since the first check.
        Some(_) if is_used(kubelet) => return None,
        Some(other) => format!(
            "Set RELIGHT_KUBELET_ROOT={} in relight.env, and restart the daemons.",
            other.display()
        ),
        None if kubelet.pods().is_dir() => return None,
        None => "Start the kubelet, or set RELIGHT_KUBELET_ROOT to its --root-dir.".into(),
    };
    let message = format!("No kubelet uses {root}, so the daemon's work has no effect.");
    Some(Problem::error(CommonCode::WrongKubeletRoot, root, message, remedy).expected_at_boot())
}

/// Keeps that problem open for as long as it lasts, and returns once a kubelet serves the root.
pub(crate) async fn watch(kubelet: Kubelet, mut open: OpenProblems) {
    let mut backoff = Backoff::up_to(Duration::from_secs(30));
    while !is_used(&kubelet) {
        open.set(problem(&kubelet));
        tokio::time::sleep(backoff.pause()).await;
    }
}

/// The device plugins' socket proves nothing: every kubelet serves it under the default root.
fn is_used(kubelet: &Kubelet) -> bool {
    socket::is_served(&kubelet.pod_resources_socket()).unwrap_or(false)
}

/// The kubelets' roots in the kernel's table of sockets.
///
/// The kubelet binds its pod-resources socket to a random number and then renames it. The table keeps the number.
fn roots_in(sockets: &str) -> impl Iterator<Item = PathBuf> {
    sockets.lines().filter_map(|line| {
        let (root, name) = line.get(line.find(" /")? + 1..)?.rsplit_once("/pod-resources/")?;
        name.parse::<u64>().is_ok().then(|| root.into())
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_root_that_was_never_used_or_was_left_for_another_is_a_problem() {
        let folder = tempfile::tempdir().unwrap();
        let [old, new] = ["old", "the new"].map(|name| Kubelet::at(folder.path().join(name)));
        assert!(problem(&old).unwrap().is(CommonCode::WrongKubeletRoot));

        std::fs::create_dir_all(old.pods()).unwrap();
        std::fs::create_dir_all(new.root().join("pod-resources")).unwrap();
        std::fs::create_dir(old.root().join("device-plugins")).unwrap();
        let _devices = UnixListener::bind(old.root().join("device-plugins/kubelet.sock")).unwrap();
        let draft = new.root().join("pod-resources/123");
        let _kubelet = UnixListener::bind(&draft).unwrap();
        std::fs::rename(draft, new.pod_resources_socket()).unwrap();
        assert!(problem(&old).unwrap().remedy.contains("Set RELIGHT_KUBELET_ROOT=/"));
        assert_eq!(problem(&new), None);
    }

    #[test]
    fn roots_are_read_from_the_table_of_sockets() {
        let table = "Num       RefCount Protocol Flags    Type St Inode Path\n\
            0000: 00000002 00000000 00010000 0001 01 21 /run/containerd/containerd.sock\n\
            0000: 00000003 00000000 00000000 0001 03 22\n\
            0000: 00000002 00000000 00010000 0001 01 23 /data/a b/pod-resources/3141592\n";
        assert_eq!(roots_in(table).collect::<Vec<_>>(), [PathBuf::from("/data/a b")]);
    }
}
