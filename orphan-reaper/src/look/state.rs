//! Finds the kubelet's own files that are torn.

use std::ffi::{CStr, OsStr, OsString};
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use common::disk::tree;
use common::kubelet::Kubelet;

use super::folder::{CSI, MOUNT_POINT, RECORD};
use super::{Kind, Unreadable, formats};
use crate::disk::{self, FileContent, FileStamp};

/// The kubelet refuses to start on a damaged one of these, and does without a missing one.
const STATE_FILES: [&str; 6] = [
    "actuated_pods_state",
    "allocated_pods_state",
    "cpu_manager_state",
    "dra_manager_state",
    "memory_manager_state",
    "pod_status_manager_state",
];

type Parses<'a> = &'a dyn Fn(&[u8]) -> bool;

#[derive(Debug)]
pub struct TornFile {
    pub kind: Kind,
    pub base: PathBuf,
    pub file: FileInfo,
    /// The other half of a certificate and its key. The kubelet makes both again, or neither.
    pub partner: Option<FileInfo>,
    /// The folder of the volume whose record it is, if that holds nothing else.
    pub empty_volume: Option<PathBuf>,
}

/// What a power cut has left in one pod's folder.
#[derive(Debug)]
pub struct PodDamage {
    pub torn: Vec<TornFile>,
    /// The folders of CSI volumes that hold nothing, not even a record. Relative to `pods/`.
    pub unrecorded: Vec<PathBuf>,
}

#[derive(Debug)]
pub struct FileInfo {
    /// Relative to the base.
    pub path: PathBuf,
    pub stamp: FileStamp,
    pub blank: bool,
}

impl TornFile {
    fn new(kind: Kind, base: &Path, path: impl Into<PathBuf>, file: &FileContent) -> Self {
        Self {
            kind,
            base: base.into(),
            file: FileInfo::new(path, file),
            partner: None,
            empty_volume: None,
        }
    }

    pub fn path(&self) -> PathBuf {
        self.base.join(&self.file.path)
    }
}

impl FileInfo {
    pub fn new(path: impl Into<PathBuf>, file: &FileContent) -> Self {
        Self { path: path.into(), stamp: file.stamp, blank: file.is_blank() }
    }
}

