//! Finds the files that a power cut left blank.

use std::io::{self, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use common::durable::missing_is_fine;
use fs_err::os::unix::fs::OpenOptionsExt;
use nix::fcntl::OFlag;
use serde::Serialize;

use crate::activity::{self, Activity};
use crate::cli::Settings;

/// The kubelet refuses to start on a damaged one of these, and does without a missing one.
const KUBELET_STATE: [&str; 6] = [
    "actuated_pods_state",
    "allocated_pods_state",
    "cpu_manager_state",
    "dra_manager_state",
    "memory_manager_state",
    "pod_status_manager_state",
];

/// Far more than any of these files holds. A larger one is not read, and so not removed.
const SIZE_LIMIT: u64 = 1 << 20;

#[derive(Debug)]
pub struct Sight {
    pub activity: Activity,
    pub torn: Vec<Torn>,
    /// What could not be read.
    pub errors: Vec<String>,
}

#[derive(Debug)]
pub struct Torn {
    pub kind: Kind,
    pub path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    KubeletState,
    CniResult,
    CniLease,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::KubeletState => "kubelet state file",
            Self::CniResult => "CNI result",
            Self::CniLease => "CNI lease",
        }
    }

    pub fn harm(self) -> &'static str {
        match self {
            Self::KubeletState => "keeps the kubelet from starting",
            Self::CniResult => "keeps its pod from restarting",
            Self::CniLease => "wastes its address",
        }
    }
}

pub async fn look(settings: &Settings) -> Sight {
    let mut errors = Vec::new();
    let mut candidates: Vec<_> =
        KUBELET_STATE.map(|name| (Kind::KubeletState, settings.kubelet.root().join(name))).into();
    let results = list(&settings.cni_root.join("results"), &mut errors);
    candidates.extend(results.into_iter().map(|path| (Kind::CniResult, path)));
    for network in list(&settings.cni_root.join("networks"), &mut errors) {
        let leases = list(&network, &mut errors).into_iter().filter(|path| is_address(path));
        candidates.extend(leases.map(|path| (Kind::CniLease, path)));
    }

    let mut torn = Vec::new();
    for (kind, path) in candidates {
        match is_blank(&path) {
            Ok(true) => torn.push(Torn { kind, path }),
            Ok(false) => {}
            Err(error) => errors.push(error.to_string()),
        }
    }
    Sight { activity: activity::observe(settings).await, torn, errors }
}

/// Whether `path` is a plain file with nothing in it, or only the zeros that some filesystems show
/// for data that never reached the disk. Removing such a file loses nothing.
pub fn is_blank(path: &Path) -> io::Result<bool> {
    let found = missing_is_fine(fs_err::symlink_metadata(path))?;
    if !found.is_some_and(|found| found.is_file() && found.len() <= SIZE_LIMIT) {
        return Ok(false);
    }
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let opened = fs_err::OpenOptions::new().read(true).custom_flags(flags.bits()).open(path);
    let Some(file) = missing_is_fine(opened)? else { return Ok(false) };
    let mut content = Vec::new();
    file.take(SIZE_LIMIT + 1).read_to_end(&mut content)?;
    Ok(content.iter().all(|&byte| byte == 0))
}

/// A lease is named by its address. The folder's `lock` is empty too, and must stay.
fn is_address(path: &Path) -> bool {
    path.file_name()
        .and_then(|name| name.to_str())
        .is_some_and(|name| name.parse::<IpAddr>().is_ok())
}

/// The entries of a real folder, other than dot files. A link leads to somebody else's files.
fn list(folder: &Path, errors: &mut Vec<String>) -> Vec<PathBuf> {
    if folder.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
        return Vec::new();
    }
    let paths = fs_err::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>());
    let mut paths = missing_is_fine(paths)
        .unwrap_or_else(|error| {
            errors.push(error.to_string());
            None
        })
        .unwrap_or_default();
    paths.retain(|path| {
        path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
    });
    paths.sort();
    paths
}
