//! Remembers which folder holds each layer, and gives those folders to a containerd with new databases.
//!
//! Only the snapshotter's database says which numbered folder is which layer. With that knowledge kept
//! outside it, a repair unpacks nothing, and also brings back an image whose blobs were discarded.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use common::disk::durable;
use common::systemd;
use serde::{Deserialize, Serialize};

use super::aside;
use crate::containerd::{Containerd, Lease, Paths};
use crate::content::Manifest;
use crate::layers::catalog::Snapshots;
use crate::layers::record::{Record, State};

/// Holds the views through which containerd tells a layer's folder.
const VIEWS: Lease = Lease("relight-layer-folders");

/// By chain ID.
pub type Folders = BTreeMap<String, Folder>;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Folder {
    /// As in the record of layers.
    created: i64,
    /// `NUMBER/fs`, below the snapshotter's folder.
    path: PathBuf,
    /// Each new database counts its folders from 1, so the number alone could be another repair's.
    inode: u64,
}

/// The folders of the layers that are known to be whole on the disk. containerd is asked only about those
/// that `known` lacks.
pub async fn find(
    containerd: &Containerd,
    record: &Record,
    known: &Folders,
) -> anyhow::Result<Folders> {
    let (base, mut folders, mut has_views) = (containerd.paths.snapshots(), Folders::new(), false);
    let is_whole = |state| matches!(state, State::Synced | State::Checked);
    for (name, entry) in record.layers.iter().filter(|(_, entry)| is_whole(entry.state)) {
        let path = if let Some(folder) = known.get(name).filter(|it| it.created == entry.created) {
            folder.path.clone()
        } else {
            if !std::mem::replace(&mut has_views, true) {
                // An interrupted pass has left its views.
                containerd.release(VIEWS).await?;
                containerd.take(VIEWS).await?;
            }
            // The layer may have been removed meanwhile. If not, the next pass asks again.
            let Ok(folder) = containerd.layer_folder(VIEWS, name).await else { continue };
            folder.strip_prefix(&base)?.into()
        };
        if let Some(inode) = inode(&base.join(&path)) {
            folders.insert(name.clone(), Folder { created: entry.created, path, inode });
        }
    }
    if has_views {
        containerd.release(VIEWS).await?;
    }
    Ok(folders)
}

/// Makes the layers of `manifest` again from their old folders, and returns whether it has them all.
/// Otherwise it moves none, since the collector would remove them.
///
/// It can be repeated after an interruption, as `lease` keeps a folder that was moved and not yet committed.
pub async fn move_back(
    containerd: &Containerd,
    lease: Lease,
    folders: &Folders,
    manifest: &Manifest,
) -> anyhow::Result<bool> {
    let snapshots = Snapshots::list(containerd).await?;
    let old_folder = |name: &str| folders.get(name)?.set_aside(&containerd.paths);
    let is_at_hand = |name: &str| {
        snapshots.has(name) || snapshots.has(&lease.key(name)) || old_folder(name).is_some()
    };
    if !manifest.layers.iter().all(|layer| is_at_hand(&layer.chain_id)) {
        return Ok(false);
    }
    let mut parent = "";
    for name in manifest.layers.iter().map(|layer| layer.chain_id.as_str()) {
        if !snapshots.has(name) {
            systemd::extend_start();
            if let Some(old) = old_folder(name) {
                // It may be left from an interruption before the rename, and is then empty.
                containerd.remove_scratch(lease, name).await?;
                let scratch = containerd.prepare(lease, name, parent).await?;
                fs_err::remove_dir(&scratch.folder)?;
                durable::rename(&old, &scratch.folder)?;
            }
            containerd.commit(lease, name).await?;
        }
        parent = name;
    }
    Ok(true)
}

impl Folder {
    fn set_aside(&self, paths: &Paths) -> Option<PathBuf> {
        let mut places =
            aside::copies(&paths.snapshots()).into_iter().map(|it| it.join(&self.path));
        places.find(|place| inode(place) == Some(self.inode))
    }
}

fn inode(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().map(|it| it.ino())
}
