//! Scans one pod's folder, and classifies what is in it by the kubelet's layout.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use common::disk::tree;
use common::kubelet::Kubelet;
use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::path::Arg;
use serde::Serialize;

use super::formats::{self, VolumeRecord};
use crate::disk::{self, FileStamp};

pub const CSI: &str = "kubernetes.io~csi";
pub const RECORD: &str = "vol_data.json";
pub const MOUNT_POINT: &str = "mount";
/// The volume plugins whose data dies with its pod.
const EPHEMERAL: [&str; 6] = [
    "kubernetes.io~configmap",
    "kubernetes.io~downward-api",
    "kubernetes.io~empty-dir",
    "kubernetes.io~git-repo",
    "kubernetes.io~projected",
    "kubernetes.io~secret",
];

#[derive(Debug, Default)]
pub struct Contents {
    pub volumes: Vec<Volume>,
    /// The paths are relative to `pods/`. A folder follows its content, so the pod's own is the last.
    pub parts: Vec<(PathBuf, Part)>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Volume {
    pub name: String,
    /// Such as `kubernetes.io/csi`.
    pub plugin: String,
    pub block: bool,
    #[serde(skip)]
    pub record: Option<VolumeRecord>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Part {
    /// A folder of the kubelet's layout, such as `volumes/`, whose entries are parts of their own.
    Layout,
    /// The kubelet's own files, or a volume that dies with the pod.
    Ephemeral,
    /// A tree of nothing but folders.
    EmptyTree,
    /// A bind target, a link to a device or a torn record, none of which holds anything.
    Blank(FileStamp),
    /// Files that may be somebody's only copy.
    Data,
    /// A valid CSI record.
    Record,
    Mounted,
    Unreadable(String),
}

/// What the kubelet keeps at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Layout,
    Ephemeral,
    MountPoint,
    Record,
    DeviceLink,
    Unknown,
}

/// The components of `path` after the pod's UID. `path` is relative to `pods/`.
pub fn within_pod(path: &Path) -> Vec<&str> {
    path.iter().skip(1).map(|name| name.to_str().unwrap_or("\u{fffd}")).collect()
}

pub fn role(names: &[&str]) -> Role {
    match names {
        ["etc-hosts" | "userns" | "containers" | "plugins", ..] => Role::Ephemeral,
        ["volumes", plugin, _, ..] if EPHEMERAL.contains(plugin) => Role::Ephemeral,
        []
        | ["volumes" | "volume-subpaths" | "volumeDevices"]
        | ["volumes" | "volume-subpaths" | "volumeDevices", _]
        | ["volumes", CSI, _]
        | ["volume-subpaths", _, _] => Role::Layout,
        ["volumes", CSI, _, RECORD] => Role::Record,
        ["volumes", CSI, _, MOUNT_POINT, ..] | ["volume-subpaths", ..] => Role::MountPoint,
        ["volumes", CSI, ..] => Role::Unknown,
        ["volumes", ..] => Role::MountPoint,
        ["volumeDevices", _, _] => Role::DeviceLink,
        _ => Role::Unknown,
    }
}

/// The folders in `pods`, sorted. Like the kubelet, this skips files and links.
pub fn list(pods: BorrowedFd<'_>) -> io::Result<Vec<OsString>> {
    let is_folder = |(name, kind): &(OsString, FileType)| match kind {
        FileType::Unknown => {
            !matches!(tree::open_folder(pods, name), Err(Errno::NOTDIR | Errno::LOOP))
        }
        kind => *kind == FileType::Directory,
    };
    Ok(disk::entries(pods)?.into_iter().filter(is_folder).map(|(name, _)| name).collect())
}

/// `NAMESPACE/NAME` by UID, from the pods' log folders, which often outlive all else.
pub fn names_in_logs() -> HashMap<String, String> {
    let folders = std::fs::read_dir("/var/log/pods").into_iter().flatten().flatten();
    folders
        .filter_map(|folder| {
            let name = folder.file_name().into_string().ok()?;
            let (pod, uid) = name.rsplit_once('_')?;
            Some((uid.to_owned(), pod.replacen('_', "/", 1)))
        })
        .collect()
}

/// Scans the folder `uid` in `pods`. It enters no mount and no ephemeral volume.
pub fn scan(kubelet: &Kubelet, pods: BorrowedFd<'_>, uid: &OsStr) -> Contents {
    let mut scanner = Scanner { kubelet, contents: Contents::default() };
    scanner.visit(pods, Path::new(uid), uid.into());
    scanner.contents
}

struct Scanner<'a> {
    kubelet: &'a Kubelet,
    contents: Contents,
}

