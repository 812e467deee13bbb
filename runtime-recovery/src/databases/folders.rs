//! Remembers which folder holds each layer, and gives those layers to a containerd with new databases.
//!
//! Only the snapshotter's database says which numbered folder is which layer. With that knowledge kept
//! outside it, a repair unpacks nothing, and also brings back an image whose blobs were discarded.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::disk::durable;
use common::{child, systemd};
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::task::spawn_blocking;

use super::aside;
use crate::containerd::{Containerd, Lease, Paths};
use crate::content::Manifest;
use crate::layers::catalog::Snapshots;
use crate::layers::record::{Entry, Record};

/// Holds the views through which containerd tells a layer's folder.
const VIEWS: Lease = Lease("relight-layer-folders");
const LINK_TIMEOUT: Duration = Duration::from_secs(15 * 60);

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
    for (name, entry) in record.layers.iter().filter(|(_, entry)| entry.is_whole()) {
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

/// Makes the layers of `manifest` again from their old folders, from the bottom up, as far as those are at hand.
/// Returns the names of those that it has made.
///
/// The files are hard links, so they take no space, and the old folders stay as they are whatever happens.
pub async fn link_back(
    containerd: &Containerd,
    lease: Lease,
    folders: &Folders,
    manifest: &Manifest,
) -> anyhow::Result<Vec<String>> {
    let (snapshots, mut linked, mut parent) = (Snapshots::list(containerd).await?, Vec::new(), "");
    for name in manifest.layers.iter().map(|layer| layer.chain_id.as_str()) {
        if !snapshots.has(name) {
            let Some(old) = folders.get(name).and_then(|it| it.set_aside(&containerd.paths)) else {
                break;
            };
            systemd::extend_start();
            // An interrupted run may have left its scratch snapshot.
            containerd.remove_scratch(lease, name).await?;
            let new = containerd.prepare(lease, name, parent).await?.folder;
            let mut copy = Command::new("cp");
            copy.args(["--archive", "--preserve=xattr", "--link", "--no-target-directory"]);
            if let Err(error) = child::output(copy.arg(old).arg(&new), LINK_TIMEOUT).await {
                // One bad folder must not keep the other images away.
                tracing::warn!("cannot link the layer {name} back: {error:#}");
                break;
            }
            spawn_blocking(move || durable::sync_filesystem(&new)).await??;
            containerd.commit(lease, name).await?;
            linked.push(name.to_owned());
        }
        parent = name;
    }
    if !parent.is_empty() {
        containerd.keep_layers(&manifest.config, parent).await?;
    }
    Ok(linked)
}

/// Drops the folders that the record no longer calls whole. It is saved sooner than they are.
pub fn forget_doubtful(folders: &mut Folders, record: &Record) {
    folders.retain(|name, _| record.layers.get(name).is_none_or(Entry::is_whole));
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
