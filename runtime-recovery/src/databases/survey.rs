//! Reads both of containerd's databases while it is stopped: whether they are damaged, and what they list.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::disk::bolt::{self, Item};
use common::disk::durable;

use super::{Inventory, aside, restore};
use crate::containerd::{NAMESPACE, SNAPSHOTTER};

pub struct Damage {
    pub path: PathBuf,
    pub description: String,
}

/// The lists hold what can still be read. All but `namespaces` are of Kubernetes' namespace.
#[derive(Default)]
pub struct Survey {
    pub damage: Option<Damage>,
    pub namespaces: BTreeSet<String>,
    /// Their names, of which a long one is cut short at [`bolt::NAME_LIMIT`].
    pub images: BTreeSet<String>,
    pub blobs: BTreeSet<String>,
    /// Whether `meta.db` has a list of images, even an empty one, or a restore is about to make one.
    has_image_list: bool,
    /// The layers in `meta.db`, by the names that the snapshotter has for them.
    layers: BTreeSet<String>,
    /// The snapshots in the snapshotter's `metadata.db`.
    snapshots: BTreeSet<String>,
    /// containerd cannot open the databases while these are held.
    locks: Vec<File>,
}

impl Survey {
    /// `None` while containerd has a database open.
    pub fn take(inventory: &Inventory) -> anyhow::Result<Option<Self>> {
        let mut survey = Self::default();
        let [meta, metadata] = aside::databases(&inventory.paths);
        for path in [&meta, &metadata] {
            // A missing one is no damage. Its disk may not be mounted, or a person may have removed it.
            let Some(file) = durable::missing_is_fine(fs_err::File::open(path))? else { continue };
            match file.file().try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                result => result.map_err(io::Error::from)?,
            }
            let note = if *path == meta { Self::note_meta } else { Self::note_metadata };
            survey
                .walk(path, file.into_file(), note)
                .with_context(|| format!("cannot check {}", path.display()))?;
        }
        // containerd commits a layer to the snapshotter first, so only a lost write leaves one in `meta.db` alone.
        let lost = survey.layers.difference(&survey.snapshots).next();
        if let Some(layer) = lost.filter(|_| meta.exists() && metadata.exists()) {
            let description = format!("it lacks the layer {layer}, which meta.db lists");
            survey.note_damage(&metadata, description);
        }
        // A new `meta.db` must not meet the old `metadata.db`, whose names would be in its way.
        if Inventory::to_restore().exists() && !meta.exists() && metadata.exists() {
            survey.note_damage(&metadata, "its repair was interrupted".into());
        }
        // A lost write near its root can leave a valid file. containerd would then delete every blob and layer.
        let has_lost_all = !survey.has_image_list && !inventory.images.is_empty();
        let has_layers = survey.snapshots.iter().any(|it| namespace_of(it) == Some(NAMESPACE));
        if has_lost_all && has_layers && meta.exists() {
            survey.note_damage(&meta, "it has lost all its images".into());
        }
        Ok(Some(survey))
    }

    fn walk(&mut self, path: &Path, file: File, note: fn(&mut Self, Item<'_>)) -> io::Result<()> {
        if let Some(description) = bolt::find_damage(&file, |item| note(self, item))? {
            self.note_damage(path, description);
        }
        self.locks.push(file);
        Ok(())
    }

    fn note_damage(&mut self, path: &Path, description: String) {
        self.damage.get_or_insert(Damage { path: path.into(), description });
    }

    fn note_meta(&mut self, Item { path, name, value, .. }: Item<'_>) {
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        self.has_image_list |= path == ["v1", NAMESPACE] && name == "images"
            || path == ["v1", NAMESPACE, "leases"] && name == restore::LEASE.0;
        match (path.as_slice(), value) {
            // A damaged file can have any bucket in the place of a namespace, so only one with such contents counts.
            (["v1", namespace], None)
                if matches!(name, "containers" | "content" | "images" | "snapshots") =>
            {
                self.namespaces.insert((*namespace).into())
            }
            (["v1", NAMESPACE, "images"], None) => self.images.insert(name.into()),
            (["v1", NAMESPACE, "content", "blob"], None) => self.blobs.insert(name.into()),
            (["v1", NAMESPACE, "snapshots", SNAPSHOTTER, key], Some(value))
                if name == "name" && is_chain_id(key) =>
            {
                self.layers.insert(String::from_utf8_lossy(value).into())
            }
            _ => false,
        };
    }

    fn note_metadata(&mut self, Item { path, name, value, .. }: Item<'_>) {
        if path == ["v1", "snapshots"] && value.is_none() {
            self.namespaces.extend(namespace_of(name).map(String::from));
            self.snapshots.insert(name.into());
        }
    }
}

/// The name of a snapshot is `NAMESPACE/NUMBER/KEY`.
fn namespace_of(snapshot: &str) -> Option<&str> {
    snapshot.split_once('/').map(|(namespace, _)| namespace)
}

fn is_chain_id(key: &str) -> bool {
    key.strip_prefix("sha256:").is_some_and(|hex| hex.len() == 64)
}