impl Scanner<'_> {
    /// It recurses only into layout folders, which are at most four deep.
    fn visit(&mut self, folder: BorrowedFd<'_>, name: &Path, path: PathBuf) {
        let part = match self.classify(folder, name, &path) {
            Ok(part) => part,
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound => return,
                io::ErrorKind::CrossesDevices | io::ErrorKind::ResourceBusy => Part::Mounted,
                _ => Part::Unreadable(error.to_string()),
            },
        };
        self.contents.parts.push((path, part));
    }

    fn classify(&mut self, folder: BorrowedFd<'_>, name: &Path, path: &Path) -> io::Result<Part> {
        let names = within_pod(path);
        if let [top @ ("volumes" | "volumeDevices"), plugin, volume] = names.as_slice() {
            self.add_volume(plugin, volume, *top == "volumeDevices")?;
        }
        let role = role(&names);
        match role {
            Role::Ephemeral => return Ok(Part::Ephemeral),
            Role::Layout => match tree::open_folder(folder, name) {
                Ok(opened) => {
                    for (entry, _) in disk::entries(opened.as_fd())? {
                        self.visit(opened.as_fd(), Path::new(&entry), path.join(&entry));
                    }
                    return Ok(Part::Layout);
                }
                Err(Errno::NOTDIR | Errno::LOOP) => {}
                Err(errno) => return Err(errno.into()),
            },
            _ => {}
        }
        let has_only_folders = || tree::has_only_folders_at(folder, &name.into_c_str()?);
        let (kind, stamp) = disk::examine(folder, name)?;
        Ok(match (role, kind) {
            (_, FileType::Directory) if has_only_folders()? => Part::EmptyTree,
            (Role::DeviceLink, FileType::Symlink) => Part::Blank(stamp),
            (Role::MountPoint | Role::DeviceLink, FileType::RegularFile) if stamp.size == 0 => {
                Part::Blank(stamp)
            }
            (Role::Record, FileType::RegularFile) => self.read_record(folder)?,
            _ => Part::Data,
        })
    }

    fn read_record(&mut self, folder: BorrowedFd<'_>) -> io::Result<Part> {
        let (file, content) =
            disk::read(folder, Path::new(RECORD))?.ok_or(io::ErrorKind::NotFound)?;
        Ok(match (formats::volume_record(&content), self.contents.volumes.last_mut()) {
            (Some(record), Some(volume)) if !record.driver.is_empty() => {
                volume.record = Some(record);
                Part::Record
            }
            _ if file.blank => Part::Blank(file.stamp),
            _ => Part::Data,
        })
    }

    fn add_volume(&mut self, plugin: &str, name: &str, block: bool) -> io::Result<()> {
        let mut record = None;
        if block && plugin == CSI {
            // A block volume's record lies outside the pod's folder.
            let devices = self.kubelet.plugin_folder("kubernetes.io").join("csi/volumeDevices");
            let file = disk::read_below(&devices, &Path::new(name).join("data").join(RECORD))?;
            record = file.and_then(|(_, content)| formats::volume_record(&content));
        }
        let plugin = plugin.replace('~', "/");
        self.contents.volumes.push(Volume { name: name.into(), plugin, block, record });
        Ok(())
    }
}
