//! The stored list of containerd's images and blobs, from which a new database is filled.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use common::disk::stored::Format;
use common::disk::{self, durable};
use proto::containerd::services::containers::v1::Container;
use serde::{Deserialize, Serialize};

use crate::containerd::{Blob, Containerd, Image, NAMESPACE, Paths, SNAPSHOTTER};

const FORMAT: Format = Format { version: 1, size_limit: 64 << 20 };
/// CRI puts this label on each of its sandboxes and containers.
const CRI_LABEL: &str = "io.cri-containerd.kind";

#[derive(Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Inventory {
    pub paths: Paths,
    /// containerd's executable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<PathBuf>,
    pub shares_blobs: bool,
    pub other_namespaces: BTreeSet<String>,
    /// Those that Kubernetes' containers use besides overlayfs.
    pub other_snapshotters: BTreeSet<String>,
    /// The containers in Kubernetes' namespace that CRI did not make, such as nerdctl's.
    pub other_containers: BTreeSet<String>,
    pub images: Vec<Image>,
    pub blobs: Vec<Blob>,
}

impl Inventory {
    /// The list as it was at the last pass.
    pub fn latest() -> PathBuf {
        disk::state_folder().join("runtime-recovery/images.json")
    }

    /// A copy from when the databases were set aside. It exists until its images have been restored.
    pub fn to_restore() -> PathBuf {
        Self::latest().with_file_name("images-to-restore.json")
    }

    pub fn read(path: &Path) -> anyhow::Result<Option<Self>> {
        let inventory = durable::missing_is_fine(FORMAT.read(path));
        anyhow::Context::with_context(inventory, || format!("cannot read {}", path.display()))
    }

    pub fn write(&self, path: &Path) -> io::Result<()> {
        FORMAT.save(path, 0o700, self)
    }

    /// Brings [`Self::latest`] up to date.
    pub async fn save(containerd: &Containerd, containers: &[Container]) -> anyhow::Result<()> {
        let snapshotters = containers.iter().map(|container| &container.snapshotter);
        let inventory = Self {
            paths: containerd.paths.clone(),
            program: containerd.process.as_ref().map(|process| process.program.clone()),
            shares_blobs: containerd.shares_blobs,
            other_namespaces: containerd
                .namespaces()
                .await?
                .into_iter()
                .filter(|it| it != NAMESPACE)
                .collect(),
            other_snapshotters: snapshotters
                .filter(|it| !it.is_empty() && *it != SNAPSHOTTER)
                .cloned()
                .collect(),
            other_containers: containers
                .iter()
                .filter(|it| !it.labels.contains_key(CRI_LABEL))
                .map(|it| it.id.clone())
                .collect(),
            // An image's blobs are stored before the image, so this order finds the blobs of each.
            images: containerd.images().await?,
            blobs: containerd.blobs().await?,
        };
        if Self::read(&Self::latest()).ok().flatten().as_ref() != Some(&inventory) {
            inventory.write(&Self::latest())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/images-format-1.json");
        let mut read = serde_json::to_value(Inventory::read(path.as_ref()).unwrap()).unwrap();
        read["format"] = 1.into();
        assert_eq!(
            read,
            serde_json::from_slice::<serde_json::Value>(&fs_err::read(path).unwrap()).unwrap()
        );
    }
}
