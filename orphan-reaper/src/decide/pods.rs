//! Whether a pod's folder is an orphan, and how an orphan's is taken apart.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use crate::look::cluster::Cluster;
use crate::look::folder::{self, Contents, Part, Role, Volume};
use crate::look::mounts::{Inside, PodMounts};
use crate::look::runtime::Sandboxes;
use crate::verdict::{Change, Plan, Problem, Step, Verdict};

pub const ORPHAN: &str = "neither the API server nor the runtime knows its pod";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// With the reason.
    Kept(&'static str),
    /// A witness has not answered.
    Unknown,
    Orphan,
}

pub fn standing(uid: &OsStr, runtime: Option<&Sandboxes>, cluster: Option<&Cluster>) -> Standing {
    let uid = uid.to_string_lossy();
    if cluster.is_some_and(|cluster| cluster.pods.contains_key(&*uid)) {
        Standing::Kept("the API server knows its pod")
    } else if runtime.is_some_and(|runtime| runtime.pods.contains_key(&*uid)) {
        Standing::Kept("the runtime knows its pod")
    } else if may_be_static(&uid) {
        Standing::Kept("its name is no UID from the API server, so it may be a static pod's")
    } else if runtime.is_some() && cluster.is_some() {
        Standing::Orphan
    } else {
        Standing::Unknown
    }
}

/// A static pod's folder is named by a hash, and the pod may have neither a mirror nor a sandbox.
pub fn may_be_static(uid: &str) -> bool {
    !uid.contains('-')
}

/// A manifest may set a static pod's UID itself. The kubelet ends such a pod's name with the node's,
/// and keeps its log folder for as long as it has the pod.
pub fn orphan_unless_static(name_in_logs: Option<&str>, node: &str) -> Standing {
    let stem = name_in_logs.and_then(|name| name.strip_suffix(node));
    if stem.is_some_and(|stem| stem.ends_with('-')) {
        Standing::Kept("its log folder is named like a static pod's")
    } else {
        Standing::Orphan
    }
}

/// Whether `runtime` is the one that the kubelet uses. Any other knows no pod at all.
pub fn is_the_kubelets(
    runtime: &Sandboxes,
    cluster: Option<&Cluster>,
    folders: Option<&[OsString]>,
) -> bool {
    let knows = |uid: &str| runtime.pods.contains_key(uid);
    match (cluster, folders) {
        (Some(Cluster { pods, .. }), _) => {
            pods.keys().any(|uid| knows(uid)) || !pods.values().any(|pod| pod.running)
        }
        (None, Some([])) => true,
        (None, Some(folders)) => folders.iter().filter_map(|uid| uid.to_str()).any(knows),
        (None, None) => !runtime.ids.is_empty(),
    }
}

/// For a pod whose deletion is overdue. The kubelet may have removed the folder of the very volume
/// that it is stuck on, so it is enough that no other volume is left to explain the wait.
pub fn stuck_without_record(volumes: &[Volume]) -> Option<Problem> {
    let lacks_record = |it: &Volume| it.plugin == "kubernetes.io/csi" && it.record.is_none();
    volumes.iter().all(lacks_record).then(|| {
        Problem::new(
            "this pod is stuck Terminating, and has no vol_data.json, without which the kubelet \
             cannot release a CSI volume",
            "unmount whatever is still mounted in its folder, and restart the kubelet",
        )
    })
}

/// A CSI volume as the Node's `volumesInUse` has it.
pub fn name_in_use(volume: &Volume) -> Option<String> {
    let record = volume.record.as_ref()?;
    Some(format!("{}/{}^{}", volume.plugin, record.driver, record.handle))
}

/// An orphan whose grace period has passed.
#[derive(Debug)]
pub struct Orphan<'a> {
    pub pods: &'a Path,
    pub contents: &'a Contents,
    pub mounts: &'a PodMounts,
    /// The Node's volumes in use, but for those that a living pod's record accounts for.
    pub in_use: &'a [String],
}

