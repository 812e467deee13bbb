//! Gathering facts. Nothing here changes anything.

pub mod cluster;
pub mod cni;
pub mod credential;
pub mod folder;
pub mod formats;
pub mod mounts;
pub mod runtime;
pub mod state;

use std::io;
use std::path::PathBuf;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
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
    /// As in the JSON.
    pub fn label(self) -> String {
        serde_json::to_string(&self).unwrap_or_default().replace('"', "")
    }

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

/// What could not be read. One such thing stops nothing else.
#[derive(Debug, Default)]
pub struct Unreadable(pub Vec<(PathBuf, io::Error)>);

impl Unreadable {
    /// The value, or else the default and a note of the error.
    pub fn note<T: Default>(&mut self, result: io::Result<T>, path: impl FnOnce() -> PathBuf) -> T {
        result.unwrap_or_else(|error| {
            self.0.push((path(), error));
            T::default()
        })
    }
}
