//! Decides how an orphaned pod folder is removed, or what keeps it from being removed.

use std::ffi::OsStr;
use std::path::Path;

use common::problem::Problem;
use common::text::shell_word;

use crate::code::Code;
use crate::look::folder::{self, Contents, Part, Role, Volume};
use crate::look::mounts::{InnerMount, PodMounts};
use crate::verdict::{Change, Plan, Step, Verdict};

pub const ORPHAN_REASON: &str = "neither the API server nor the runtime knows its pod";

/// The name of a CSI volume in the Node's `volumesInUse`.
pub fn name_in_use(volume: &Volume) -> Option<String> {
    let record = volume.record.as_ref()?;
    Some(format!("{}/{}^{}", volume.plugin, record.driver, record.handle))
}

/// An orphan whose grace period has passed.
#[derive(Debug)]
pub struct Orphan<'a> {
    pub pods: &'a Path,
    pub uid: &'a OsStr,
    pub contents: &'a Contents,
    pub mounts: &'a PodMounts,
    /// The entries of the Node's `volumesInUse` that no existing pod's CSI record explains.
    pub in_use: &'a [String],
}

impl Orphan<'_> {
    pub fn judge(&self, unmount: bool) -> Verdict {
        if let Some(problem) = self.unreadable().or_else(|| self.mounted_elsewhere()) {
            return Verdict::Report(problem);
        }
        let is_nested = |mount: &InnerMount| {
            let mut all = self.mounts.inside.iter();
            all.any(|outer| mount.path != outer.path && mount.path.starts_with(&outer.path))
        };
        let detachable =
            self.mounts.inside.iter().filter(|it| !is_nested(it) && self.may_detach(it));
        let detach = |mount: &InnerMount| Step::new(&mount.path, Change::Detach);
        let mut steps: Vec<_> = detachable.filter(|_| unmount).map(detach).collect();
        if steps.is_empty() {
            let in_use = self.contents.volumes.iter().find_map(|volume| self.volume_in_use(volume));
            if let Some(problem) = in_use.or_else(|| self.mounted()) {
                return Verdict::Report(problem);
            }
            steps = self.removal();
        }
        Verdict::Clear(Plan::new(Code::OrphanedPodFolder, self.pods, steps, ORPHAN_REASON))
    }

    /// Persistent volumes come first, so that a failure to save their files leaves the rest untouched.
    fn removal(&self) -> Vec<Step> {
        let steps = self.contents.parts.iter().filter_map(|(path, part)| {
            let change = match part {
                Part::Data => Change::QuarantineData,
                Part::Blank(stamp) => Change::Unlink(*stamp),
                Part::EmptyTree => Change::RemoveEmptyTree,
                Part::Ephemeral => Change::DeleteTree,
                Part::Layout => Change::Rmdir,
                Part::Record | Part::Mounted | Part::Unreadable(_) => return None,
            };
            Some(Step::new(path, change))
        });
        let mut steps: Vec<_> = steps.collect();
        steps.sort_by_key(|step| (step.change == Change::Rmdir, step.change == Change::DeleteTree));
        steps
    }

    /// The problem of a folder that cannot be removed. `why` continues "because".
    fn blocked(&self, code: Code, why: String, remedy: &str) -> Problem {
        let folder = self.pods.join(self.uid);
        let message = format!("The orphaned pod folder {} stays, because {why}.", folder.display());
        Problem::error(code, folder.display(), message, remedy)
    }

    fn unreadable(&self) -> Option<Problem> {
        self.contents.parts.iter().find_map(|(path, part)| {
            let Part::Unreadable(error) = part else { return None };
            let why = format!("its {} cannot be read ({error})", path_in_pod(path));
            Some(self.blocked(Code::PathUnreadable, why, "Check the disk and its filesystem."))
        })
    }

    fn mounted_elsewhere(&self) -> Option<Problem> {
        let why = format!("it is involved in the mount at {}", self.mounts.elsewhere.first()?);
        Some(self.blocked(Code::OrphanStillMounted, why, "Unmount that when nothing needs it."))
    }

    fn mounted(&self) -> Option<Problem> {
        let listed = self.mounts.inside.first();
        let scanned = self.contents.parts.iter().find(|(_, part)| *part == Part::Mounted);
        let path = listed.map(|mount| &mount.path).or(scanned.map(|(path, _)| path))?;
        let why = format!("its {} is mounted", path_in_pod(path));
        Some(if listed.is_some_and(|mount| self.may_detach(mount)) {
            let point = shell_word(self.pods.join(path).display());
            self.blocked(Code::OrphanStillMounted, why, "Unmount it, or set --unmount.")
                .with_command(format!("umount --lazy {point}"))
        } else {
            // No command is given, because unmounting this one can lose files or affect another mount.
            let remedy = "Save what you need from it, and unmount it by hand.";
            self.blocked(Code::OrphanStillMounted, why, remedy)
        })
    }

    /// Why the kubelet or a driver still has work to do on `volume`.
    fn volume_in_use(&self, volume: &Volume) -> Option<Problem> {
        let name = &volume.name;
        if let Some(record) = &volume.record {
            let why = format!("its volume {name} waits for the CSI driver {:?}", record.driver);
            // A block volume's record is shared with the pods that still exist.
            let remedy = if volume.block {
                "Start that driver. If it has gone for good, remove the link in the folder's \
                 volumeDevices."
            } else {
                "Start that driver. If it has gone for good, stop the kubelet, unmount the volume \
                 and remove its vol_data.json."
            };
            return Some(self.blocked(Code::OrphanVolumeInUse, why, remedy));
        }
        // A folder's name does not give the volume's, so any volume of the same plugin may be this one.
        let prefix = format!("{}/", volume.plugin);
        let listed = self.in_use.iter().find(|listed| listed.starts_with(&prefix))?;
        let why = format!("its volume {name} may be {listed}, which the Node lists in use");
        let remedy = "Read in the kubelet's log why it has not released the volume.";
        Some(self.blocked(Code::OrphanVolumeInUse, why, remedy))
    }

    /// Detaching a mount also detaches those below it, so each of them must be safe to lose.
    fn may_detach(&self, mount: &InnerMount) -> bool {
        let mut along =
            self.mounts.inside.iter().filter(|other| other.path.starts_with(&mount.path));
        along.all(|mount| !mount.has_shared_peer && self.is_expendable(mount))
    }

    fn is_expendable(&self, mount: &InnerMount) -> bool {
        let names = folder::within_pod(&mount.path);
        let is_in_use = |name: &str| {
            let mut volumes = self.contents.volumes.iter();
            volumes.any(|volume| volume.name == name && self.volume_in_use(volume).is_some())
        };
        match (folder::role(&names), names.as_slice()) {
            // Such a mount hides the records that tell whether a driver will come.
            (Role::Layout | Role::Record, _) => false,
            (_, ["volumes" | "volumeDevices", _, name, ..] | ["volume-subpaths", name, ..])
                if is_in_use(name) =>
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

/// `path` relative to its pod's folder.
fn path_in_pod(path: &Path) -> String {
    let names = folder::within_pod(path);
    if names.is_empty() { "folder".into() } else { names.join("/") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::look::formats::VolumeRecord;

    const VOLUME: &str = "a-1/volumes/kubernetes.io~csi/v/mount";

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
                (VOLUME.into(), Part::Data),
                ("a-1".into(), Part::Layout),
            ],
        };
        let mut case = Case { contents, mounts: PodMounts::default(), in_use: Vec::new() };
        change(&mut case);
        let Case { contents, mounts, in_use } = &case;
        match (Orphan { pods: Path::new("pods"), uid: "a-1".as_ref(), contents, mounts, in_use })
            .judge(unmount)
        {
            Verdict::Clear(plan) => Some(plan.steps.into_iter().map(|step| step.change).collect()),
            _ => None,
        }
    }

    fn mount(path: &str) -> InnerMount {
        InnerMount { path: path.into(), volatile: false, has_shared_peer: false }
    }

    fn record(case: &mut Case) {
        case.contents.volumes[0].record =
            Some(VolumeRecord { driver: "d".into(), handle: "h".into() });
    }

    #[test]
    fn a_volumes_files_are_quarantined_before_anything_is_deleted() {
        assert_eq!(
            steps(false, |_| {}).unwrap(),
            [Change::QuarantineData, Change::DeleteTree, Change::Rmdir]
        );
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
            |case| case.mounts.inside[0].has_shared_peer = true,
            |case| case.mounts.inside[0].path = "a-1/volumes".into(),
            |case| {
                case.mounts
                    .inside
                    .push(InnerMount { volatile: true, ..mount(&format!("{VOLUME}/x")) })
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