impl Orphan<'_> {
    pub fn judge(&self, unmount: bool) -> Verdict {
        if let Some(problem) = self.unreadable().or_else(|| self.mounted_elsewhere()) {
            return Verdict::Report(problem);
        }
        let is_nested = |mount: &Inside| {
            let mut all = self.mounts.inside.iter();
            all.any(|outer| mount.path != outer.path && mount.path.starts_with(&outer.path))
        };
        let detachable =
            self.mounts.inside.iter().filter(|it| !is_nested(it) && self.may_detach(it));
        let detach = |mount: &Inside| Step { path: mount.path.clone(), change: Change::Detach };
        let mut steps: Vec<_> = detachable.filter(|_| unmount).map(detach).collect();
        if steps.is_empty() {
            let claim = self.contents.volumes.iter().find_map(|volume| self.claim(volume));
            if let Some(problem) = claim.or_else(|| self.mounted()) {
                return Verdict::Report(problem);
            }
            steps = self.removal();
        }
        Verdict::Clear(Plan { base: self.pods.into(), lock: None, steps, why: ORPHAN.into() })
    }

    /// What may matter is dealt with first, so that a failure there leaves the rest as it is.
    fn removal(&self) -> Vec<Step> {
        let steps = self.contents.parts.iter().filter_map(|(path, part)| {
            let change = match part {
                Part::Files => Change::Rescue,
                Part::Blank(stamp) => Change::Unlink(*stamp),
                Part::Hollow => Change::Prune,
                Part::Ephemeral => Change::Delete,
                Part::Frame => Change::Rmdir,
                Part::Record | Part::Mounted | Part::Unreadable(_) => return None,
            };
            Some(Step { path: path.clone(), change })
        });
        let mut steps: Vec<_> = steps.collect();
        steps.sort_by_key(|step| (step.change == Change::Rmdir, step.change == Change::Delete));
        steps
    }

    fn unreadable(&self) -> Option<Problem> {
        self.contents.parts.iter().find_map(|(path, part)| {
            let Part::Unreadable(error) = part else { return None };
            Some(Problem::new(
                format!("this orphan's {} cannot be read ({error})", inner(path)),
                "check the disk and its filesystem, and the folder goes once it can be read",
            ))
        })
    }

    fn mounted_elsewhere(&self) -> Option<Problem> {
        let point = self.mounts.elsewhere.first()?;
        Some(Problem::new(
            format!("this orphan is involved in the mount at {point}"),
            "unmount that when nothing needs it, and the folder goes by itself",
        ))
    }

    fn mounted(&self) -> Option<Problem> {
        let met = self.contents.parts.iter().filter(|(_, part)| *part == Part::Mounted);
        let (path, way_out) = match self.mounts.inside.first() {
            Some(mount) if self.may_detach(mount) => {
                (&mount.path, "unmount it, or set --unmount, and the folder goes by itself")
            }
            listed => (
                listed.map(|mount| &mount.path).or(met.map(|(path, _)| path).next())?,
                "save what you need from it and unmount it by hand, and the folder goes by itself",
            ),
        };
        Some(Problem::new(format!("this orphan's {} is mounted", inner(path)), way_out))
    }

    /// Why the kubelet or a driver still has work to do on `volume`.
    fn claim(&self, volume: &Volume) -> Option<Problem> {
        let name = &volume.name;
        if let Some(record) = &volume.record {
            let what =
                format!("this orphan's volume {name} waits for the CSI driver {:?}", record.driver);
            // A block volume's record is shared with the pods that live.
            let way_out = if volume.block {
                "start that driver; if it has gone for good, remove the link in the orphan's volumeDevices"
            } else {
                "start that driver; if it has gone for good, stop the kubelet, unmount the volume \
                 and remove its vol_data.json"
            };
            return Some(Problem::new(what, way_out));
        }
        // A folder's name does not give the volume's, so any of the same plugin may be the one.
        let prefix = format!("{}/", volume.plugin);
        let listed = self.in_use.iter().find(|listed| listed.starts_with(&prefix))?;
        Some(Problem::new(
            format!("this orphan's volume {name} may be {listed}, which the Node lists in use"),
            "the kubelet's log says why it has not released the volume; the folder goes once it has",
        ))
    }

    /// Detaching a mount takes along all that are on it.
    fn may_detach(&self, mount: &Inside) -> bool {
        let mut along =
            self.mounts.inside.iter().filter(|other| other.path.starts_with(&mount.path));
        along.all(|mount| !mount.has_twin && self.is_expendable(mount))
    }

    fn is_expendable(&self, mount: &Inside) -> bool {
        let names = folder::within_pod(&mount.path);
        let is_claimed = |name: &str| {
            let mut volumes = self.contents.volumes.iter();
            volumes.any(|volume| volume.name == name && self.claim(volume).is_some())
        };
        match (folder::role(&names), names.as_slice()) {
            // Such a mount hides the records that tell whether a driver will come.
            (Role::Frame | Role::Record, _) => false,
            (_, ["volumes" | "volumeDevices", _, name, ..] | ["volume-subpaths", name, ..])
                if is_claimed(name) =>
            {
                false
            }
            (Role::Ephemeral, _) => true,
            (_, ["volume-subpaths", name, ..]) if self.is_ephemeral(name) => true,
            _ => !mount.volatile,
        }
    }

    fn is_ephemeral(&self, volume: &str) -> bool {
        self.contents.parts.iter().any(|(path, part)| {
            *part == Part::Ephemeral
                && matches!(folder::within_pod(path).as_slice(), ["volumes", _, name] if *name == volume)
        })
    }
}