/// The torn files outside `pods/`.
pub fn of_node(kubelet: &Kubelet, unreadable: &mut Unreadable) -> Vec<TornFile> {
    let mut read = |base: &Path, name: &str| {
        let read = || match disk::open_root(base)? {
            Some(folder) => disk::read(folder.as_fd(), Path::new(name)),
            None => Ok(None),
        };
        unreadable.check(read(), || base.join(name))
    };
    let (root, pki) = (kubelet.root(), kubelet.root().join("pki"));
    let devices = root.join("device-plugins");
    let mut torn = Vec::new();

    let checkpoint = (Kind::DeviceCheckpoint, devices.as_path(), "kubelet_internal_checkpoint");
    let state = STATE_FILES.map(|name| (Kind::KubeletState, root, name));
    for (kind, base, name) in state.into_iter().chain([checkpoint]) {
        let damaged = read(base, name).filter(|file| !formats::is_kubelet_state(&file.content));
        torn.extend(damaged.map(|file| TornFile::new(kind, base, name, &file)));
    }

    // The kubelet writes its certificate first, and does not start if the key never followed.
    let is_keyless = pki
        .join("kubelet.key")
        .symlink_metadata()
        .is_err_and(|it| it.kind() == ErrorKind::NotFound);
    let is_usable =
        |it: &[u8]| formats::has_certificate(it) && !(is_keyless && formats::is_self_signed(it));
    let halves: [(_, Parses<'_>); 2] =
        [("kubelet.crt", &is_usable), ("kubelet.key", &formats::has_private_key)];
    let mut pair: Vec<_> = halves
        .into_iter()
        .filter_map(|(name, parses)| {
            read(&pki, name).map(|file| (parses(&file.content), FileInfo::new(name, &file)))
        })
        .collect();
    pair.sort_by_key(|(sound, _)| *sound);
    let mut pair = pair.into_iter();
    if let Some((false, file)) = pair.next() {
        let partner = pair.next().map(|(_, file)| file);
        torn.push(TornFile {
            kind: Kind::ServingCertificate,
            base: pki,
            file,
            partner,
            empty_volume: None,
        });
    }
    torn
}

/// The kubelet writes a checkpoint under a name like `.1501036925` and then renames it. It never
/// removes one that a power cut has left. The paths are relative to its root.
pub fn temporary_files(
    kubelet: &Kubelet,
    unreadable: &mut Unreadable,
) -> Vec<(PathBuf, FileStamp)> {
    let is_temporary = |name: &OsString| {
        let digits = name.to_str().and_then(|name| name.strip_prefix('.'));
        digits.is_some_and(|it| it.parse::<u32>().is_ok_and(|number| number.to_string() == it))
    };
    let find = || {
        let Some(root) = disk::open_root(kubelet.root())? else { return Ok(Vec::new()) };
        let mut files = Vec::new();
        for folder in ["", "device-plugins"].map(Path::new) {
            let names = disk::names(root.as_fd(), &Path::new(".").join(folder))?;
            for path in names.into_iter().filter(is_temporary).map(|name| folder.join(name)) {
                // A checkpoint is JSON, so anything else is somebody's own file.
                let file = disk::read(root.as_fd(), &path)?;
                let file = file.filter(|file| file.is_blank() || file.content.starts_with(b"{"));
                files.extend(file.map(|file| (path, file.stamp)));
            }
        }
        Ok(files)
    };
    unreadable.check(find(), || kubelet.root().into())
}

/// Looks in the folder `uid` of `pods`, which is open as `folder`.
pub fn of_pod(
    pods: &Path,
    folder: BorrowedFd<'_>,
    uid: &OsStr,
    unreadable: &mut Unreadable,
) -> PodDamage {
    let (mut torn, mut unrecorded) = (Vec::new(), Vec::new());
    let userns = Path::new(uid).join("userns");
    let mappings = unreadable.check(disk::read(folder, &userns), || pods.join(&userns));
    // An empty one means that the pod has no user namespace.
    let is_torn =
        |file: &FileContent| !file.content.is_empty() && !formats::is_json_object(&file.content);
    torn.extend(
        mappings.filter(is_torn).map(|file| TornFile::new(Kind::KubeletState, pods, userns, &file)),
    );

    let volumes = Path::new(uid).join("volumes").join(CSI);
    for volume in unreadable.check(disk::names(folder, &volumes), || pods.join(&volumes)) {
        let volume = volumes.join(volume);
        let path = volume.join(RECORD);
        match unreadable.check(disk::read(folder, &path), || pods.join(&path)) {
            Some(file) if formats::volume_record(&file.content).is_none() => torn.push(TornFile {
                empty_volume: is_empty_volume(folder, &volume, Some(RECORD)).then_some(volume),
                ..TornFile::new(Kind::VolumeRecord, pods, path, &file)
            }),
            None if is_empty_volume(folder, &volume, None) => unrecorded.push(volume),
            _ => {}
        }
    }
    PodDamage { torn, unrecorded }
}

/// Whether a CSI volume's folder holds nothing but `record`, and a mount point without files.
/// A link, a mount or anything unreadable makes it false.
fn is_empty_volume(pods: BorrowedFd<'_>, volume: &Path, record: Option<&str>) -> bool {
    let Ok(folder) = tree::open_folder(pods, volume) else { return false };
    let holds_no_data = |name: &CStr| match name.to_str() {
        Ok(MOUNT_POINT) => tree::has_only_folders_at(folder.as_fd(), name).unwrap_or(false),
        Ok(name) => Some(name) == record,
        Err(_) => false,
    };
    tree::entries(folder.as_fd()).is_ok_and(|all| all.iter().all(|(name, _)| holds_no_data(name)))
}
