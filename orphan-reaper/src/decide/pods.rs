//! Decides whether a pod folder is an orphan, which means that its pod no longer exists.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use common::problem::Problem;

use crate::code::Code;
use crate::look::cluster::Cluster;
use crate::look::folder::Volume;
use crate::look::runtime::Sandboxes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FolderState {
    /// The pod exists, or may. The text is the reason.
    Kept(&'static str),
    /// The runtime or the API server has not answered.
    Unknown,
    Orphan,
}

/// `runtime` and `cluster` are `None` if they have not answered.
pub fn folder_state(
    uid: &OsStr,
    runtime: Option<&Sandboxes>,
    cluster: Option<&Cluster>,
) -> FolderState {
    let uid = uid.to_string_lossy();
    if cluster.is_some_and(|cluster| cluster.pods.contains_key(&*uid)) {
        FolderState::Kept("the API server knows its pod")
    } else if runtime.is_some_and(|runtime| runtime.pods.contains_key(&*uid)) {
        FolderState::Kept("the runtime knows its pod")
    } else if may_be_static(&uid) {
        FolderState::Kept("it may be a static pod's, as its name has no dash")
    } else if runtime.is_some() && cluster.is_some() {
        FolderState::Orphan
    } else {
        FolderState::Unknown
    }
}

/// A static pod's folder is named by a hash, and the pod may have neither a mirror nor a sandbox.
pub fn may_be_static(uid: &str) -> bool {
    !uid.contains('-')
}

/// A manifest may set a static pod's UID itself. The kubelet ends such a pod's name with the node's,
/// and keeps its log folder for as long as it has the pod.
pub fn orphan_unless_static(name_in_logs: Option<&str>, node: &str) -> FolderState {
    let stem = name_in_logs.and_then(|name| name.strip_suffix(node));
    if stem.is_some_and(|stem| stem.ends_with('-')) {
        FolderState::Kept("its log folder is named like a static pod's")
    } else {
        FolderState::Orphan
    }
}

/// Whether `runtime` is the one that the kubelet uses. Any other would make every pod seem gone.
pub fn is_the_kubelets(
    runtime: &Sandboxes,
    cluster: Option<&Cluster>,
    folders: Option<&[OsString]>,
) -> bool {
    let knows = |uid: &str| runtime.pods.contains_key(uid);
    match (cluster, folders) {
        (Some(Cluster { pods, .. }), _) => {
            // With no running pod, the right runtime may know none either.
            pods.keys().any(|uid| knows(uid)) || !pods.values().any(|pod| pod.is_running)
        }
        (None, Some([])) => true,
        (None, Some(folders)) => folders.iter().filter_map(|uid| uid.to_str()).any(knows),
        (None, None) => !runtime.ids.is_empty(),
    }
}

/// Whether lost CSI records explain why a deleted pod has not gone: no volume with a record is left.
///
/// It is true for a pod with no volumes at all, because the kubelet may already have removed the folder
/// of the volume that it is stuck on.
pub fn has_lost_volume_records(volumes: &[Volume]) -> bool {
    volumes.iter().all(|volume| volume.plugin == "kubernetes.io/csi" && volume.record.is_none())
}

pub fn stuck_without_record(folder: &Path, pod: &str) -> Problem {
    let folder = folder.display();
    let message = format!(
        "The pod {pod} is stuck Terminating, because {folder} has no vol_data.json, without which \
         the kubelet cannot release a CSI volume."
    );
    let remedy = "Unmount whatever is still mounted in that folder, and restart the kubelet.";
    Problem::error(Code::PodStuckWithoutVolumeRecord, folder, message, remedy)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::look::cluster::ApiPod;

    fn runtime(uid: &str) -> Sandboxes {
        Sandboxes { pods: [(uid.into(), "ns/pod".into())].into(), ..Sandboxes::default() }
    }

    fn cluster(uid: &str) -> Cluster {
        let pod = ApiPod { name: "ns/pod".into(), is_running: true, is_deletion_overdue: false };
        Cluster { pods: [(uid.into(), pod)].into(), ..Cluster::default() }
    }

    #[test]
    fn a_folder_is_an_orphan_only_if_the_runtime_and_the_api_server_answer_and_neither_knows_it() {
        let (runtime, cluster) = (runtime("running-1"), cluster("listed-1"));
        let is_orphan = |uid: &str, runtime, cluster| {
            folder_state(uid.as_ref(), runtime, cluster) == FolderState::Orphan
        };
        assert!(is_orphan("dead-1", Some(&runtime), Some(&cluster)));
        assert!(!is_orphan("dead-1", None, Some(&cluster)));
        assert!(!is_orphan("dead-1", Some(&runtime), None));
        for uid in ["running-1", "listed-1", "5a71c0de"] {
            assert!(!is_orphan(uid, Some(&runtime), Some(&cluster)), "{uid}");
        }
    }

    #[test]
    fn a_static_pod_with_a_uid_of_its_own_is_no_orphan_while_it_has_a_log_folder() {
        let is_orphan = |name| orphan_unless_static(name, "edge") == FolderState::Orphan;
        assert!(!is_orphan(Some("kube-system/etcd-edge")));
        assert!(is_orphan(Some("shop/ledge")) && is_orphan(None));
    }

    #[test]
    fn a_runtime_that_knows_none_of_the_pods_is_not_the_kubelets() {
        let (cluster, folders) = (cluster("a-1"), ["a-1".into()]);
        for (uid, expected) in [("a-1", true), ("other-1", false)] {
            assert_eq!(is_the_kubelets(&runtime(uid), Some(&cluster), None), expected);
            assert_eq!(is_the_kubelets(&runtime(uid), None, Some(&folders)), expected);
        }
        assert!(!is_the_kubelets(&Sandboxes::default(), None, None));
    }
}