/// A path as seen from its pod's folder.
fn inner(path: &Path) -> String {
    let names = folder::within_pod(path);
    if names.is_empty() { "folder".into() } else { names.join("/") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::look::cluster::Known;
    use crate::look::formats::VolumeRecord;

    const VOLUME: &str = "a-1/volumes/kubernetes.io~csi/v/mount";

    fn runtime(uid: &str) -> Sandboxes {
        Sandboxes { pods: [(uid.into(), "ns/pod".into())].into(), ..Sandboxes::default() }
    }

    fn cluster(uid: &str) -> Cluster {
        let pod = Known { name: "ns/pod".into(), running: true, overdue: false };
        Cluster { pods: [(uid.into(), pod)].into(), ..Cluster::default() }
    }

    #[test]
    fn a_folder_is_an_orphan_only_if_both_witnesses_answer_and_neither_knows_it() {
        let (runtime, cluster) = (runtime("running-1"), cluster("listed-1"));
        let is_orphan = |uid: &str, runtime, cluster| {
            standing(uid.as_ref(), runtime, cluster) == Standing::Orphan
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
        let is_orphan = |name| orphan_unless_static(name, "edge") == Standing::Orphan;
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

    /// An orphan with an emptyDir and a CSI volume, which nothing keeps from going.
    struct Case {
        contents: Contents,
        mounts: PodMounts,
        in_use: Vec<String>,
    }

    /// The steps for that orphan after `change`, or `None` if it is only reported.
    fn steps(unmount: bool, change: impl FnOnce(&mut Case)) -> Option<Vec<Change>> {
        let plugin = "kubernetes.io/csi".into();
        let contents = Contents {
            volumes: vec![Volume { name: "v".into(), plugin, block: false, record: None }],
            parts: vec![
                ("a-1/volumes/kubernetes.io~empty-dir/e".into(), Part::Ephemeral),
                (VOLUME.into(), Part::Files),
                ("a-1".into(), Part::Frame),
            ],
        };
        let mut case = Case { contents, mounts: PodMounts::default(), in_use: Vec::new() };
        change(&mut case);
        let Case { contents, mounts, in_use } = &case;
        match (Orphan { pods: Path::new("pods"), contents, mounts, in_use }).judge(unmount) {
            Verdict::Clear(plan) => Some(plan.steps.into_iter().map(|step| step.change).collect()),
            _ => None,
        }
    }

    fn mount(path: &str) -> Inside {
        Inside { path: path.into(), volatile: false, has_twin: false }
    }

    fn record(case: &mut Case) {
        case.contents.volumes[0].record =
            Some(VolumeRecord { driver: "d".into(), handle: "h".into() });
    }

    #[test]
    fn a_volumes_files_are_rescued_before_anything_is_deleted() {
        assert_eq!(steps(false, |_| {}).unwrap(), [Change::Rescue, Change::Delete, Change::Rmdir]);
    }

    #[test]
    fn each_obstacle_alone_keeps_an_orphan_whole() {
        let obstacles: [fn(&mut Case); 6] = [
            |case| case.contents.parts[1].1 = Part::Unreadable("EIO".into()),
            |case| case.contents.parts[1].1 = Part::Mounted,
            |case| case.mounts.inside.push(mount(VOLUME)),
            |case| case.mounts.elsewhere.push("/mnt".into()),
            |case| case.in_use.push("kubernetes.io/csi/d^h".into()),
            record,
        ];
        for (index, obstacle) in obstacles.into_iter().enumerate() {
            assert_eq!(steps(false, obstacle), None, "obstacle {index}");
        }
    }

    #[test]
    fn a_mount_is_detached_only_if_nothing_is_lost_or_hidden_by_that() {
        let plain = steps(true, |case| case.mounts.inside.push(mount(VOLUME)));
        assert_eq!(plain.unwrap(), [Change::Detach]);
        let reasons: [fn(&mut Case); 5] = [
            |case| case.mounts.inside[0].volatile = true,
            |case| case.mounts.inside[0].has_twin = true,
            |case| case.mounts.inside[0].path = "a-1/volumes".into(),
            |case| {
                case.mounts.inside.push(Inside { volatile: true, ..mount(&format!("{VOLUME}/x")) })
            },
            record,
        ];
        for (index, reason) in reasons.into_iter().enumerate() {
            let steps = steps(true, |case| {
                case.mounts.inside.push(mount(VOLUME));
                reason(case);
            });
            assert_eq!(steps, None, "reason {index}");
        }
    }
}
