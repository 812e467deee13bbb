//! Finishes the storing of blobs that a power cut has interrupted.
//!
//! containerd writes a blob in the folder `ingest`, syncs it, renames it into the store, and records it in
//! `meta.db`. Before version 2.2 it does not sync the rename. So after a cut the database can list a blob
//! that is still in `ingest`, where containerd's collector deletes it as soon as it starts.

use std::collections::BTreeSet;
use std::path::PathBuf;

use common::disk::bolt::{self, Item};
use common::disk::durable::{self, missing_is_fine};
use common::problem::Problem;
use common::report::Reporter;

use super::{Database, open};
use crate::code::Code;
use crate::containerd::{NAMESPACE, Paths};
use crate::content::digest_of_file;

/// Does nothing while containerd runs.
pub fn finish(paths: &Paths, reporter: &Reporter, dry_run: bool) -> anyhow::Result<()> {
    let files = files(paths)?;
    if files.is_empty() {
        return Ok(());
    }
    let Database::Locked(database) = open(&paths.database)? else { return Ok(()) };
    let mut missing = BTreeSet::new();
    bolt::find_damage(&database, |Item { path, name, .. }| {
        if path == ["v1", NAMESPACE, "content", "blob"] {
            missing.extend(paths.blobs().path(name).filter(|blob| !blob.exists()));
        }
    })?;
    for file in files {
        // The other files are downloads that containerd can resume, and may be large.
        if missing.is_empty() {
            break;
        }
        let digest = digest_of_file(&file)?;
        let Some(blob) = paths.blobs().path(&digest).and_then(|it| missing.take(&it)) else {
            continue;
        };
        if dry_run {
            tracing::info!("would move {} to {}", file.display(), blob.display());
            continue;
        }
        durable::create_folder(durable::parent(&blob), 0o755)?;
        durable::rename(&file, &blob)?;
        let message = format!(
            "Moved the blob {digest} into containerd's store. A power cut had left it in {}.",
            file.display()
        );
        let repair = Problem::repaired(Code::BlobRestored, &digest, message);
        reporter.repaired("restore", "interrupted-blob", repair);
    }
    Ok(())
}

/// The blobs that containerd was writing.
fn files(paths: &Paths) -> anyhow::Result<Vec<PathBuf>> {
    let folders = missing_is_fine(fs_err::read_dir(paths.content.join("ingest")))?;
    let mut files = Vec::new();
    for folder in folders.into_iter().flatten() {
        files.extend(Some(folder?.path().join("data")).filter(|file| file.is_file()));
    }
    Ok(files)
}
