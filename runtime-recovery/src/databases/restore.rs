//! Gives a containerd with new databases its images back, from the blobs that were set aside.
//!
//! Nothing is unpacked here. CRI does that when it first makes a container from an image.

use std::collections::BTreeSet;
use std::io;

use anyhow::ensure;
use common::disk::{durable, tree};
use common::problem::Problem;
use common::program::Context;
use common::{systemd, text};
use tokio::task::spawn_blocking;

use super::aside;
use super::inventory::Inventory;
use crate::code::Code;
use crate::containerd::{Containerd, Lease, Paths};
use crate::content::{Blobs, Manifest};
use crate::layers::files;

/// Keeps the blobs until their images exist.
const LEASE: Lease = Lease("relight-image-restore");

/// Does nothing unless a repair is waiting for this. It can be repeated after an interruption.
pub async fn restore_images(containerd: &Containerd, context: &Context) -> anyhow::Result<()> {
    let reporter = &context.reporter;
    let path = Inventory::to_restore();
    let Some(inventory) = Inventory::read(&path)? else { return Ok(()) };
    // It has then opened the old file just before that was moved, and what it records there would be lost.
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
        if spawn_blocking(move || link_back(&paths, &digest)).await?? {
            containerd.adopt_blob(LEASE, blob).await?;
        }
    }

    let stored = containerd.blob_digests().await?;
    let (mut restored, mut lost) = (BTreeSet::new(), Vec::new());
    for image in inventory.images {
        // The kubelet would not pull an image that has a name, even if it could never be unpacked.
        if can_be_unpacked(&containerd.paths.blobs().manifests(&image.target), &stored) {
            restored.insert(image.target.digest.clone());
            containerd.create_image(image).await?;
        } else if !image.name.starts_with("sha256:") {
            lost.push(image.name);
        }
    }
    containerd.release(LEASE).await?;

    let mut message =
        format!("Restored {} to containerd's new database.", text::count(restored.len(), "image"));
    if !lost.is_empty() {
        message += &format!(
            " These lack blobs, and must be pulled or imported again: {}.",
            lost.join(", ")
        );
    } else if context.safe_mode.reason().is_none() {
        let paths = containerd.paths.clone();
        systemd::extend_start();
        match spawn_blocking(move || make_room(&paths)).await? {
            Ok(true) => {
                message += " Their old layers were removed, as the disk has no room for two copies."
            }
            Ok(false) => {}
            Err(error) => tracing::warn!("cannot make room for the images' layers: {error}"),
        }
    }
    let repair =
        Problem::repaired(Code::ImagesRestored, containerd.paths.database.display(), message);
    reporter.repaired("restore", "damaged-database", repair);
    fs_err::remove_file(&path)?;
    Ok(durable::sync(durable::parent(&path))?)
}

/// Puts a blob back in the store if a whole copy was set aside. A hard link takes no space, and leaves that copy.
fn link_back(paths: &Paths, digest: &str) -> io::Result<bool> {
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

/// Removes the old layers if the new ones would not fit beside them, and returns whether it did.
///
/// On so full a disk the kubelet would delete images. Call this only when every image has its blobs.
fn make_room(paths: &Paths) -> io::Result<bool> {
    // An earlier repair's layers may be all that is left of an image that it could not restore.
    let Some(old) = aside::copies(&paths.snapshots()).pop() else { return Ok(false) };
    if files::has_room(&paths.snapshotter, tree::size(&old)?, false)? {
        return Ok(false);
    }
    tree::remove(&old).map(|()| true)
}

/// Whether every layer is stored for this node's architecture, or for any if the image has no such manifest.
fn can_be_unpacked(manifests: &[Manifest], stored: &BTreeSet<String>) -> bool {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let is_native = |manifest: &Manifest| manifest.architecture == architecture;
    let has_native = manifests.iter().any(is_native);
    let mut candidates = manifests.iter().filter(|manifest| is_native(manifest) || !has_native);
    candidates
        .any(|manifest| manifest.layers.iter().all(|layer| stored.contains(&layer.blob.digest)))
}
