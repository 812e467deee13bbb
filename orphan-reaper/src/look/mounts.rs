//! Finds the mounts that concern each pod's folder, from the kernel's mount tables.
//!
//! A mount is located by the filesystem that it lies on, and not by its path. That also finds it under a
//! second name of the kubelet's root, and in other mount namespaces, where our `rmdir` would detach it.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use common::disk::mountinfo::{self, Mount};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

#[derive(Clone, Debug, Default)]
pub struct PodMounts {
    /// The mounts in the folder, as this process sees it through `pods/`.
    pub inside: Vec<InnerMount>,
    /// Where else a part of the folder is mounted, or has something mounted on it.
    pub elsewhere: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct InnerMount {
    /// Relative to `pods/`.
    pub path: PathBuf,
    /// It has files that exist only in memory, and no mount outside the pods would keep them.
    pub volatile: bool,
    /// It is on a shared bind mount, so unmounting it would also unmount the original at the source.
    pub has_shared_peer: bool,
}

/// Reads the tables again whenever ours has changed, as a pass can be long.
#[derive(Debug)]
pub struct Mounts {
    pods: PathBuf,
    table: fs_err::File,
    by_pod: Option<HashMap<OsString, PodMounts>>,
}

impl Mounts {
    pub fn under(pods: &Path) -> io::Result<Self> {
        let pods = fs_err::canonicalize(pods)?;
        Ok(Self { pods, table: fs_err::File::open("/proc/self/mountinfo")?, by_pod: None })
    }

    pub fn of(&mut self, uid: &OsStr) -> io::Result<PodMounts> {
        let changed =
            poll(&mut [PollFd::new(&self.table, PollFlags::PRI)], Some(&Timespec::default()));
        let known = self.by_pod.take().filter(|_| changed == Ok(0));
        let by_pod = known.map_or_else(|| index(&self.pods), Ok)?;
        Ok(self.by_pod.insert(by_pod).get(uid).cloned().unwrap_or_default())
    }
}

/// Where `pods/` is, as a filesystem and a path in it. Those are the same in every namespace.
struct PodsFolder {
    device: u64,
    within: PathBuf,
}

/// A mount that lies in a pod's folder.
struct Place {
    /// Relative to `pods/`.
    path: PathBuf,
    /// The mount through which `pods/` is seen there.
    through: u64,
}

impl PodsFolder {
    /// `path` on `mount`, relative to `pods/`, if it is in a pod's folder.
    fn locate(&self, mount: &Mount, path: &Path) -> Option<PathBuf> {
        let path = mount.root.join(path).strip_prefix(&self.within).ok()?.to_owned();
        (mount.device == self.device && path.iter().next().is_some()).then_some(path)
    }

    /// Pairs each mount with its place in a pod's folder, if it or a mount that it lies on has one.
    fn places<'a>(&self, table: &'a [Mount]) -> Vec<(&'a Mount, Option<Place>)> {
        let by_id: HashMap<_, _> = table.iter().map(|mount| (mount.id, mount)).collect();
        let below =
            |mount: &Mount| by_id.get(&mount.parent).copied().filter(|it| it.id != mount.id);
        let place = |mount: &'a Mount| {
            let chain = std::iter::successors(Some(mount), |it| below(it)).take(table.len());
            let places = chain.filter_map(|upper| {
                let lower = below(upper)?;
                self.locate(lower, upper.point.strip_prefix(&lower.point).ok()?)?;
                let path = self.locate(lower, mount.point.strip_prefix(&lower.point).ok()?)?;
                Some(Place { path, through: lower.id })
            });
            (mount, places.last())
        };
        table.iter().map(place).collect()
    }
}

