//! `volume.json`. Changing what is stored here means a new format, a migration and a new fixture.

use std::io;
use std::path::Path;

use common::{durable, small_file};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
const SIZE_LIMIT: u64 = 64 << 10;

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
        let record: Self = read_versioned(path).map_err(|error| error.to_string())?;
        let sane = record.capacity_bytes > 0
            && i64::try_from(record.capacity_bytes).is_ok()
            && !matches!(record.backend, Backend::Quota { project } if !super::PROJECTS.contains(&project));
        if sane { Ok(record) } else { Err("its size or project is out of range".into()) }
    }

    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        write_versioned(path, self)
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// Reads one of the pool's JSON files. The version is checked first, since it says what the rest means.
pub(super) fn read_versioned<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    let json = small_file::read(path, SIZE_LIMIT)?;
    // A person may have mended the file, in any editor.
    let json = json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&json);
    let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let Versioned::<serde_json::Value> { format, content } =
        serde_json::from_slice(json).map_err(|error| invalid(error.to_string()))?;
    if format != FORMAT {
        return Err(invalid(format!(
            "it has format {format}, and this release reads {FORMAT}; upgrade csi-plugin"
        )));
    }
    serde_json::from_value(content).map_err(|error| invalid(error.to_string()))
}

pub(super) fn write_versioned(path: &Path, content: &impl Serialize) -> io::Result<()> {
    durable::write_json(path, &Versioned { format: FORMAT, content })
}
