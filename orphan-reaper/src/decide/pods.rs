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
