//! Gives a containerd with new databases its images back, from the blobs and layers that were set aside.
//!
//! Nothing is unpacked here. If a layer's folder is not known, CRI unpacks it when it first makes a container.

use std::collections::BTreeSet;
use std::io;

use anyhow::ensure;
use common::disk::durable;
use common::problem::Problem;
use common::report::Reporter;
use common::{systemd, text};
use tokio::task::spawn_blocking;

use super::inventory::Inventory;
use super::{aside, folders};
use crate::code::Code;
use crate::containerd::{Containerd, Lease, Paths};
use crate::content::Blobs;
use crate::layers::catalog::Snapshots;
use crate::layers::record::Record;

/// Keeps the blobs and layers until their images exist.
pub const LEASE: Lease = Lease("relight-image-restore");

/// Does nothing unless a repair is waiting for this. It can be repeated after an interruption.
pub async fn restore_images(containerd: &Containerd, reporter: &Reporter) -> anyhow::Result<()> {
    let path = Inventory::to_restore();
    let Some(inventory) = Inventory::read(&path)? else { return Ok(()) };
    // containerd may have opened the old file just before it was moved. What it records there would be lost.
    ensure!(
        containerd.paths.database.exists(),
        "containerd still has its old database open, so restart it"
    );
    reporter.set_status("restoring containerd's images");
    containerd.take(LEASE).await?;
    for blob in &inventory.blobs {
        // A kubelet that came now would try to pull the images, and back off.
        systemd::extend_start();
        let (paths, digest) = (containerd.paths.clone(), blob.digest.clone());
        if spawn_blocking(move || link_blob(&paths, &digest)).await?? {
            containerd.adopt_blob(LEASE, blob).await?;
        }
    }

    let stored = containerd.blob_digests().await?;
    let (mut restored, mut lost) = (BTreeSet::new(), Vec::new());
    for image in inventory.images {
        let mut manifests = containerd.paths.blobs().manifests(&image.target);
        manifests.retain(|it| it.is_native() || !image.target.is_index());
        manifests.retain(|it| stored.contains(&it.config));
        let mut can_run = false;
        for manifest in &manifests {
            let linked =
                folders::link_back(containerd, LEASE, &inventory.folders, manifest).await?;
            let snapshots = Snapshots::list(containerd).await?;
            trust(&snapshots, &linked)?;
            can_run |= manifest
                .layers
                .iter()
                .all(|layer| snapshots.has(&layer.chain_id) || stored.contains(&layer.blob.digest));
        }
        // The kubelet would not pull an image that has a name, even if it could never be unpacked.
        if can_run {
            restored.insert(image.target.digest.clone());
            containerd.create_image(image).await?;
        } else if !image.name.starts_with("sha256:") {
            lost.push(image.name);
        }
    }
    aside::note_lost_images(&containerd.paths, &lost)?;
    containerd.release(LEASE).await?;

    let mut message =
        format!("Restored {} to containerd's new database.", text::count(restored.len(), "image"));
    if !lost.is_empty() {
        message += &format!(" These must be pulled or imported again: {}.", lost.join(", "));
    }
    let repair =
        Problem::repaired(Code::ImagesRestored, containerd.paths.database.display(), message);
    reporter.repaired("restore", "damaged-database", repair);
    fs_err::remove_file(&path)?;
    Ok(durable::sync(durable::parent(&path))?)
}

/// Records that the layers `names` need no check. Their files were whole before, and their links are synced.
fn trust(snapshots: &Snapshots, names: &[String]) -> io::Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    let mut record = Record::read()?;
    record.trust(snapshots.layers().filter(|(name, _)| names.iter().any(|it| it == name)));
    record.write()
}

/// Puts a blob back in the store if a whole copy was set aside. A hard link takes no space, and leaves that copy.
///
/// One that cannot be read stays aside, so that a bad sector costs one image and not all.
fn link_blob(paths: &Paths, digest: &str) -> io::Result<bool> {
    for old in aside::copies(&paths.blobs().0).into_iter().map(Blobs) {
        if let (Some(from), Some(to)) = (old.path(digest), paths.blobs().path(digest))
            && old.is_whole(digest)
        {
            durable::create_folder(durable::parent(&to), 0o755)?;
            match fs_err::hard_link(from, &to) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => return durable::sync(durable::parent(&to)).map(|()| true),
            }
        }
    }
    Ok(false)
}
