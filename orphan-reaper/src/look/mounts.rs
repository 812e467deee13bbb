//! The mounts that concern each pod's folder, from the kernel's table alone.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use common::mountinfo::{self, Mount};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

#[derive(Debug, Default)]
pub struct PodMounts {
    /// In the order of the table, so each comes after the one that it is on.
    pub inside: Vec<Inside>,
    /// Where a part of the folder is mounted outside it.
    pub elsewhere: Vec<PathBuf>,
}

#[derive(Debug)]
pub struct Inside {
    /// Relative to `pods/`.
    pub path: PathBuf,
    /// Its files exist only in memory, and no mount outside `pods/` would keep them.
    pub volatile: bool,
    /// It is on a bind mount, and unmounting it would unmount its twin at that mount's source.
    pub has_twin: bool,
}

/// Reads the table again whenever it has changed, as a pass can be long.
#[derive(Debug)]
pub struct Mounts {
    pods: PathBuf,
    table: fs_err::File,
    by_pod: Option<HashMap<OsString, PodMounts>>,
    none: PodMounts,
}

impl Mounts {
    pub fn under(pods: &Path) -> io::Result<Self> {
        Ok(Self {
            pods: fs_err::canonicalize(pods)?,
            table: fs_err::File::open("/proc/self/mountinfo")?,
            by_pod: None,
            none: PodMounts::default(),
        })
    }

    pub fn of(&mut self, uid: &OsStr) -> io::Result<&PodMounts> {
        let changed =
            poll(&mut [PollFd::new(&self.table, PollFlags::PRI)], Some(&Timespec::default()));
        let known = self.by_pod.take().filter(|_| changed == Ok(0));
        let by_pod = known.map_or_else(|| index(&self.pods), Ok)?;
        Ok(self.by_pod.insert(by_pod).get(uid).unwrap_or(&self.none))
    }
}

fn index(pods: &Path) -> io::Result<HashMap<OsString, PodMounts>> {
    let mounts = mountinfo::read()?;
    let (device, within) = mountinfo::holding(pods, &mounts)
        .and_then(|own| Some((own.device, own.root.join(pods.strip_prefix(&own.point).ok()?))))
        .ok_or_else(|| io::Error::other("the mount that holds it is not in the table of mounts"))?;
    let uid = |path: &Path| path.iter().next().map(OsStr::to_owned);
    let is_volatile = |mount: &Mount| {
        let keeps = |other: &Mount| other.device == mount.device && !other.point.starts_with(pods);
        matches!(mount.filesystem.as_str(), "tmpfs" | "ramfs") && !mounts.iter().any(keeps)
    };
    let has_twin = |mount: &Mount| {
        let below = mounts.iter().find(|below| below.id == mount.parent);
        let group = below.filter(|below| below.point.starts_with(pods) && below.point != pods);
        group.and_then(|below| Some((below.id, below.peer_group?))).is_some_and(|(id, group)| {
            mounts.iter().any(|other| other.id != id && other.peer_group == Some(group))
        })
    };

    let mut by_pod: HashMap<_, PodMounts> = HashMap::new();
    for mount in &mounts {
        let path = mount.point.strip_prefix(pods).ok();
        let host = path.and_then(uid);
        let source = mount.root.strip_prefix(&within).ok().filter(|_| mount.device == device);
        if let Some(source) = source.and_then(uid).filter(|source| Some(source) != host.as_ref()) {
            by_pod.entry(source).or_default().elsewhere.push(mount.point.clone());
        }
        if let Some((host, path)) = host.zip(path) {
            let inside = Inside {
                path: path.into(),
                volatile: is_volatile(mount),
                has_twin: has_twin(mount),
            };
            by_pod.entry(host).or_default().inside.push(inside);
        }
    }
    Ok(by_pod)
}