/// Reads the mount tables of all namespaces, and sorts the mounts by pod UID.
fn index(pods: &Path) -> io::Result<HashMap<OsString, PodMounts>> {
    let table = mountinfo::read()?;
    let (own, within) = mountinfo::holding(pods, &table)
        .and_then(|own| Some((own, own.root.join(pods.strip_prefix(&own.point).ok()?))))
        .ok_or_else(|| io::Error::other("the mount that holds it is not in the table of mounts"))?;
    let pods_folder = PodsFolder { device: own.device, within };
    let ours = pods_folder.places(&table);
    let uid = |path: &Path| path.iter().next().unwrap_or_default().to_owned();
    let inside = ours.iter().filter_map(|(mount, place)| {
        Some((*mount, &place.as_ref().filter(|place| place.through == own.id)?.path))
    });
    let originals: HashSet<_> =
        inside.clone().map(|(it, path)| (path, it.device, &it.root)).collect();

    let mut by_pod: HashMap<_, PodMounts> = HashMap::new();
    let mut shared_outside = HashSet::new();
    let mut find_elsewhere = |mounts: &[(&Mount, Option<Place>)], suffix: &str| {
        for (mount, place) in mounts {
            let host = place.as_ref().map(|place| uid(&place.path));
            shared_outside.extend(mount.peer_group.filter(|_| host.is_none()));
            let source = pods_folder.locate(mount, Path::new("")).map(|path| uid(&path));
            // A propagated copy is no obstacle, as it is unmounted with its original.
            let is_ours = place
                .as_ref()
                .is_some_and(|it| originals.contains(&(&it.path, mount.device, &mount.root)));
            let source = source.filter(|source| Some(source) != host.as_ref());
            for pod in source.into_iter().chain(host.filter(|_| !is_ours)) {
                let point = format!("{}{suffix}", mount.point.display());
                by_pod.entry(pod).or_default().elsewhere.push(point);
            }
        }
    };
    find_elsewhere(&ours, "");
    for process in other_namespaces()? {
        // It may have ended meanwhile.
        if let Ok(table) = mountinfo::read_of(&process) {
            let suffix = format!(" (as process {process} sees it)");
            find_elsewhere(&pods_folder.places(&table), &suffix);
        }
    }

    let by_id: HashMap<_, _> = table.iter().map(|mount| (mount.id, mount)).collect();
    let mut devices_at: HashMap<&Path, Vec<u64>> = HashMap::new();
    for mount in table.iter().filter(|mount| mount.point.starts_with(pods)) {
        devices_at.entry(&mount.point).or_default().push(mount.device);
    }
    let outside = ours.iter().filter(|(_, place)| place.is_none());
    let outside: HashSet<_> = outside.map(|(it, _)| (it.device, it.root.as_path())).collect();
    for (mount, path) in inside {
        let is_kept = || mount.root.ancestors().any(|root| outside.contains(&(mount.device, root)));
        // Reading through a mount that covers it could hang, as that may be dead.
        let is_covered = || {
            let above = mount.point.ancestors().filter_map(|point| devices_at.get(point));
            above.flatten().any(|device| *device != mount.device)
        };
        let is_empty =
            || !is_covered() && mount.point.read_dir().is_ok_and(|mut it| it.next().is_none());
        let volatile = matches!(&*mount.filesystem, "tmpfs" | "ramfs") && !is_kept() && !is_empty();
        let below = by_id.get(&mount.parent).filter(|below| below.id != own.id);
        let has_shared_peer =
            below.and_then(|it| it.peer_group).is_some_and(|it| shared_outside.contains(&it));
        let inner = InnerMount { path: path.clone(), volatile, has_shared_peer };
        by_pod.entry(uid(path)).or_default().inside.push(inner);
    }
    Ok(by_pod)
}

/// One process of each mount namespace but ours.
fn other_namespaces() -> io::Result<Vec<String>> {
    let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    let mut seen: HashSet<_> = namespace("self").into_iter().collect();
    let names =
        fs_err::read_dir("/proc")?.flatten().filter_map(|it| it.file_name().into_string().ok());
    let processes = names.filter(|name| name.parse::<u32>().is_ok());
    Ok(processes.filter(|process| namespace(process).is_none_or(|it| seen.insert(it))).collect())
}
