//! Whether a kubelet uses the root that a daemon was given. With a wrong one, all its work is idle.

use std::path::PathBuf;
use std::time::Duration;

use crate::backoff::Backoff;
use crate::kubelet::Kubelet;
use crate::logging::Lasting;

/// Why no kubelet uses this root. One that is merely stopped or starting still counts as using it.
pub(crate) fn problem(kubelet: &Kubelet) -> Option<String> {
    if kubelet.is_running().unwrap_or(false) {
        return None;
    }
    let root = kubelet.root().display();
    let sockets = fs_err::read("/proc/net/unix").unwrap_or_default();
    let other = roots_in(&String::from_utf8_lossy(&sockets))
        .find(|root| Kubelet::at(root).is_running().unwrap_or(false));
    match other {
        // It may have come up since the first look.
        Some(_) if kubelet.is_running().unwrap_or(false) => None,
        Some(other) => Some(format!(
            "no kubelet uses {root}; set RELIGHT_KUBELET_ROOT={} in relight.env, and restart the daemons",
            other.display()
        )),
        None if kubelet.pods().is_dir() => None,
        None => Some(format!(
            "no kubelet uses {root} yet; start the kubelet, or set RELIGHT_KUBELET_ROOT to its --root-dir"
        )),
    }
}

/// Logs that problem for as long as it lasts. It ends once a kubelet serves the root.
pub(crate) async fn watch(kubelet: Kubelet) {
    let mut lasting = Lasting::default();
    let mut backoff = Backoff::up_to(Duration::from_secs(30));
    while !kubelet.is_running().unwrap_or(false) {
        lasting.set_with_waits([], problem(&kubelet));
        tokio::time::sleep(backoff.pause()).await;
    }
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
        assert!(problem(&old).unwrap().starts_with("no kubelet uses"));

        std::fs::create_dir_all(old.pods()).unwrap();
        std::fs::create_dir_all(new.root().join("pod-resources")).unwrap();
        let draft = new.root().join("pod-resources/123");
        let _kubelet = UnixListener::bind(&draft).unwrap();
        std::fs::rename(draft, new.pod_resources_socket()).unwrap();
        assert!(problem(&old).unwrap().contains("set RELIGHT_KUBELET_ROOT=/"));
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
