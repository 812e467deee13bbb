//! The stored list of containerd's images, blobs and layers, from which a new database is filled.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use common::disk::stored::Format;
use common::disk::with_previous::WithPrevious;
use common::disk::{self, bolt};
use proto::containerd::services::containers::v1::Container;
use serde::{Deserialize, Serialize};

use super::folders::{self, Folders};
use super::survey::Survey;
use crate::containerd::{Blob, Containerd, Image, NAMESPACE, Paths, SNAPSHOTTER};
use crate::layers::record::Record;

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
    #[serde(default, skip_serializing_if = "Folders::is_empty")]
    pub folders: Folders,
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
        let inventory = Self::file(path).read();
        anyhow::Context::with_context(inventory, || format!("cannot read {}", path.display()))
    }

    pub fn write(&self, path: &Path) -> io::Result<()> {
        Self::file(path).save(self)
    }

    fn file(path: &Path) -> WithPrevious {
        WithPrevious { format: FORMAT, path: path.into() }
    }

    /// Adds what has arrived since the last pass. Of such an image only the name is known, so it will count as lost.
    pub fn add_newer(&mut self, survey: &Survey) {
        self.other_namespaces
            .extend(survey.namespaces.iter().filter(|it| *it != NAMESPACE).cloned());
        let mut newer = survey.images.clone();
        for Image { name, .. } in &self.images {
            newer.remove(name.get(..bolt::NAME_LIMIT).unwrap_or(name));
        }
        self.images.extend(newer.into_iter().map(|name| Image { name, ..Image::default() }));
    }

    /// Brings [`Self::latest`] up to date.
    pub async fn save(
        containerd: &Containerd,
        containers: &[Container],
        record: &Record,
    ) -> anyhow::Result<()> {
        let earlier = Self::read(&Self::latest()).ok().flatten();
        let known = earlier.as_ref().map(|it| it.folders.clone()).unwrap_or_default();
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
            folders: folders::find(containerd, record, &known).await?,
            // An image's blobs are stored before the image, so this order finds the blobs of each.
            images: containerd.images().await?,
            blobs: containerd.blobs().await?,
        };
        if earlier.as_ref() != Some(&inventory) {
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
        for name in ["images-format-1.json", "images-format-1-with-folders.json"] {
            let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name);
            let mut read = serde_json::to_value(Inventory::read(&path).unwrap()).unwrap();
            read["format"] = 1.into();
            let stored: serde_json::Value =
                serde_json::from_slice(&fs_err::read(path).unwrap()).unwrap();
            assert_eq!(read, stored);
        }
    }
}
