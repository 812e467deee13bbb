//! Gathers facts from the disk, the runtime and the API server. Nothing here changes anything.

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

use common::problem::Problem;
use serde::Serialize;

use crate::code::Code;

/// The names are public: they are `kind` in the JSON, and `reason` in the metrics and the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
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
    /// The code for a file of this kind that a power cut has damaged.
    pub fn torn_code(self) -> Code {
        match self {
            Self::PodFolder => Code::OrphanedPodFolder,
            Self::KubeletState => Code::TornKubeletState,
            Self::KubeletTemporaryFile => Code::UnfinishedCheckpoint,
            Self::ServingCertificate => Code::TornServingCertificate,
            Self::ClientCredential => Code::TornClientCredential,
            Self::DeviceCheckpoint => Code::TornDeviceCheckpoint,
            Self::VolumeRecord => Code::TornVolumeRecord,
            Self::CniResult | Self::CniLease | Self::FlannelFile | Self::MultusFile => {
                Code::TornCniFile
            }
        }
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

/// The paths that could not be read. They are collected so that the rest of the pass can go on.
#[derive(Debug, Default)]
pub struct Unreadable(pub Vec<(PathBuf, io::Error)>);

impl Unreadable {
    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.0.iter().map(|(path, error)| {
            let path = path.display();
            let message = format!("{path} cannot be read ({error}), so it is left alone.");
            let remedy = "Check it as root, and check the disk that it is on.";
            Problem::error(Code::PathUnreadable, path, message, remedy)
        })
    }

    /// Returns the value of `result`. On an error it records that, and returns the default.
    pub fn check<T: Default>(
        &mut self,
        result: io::Result<T>,
        path: impl FnOnce() -> PathBuf,
    ) -> T {
        result.unwrap_or_else(|error| {
            self.0.push((path(), error));
            T::default()
        })
    }
}
