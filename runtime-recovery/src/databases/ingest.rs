//! Finishes the storing of blobs that a power cut has interrupted.
//!
//! containerd writes a blob in the folder `ingest`, syncs it, renames it into the store, and records it in
//! `meta.db`. Before version 2.2 it does not sync the rename. So after a cut the database can list a blob
//! that is still in `ingest`, where containerd's collector deletes it as soon as it starts.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use common::disk::durable::{self, missing_is_fine};
use common::problem::Problem;
use common::report::Reporter;

use crate::code::Code;
use crate::containerd::{NAMESPACE, Paths};
use crate::content::digest_of_file;

/// `listed` has the digests of the blobs that should be in the store. containerd must not be running.
pub fn finish(
    paths: &Paths,
    listed: &BTreeSet<String>,
    reporter: &Reporter,
    dry_run: bool,
) -> io::Result<()> {
    let places = listed.iter().filter_map(|digest| paths.blobs().path(digest));
    let mut missing: BTreeSet<_> = places.filter(|place| !place.exists()).collect();
    for file in candidates(paths)? {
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

/// The files that containerd was writing, and that may be whole blobs of Kubernetes' namespace.
fn candidates(paths: &Paths) -> io::Result<Vec<PathBuf>> {
    let folders = missing_is_fine(fs_err::read_dir(paths.content.join("ingest")))?;
    let mut files = Vec::new();
    for folder in folders.into_iter().flatten() {
        let folder = folder?.path();
        let Ok(data) = folder.join("data").metadata() else { continue };
        let is_partial = note(&folder, "total").is_some_and(|it| it != data.len().to_string());
        let is_foreign =
            note(&folder, "ref").is_some_and(|it| it.split('/').next() != Some(NAMESPACE));
        if data.is_file() && !is_partial && !is_foreign {
            files.push(folder.join("data"));
        }
    }
    Ok(files)
}

/// containerd does not sync these small files, so the cut may have left one empty or full of zeros.
fn note(folder: &Path, name: &str) -> Option<String> {
    fs_err::read_to_string(folder.join(name)).ok().filter(|it| !it.is_empty() && !it.contains('\0'))
}
