//! Finds the kubelet's own files that are torn or unfinished.

use std::ffi::{CStr, OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use common::disk::tree;
use common::kubelet::Kubelet;

use super::folder::{CSI, MOUNT_POINT, RECORD};
use super::{Damage, Kind, Leftover, Unreadable, formats};
use crate::disk;

/// The kubelet refuses to start on a damaged one of these, and does without a missing one.
const STATE_FILES: [&str; 6] = [
    "actuated_pods_state",
    "allocated_pods_state",
    "cpu_manager_state",
    "dra_manager_state",
    "memory_manager_state",
    "pod_status_manager_state",
];

/// The leftovers outside `pods/`.
pub fn of_node(kubelet: &Kubelet, unreadable: &mut Unreadable) -> Vec<Leftover> {
    let mut read = |base: &Path, name: &str| {
        unreadable.check(disk::read_below(base, Path::new(name)), &base.join(name))
    };
    let (root, pki) = (kubelet.root(), kubelet.root().join("pki"));
    let devices = root.join("device-plugins");
    let mut found = Vec::new();

    let checkpoint = (Kind::DeviceCheckpoint, devices.as_path(), "kubelet_internal_checkpoint");
    let state = STATE_FILES.map(|name| (Kind::KubeletState, root, name));
    for (kind, base, name) in state.into_iter().chain([checkpoint]) {
        let torn = read(base, name).filter(|(_, content)| !formats::is_kubelet_state(content));
        found.extend(torn.map(|(file, _)| Leftover::new(kind, Damage::Torn, base, file)));
    }

    // The kubelet writes its certificate first, and does not start if the key never followed.
    let key_entry = pki.join("kubelet.key").symlink_metadata();
    let is_keyless = key_entry.is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let is_usable =
        |it: &[u8]| formats::has_certificate(it) && !(is_keyless && formats::is_self_signed(it));
    let halves = match (read(&pki, "kubelet.crt"), read(&pki, "kubelet.key")) {
        (Some((certificate, content)), key) if !is_usable(&content) => Some((certificate, key)),
        (other, Some((key, content))) if !formats::has_private_key(&content) => Some((key, other)),
        _ => None,
    };
    if let Some((torn, other)) = halves {
        let damage = Damage::TornHalf(other.map(|(file, _)| file));
        found.push(Leftover::new(Kind::ServingCertificate, damage, &pki, torn));
    }
    found.extend(unreadable.check(temporary_files(root), root));
    found
}

/// The kubelet writes a checkpoint under a name like `.1501036925` and then renames it. It never
/// removes one that a power cut has left.
fn temporary_files(root: &Path) -> io::Result<Vec<Leftover>> {
    let is_temporary = |name: &OsString| {
        let digits = name.to_str().and_then(|name| name.strip_prefix('.'));
        digits.is_some_and(|it| it.parse::<u32>().is_ok_and(|number| number.to_string() == it))
    };
    let Some(opened) = disk::open_root(root)? else { return Ok(Vec::new()) };
    let mut found = Vec::new();
    for folder in ["", "device-plugins"].map(Path::new) {
        let names = disk::names(opened.as_fd(), &Path::new(".").join(folder))?;
        for name in names.into_iter().filter(is_temporary) {
            // A checkpoint is JSON, so anything else is somebody's own file.
            if let Some((file, content)) = disk::read(opened.as_fd(), &folder.join(name))?
                && (file.blank || content.starts_with(b"{"))
            {
                found.push(Leftover::new(
                    Kind::KubeletTemporaryFile,
                    Damage::Unfinished,
                    root,
                    file,
                ));
            }
        }
    }
    Ok(found)
}

/// The leftovers in the folder `uid` of `pods`, which is open as `folder`.
pub fn of_pod(
    pods: &Path,
    folder: BorrowedFd<'_>,
    uid: &OsStr,
    unreadable: &mut Unreadable,
) -> Vec<Leftover> {
    let mut found = Vec::new();
    let userns = Path::new(uid).join("userns");
    let mappings = unreadable.check(disk::read(folder, &userns), &pods.join(&userns));
    // An empty one means that the pod has no user namespace.
    let torn = mappings.filter(|(_, it)| !it.is_empty() && !formats::is_json_object(it));
    found.extend(torn.map(|(file, _)| Leftover::new(Kind::KubeletState, Damage::Torn, pods, file)));

    let (kind, volumes) = (Kind::VolumeRecord, Path::new(uid).join("volumes").join(CSI));
    for name in unreadable.check(disk::names(folder, &volumes), &pods.join(&volumes)) {
        let path = volumes.join(name);
        let record = path.join(RECORD);
        match unreadable.check(disk::read(folder, &record), &pods.join(&record)) {
            Some((file, content)) if formats::volume_record(&content).is_none() => {
                let is_empty = is_empty_volume(folder, &path, Some(RECORD));
                let damage = if is_empty { Damage::TornInEmptyVolume } else { Damage::Torn };
                found.push(Leftover::new(kind, damage, pods, file));
            }
            None if is_empty_volume(folder, &path, None) => {
                let damage = Damage::NoRecord;
                found.push(Leftover { kind, damage, base: pods.into(), path, file: None });
            }
            _ => {}
        }
    }
    found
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
