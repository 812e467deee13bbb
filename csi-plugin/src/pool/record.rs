//! `volume.json`. Changing what is stored here means a new format, a migration and a new fixture.

use std::io;
use std::path::Path;

use common::stored::Format;
use serde::{Deserialize, Serialize};

/// Of all the pool's JSON files.
pub(super) const FORMAT: Format = Format { version: 1, size_limit: 64 << 10 };

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// As the creator gave it.
    pub name: String,
    pub capacity_bytes: u64,
    #[serde(flatten)]
    pub backend: Backend,
    /// Whose it is. It outlives the cluster's own memory of that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    /// The PV that we made for it, or last saw bound. No other can have its data removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pv_uid: Option<String>,
    /// True from creation until its PV is known to exist or it is first published: it has never
    /// held data. That tells a PV that was never made from one that was lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub provisional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "backend", rename_all = "lowercase")]
pub enum Backend {
    /// The folder `data`, in this XFS project.
    Quota { project: u32 },
    /// The file `image`.
    Image { filesystem: Filesystem },
    /// The folder `data`, with no limit.
    Directory,
}

/// What an image holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Filesystem {
    Ext4,
    Xfs,
    /// A raw block volume.
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub storage_class: String,
    pub access_modes: Vec<String>,
    pub mount_options: Vec<String>,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Quota { .. } => "quota",
            Self::Image { .. } => "image",
            Self::Directory => "directory",
        }
    }

    pub fn is_block(self) -> bool {
        self == Self::Image { filesystem: Filesystem::None }
    }
}

impl Filesystem {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
            Self::None => "none",
        }
    }

    /// Part of the format: a partition table in a raw volume depends on it.
    pub fn sector_bytes(self) -> u32 {
        if self == Self::None { 512 } else { 4096 }
    }
}

impl Record {
    pub(super) fn read(path: &Path) -> Result<Self, String> {
        let record: Self = FORMAT.read(path).map_err(|error| error.to_string())?;
        let sane = record.capacity_bytes > 0
            && i64::try_from(record.capacity_bytes).is_ok()
            && !matches!(record.backend, Backend::Quota { project } if !super::PROJECTS.contains(&project));
        if sane { Ok(record) } else { Err("its size or project is out of range".into()) }
    }

    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        FORMAT.write(path, self)
    }
}
