//! Gathers facts from the disk, the runtime and the API server. Nothing here changes anything.

pub mod cluster;
pub mod cni;
pub mod credential;
pub mod folder;
pub mod formats;
pub mod mounts;
pub mod runtime;
pub mod state;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use common::problem::Problem;

use crate::code::Code;
use crate::disk::{FileInfo, FileStamp};

/// The names are public: they are `kind` in the JSON, and `reason` in the metrics and the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    PodFolder,
    KubeletState,
    KubeletTemporaryFile,
    ServingCertificate,
    ClientCredential,
    DeviceCheckpoint,
    VolumeRecord,
    CniResult,
    CniLease,
    FlannelFile,
    MultusFile,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::PodFolder => "pod folder",
            Self::KubeletState => "kubelet state file",
            Self::KubeletTemporaryFile => "temporary file of the kubelet",
            Self::ServingCertificate => "serving certificate",
            Self::ClientCredential => "client credential",
            Self::DeviceCheckpoint => "device checkpoint",
            Self::VolumeRecord => "CSI volume record",
            Self::CniResult => "CNI result",
            Self::CniLease => "CNI lease",
            Self::FlannelFile => "Flannel file",
            Self::MultusFile => "Multus file",
        }
    }
}

/// Something in the kubelet's root that a power cut has damaged or left behind.
#[derive(Debug)]
pub struct Leftover {
    pub kind: Kind,
    pub damage: Damage,
    /// The folder to which the other paths are relative.
    pub base: PathBuf,
    pub path: PathBuf,
    /// The file with the damaged content, which is another than `path` if that is a link.
    pub file: Option<FileInfo>,
}

#[derive(Debug)]
pub enum Damage {
    Torn,
    /// A torn half of a certificate and its key, with the other half. The kubelet makes both, or neither.
    TornHalf(Option<FileInfo>),
    /// A torn record of a CSI volume whose folder holds nothing else.
    TornInEmptyVolume,
    /// A torn `-current.pem`. If it is a link and an earlier certificate is still valid, this has the
    /// link's stamp and that certificate's name. It has no file if that lies outside `pki`.
    TornRotated(Option<(FileStamp, OsString)>),
    /// A checkpoint that never got its final name.
    Unfinished,
    /// The folder of a CSI volume that holds nothing, not even a record. It has no file.
    NoRecord,
}

impl Leftover {
    pub fn new(kind: Kind, damage: Damage, base: &Path, file: FileInfo) -> Self {
        Self { kind, damage, base: base.into(), path: file.path.clone(), file: Some(file) }
    }
}

/// The paths that could not be read. They are collected so that the rest of the pass can go on.
#[derive(Debug, Default)]
pub struct Unreadable(pub Vec<Problem>);

impl Unreadable {
    /// Returns the value of `result`. On an error it records that, and returns the default.
    pub fn check<T: Default>(&mut self, result: io::Result<T>, path: &Path) -> T {
        result.unwrap_or_else(|error| {
            let path = path.display();
            let message = format!("{path} cannot be read ({error}), so it is left alone.");
            let remedy = "Check it as root, and check the disk that it is on.";
            self.0.push(Problem::error(Code::PathUnreadable, path, message, remedy));
            T::default()
        })
    }
}
