//! Checks one layer against its blob.
//!
//! containerd unpacks the blob into a scratch snapshot, and the two folders are compared. So every format
//! and every odd archive is read just as it was the first time, and the copy is ready for a repair.

use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use common::text;
use tokio::task::spawn_blocking;

use super::files;
use crate::containerd::{Containerd, Lease};
use crate::content::Layer;

/// Holds the scratch snapshots of one check.
pub const LEASE: Lease = Lease("relight-layer-check");

/// How far a check goes if no damage is evident.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// It stops there, and so reads no file.
    EvidentOnly,
    /// It reads the files, and stops there if they have the checksum that the last check found.
    IfChanged,
    Full,
    /// The copy may also use the space that the kubelet wants free.
    Urgent,
}

#[derive(Debug)]
pub enum Finding {
    Whole {
        checksum: String,
    },
    /// Its files have the checksum that the last check found.
    Unchanged,
    /// This is all that [`Effort::EvidentOnly`] can say in a layer's favour.
    NothingEvident,
    /// `fresh` is a good copy of `folder`. It lasts until [`LEASE`] is released.
    Mendable {
        damage: String,
        folder: PathBuf,
        fresh: PathBuf,
        checksum: String,
    },
    /// There is no good copy to compare with. Some damage shows even so.
    NoCopy {
        damage: Option<String>,
        cause: Cause,
    },
}

#[derive(Debug)]
pub enum Cause {
    /// It was discarded after the unpacking, or never fetched.
    NoBlob,
    /// The blob with this digest is damaged.
    BadBlob(String),
    Failed(anyhow::Error),
}

/// `sources` are the layer as each image has it, if that blob is in the store. The caller holds [`LEASE`].
pub async fn check(
    containerd: &Containerd,
    name: &str,
    parent: &str,
    sources: &[Layer],
    effort: Effort,
    last_checksum: Option<String>,
) -> anyhow::Result<Finding> {
    let folder = containerd.layer_folder(LEASE, name).await?;
    let usage = containerd.usage(name).await?;
    let (size, inodes) = (usage.size.try_into()?, usage.inodes.try_into()?);
    let layer = folder.clone();
    let mut damage = spawn_blocking(move || files::evident_damage(&layer, size, inodes)).await??;
    if effort == Effort::EvidentOnly && damage.is_none() {
        return Ok(Finding::NothingEvident);
    }
    if let (Effort::IfChanged, None, Some(last)) = (effort, &damage, last_checksum) {
        let layer = folder.clone();
        if spawn_blocking(move || files::checksum(&layer)).await?? == last {
            return Ok(Finding::Unchanged);
        }
        damage = Some("its files have changed since its last check".into());
    }

    let mut cause = Cause::NoBlob;
    for source in sources {
        let unpacked = async {
            let is_urgent = effort == Effort::Urgent || damage.is_some();
            let has_room = files::has_room(&containerd.paths.snapshots(), size, is_urgent)?;
            ensure!(
                has_room,
                "the disk has too little room for a second copy, of {}",
                text::size(size)
            );
            unpack(containerd, parent, source).await
        };
        match unpacked.await {
            Ok(Some(fresh)) => return compare(fresh, folder).await,
            // Its image has been deleted meanwhile. containerd drops a blob's record before its file.
            Ok(None)
                if containerd
                    .blob_digests()
                    .await
                    .is_ok_and(|it| !it.contains(&source.blob.digest)) => {}
            Ok(None) => cause = Cause::BadBlob(source.blob.digest.clone()),
            Err(error) => cause = Cause::Failed(error),
        }
    }
    Ok(Finding::NoCopy { damage, cause })
}

/// Returns the folder of a copy that is proved good, or `None` if the blob is proved bad.
async fn unpack(
    containerd: &Containerd,
    parent: &str,
    source: &Layer,
) -> anyhow::Result<Option<PathBuf>> {
    let scratch = containerd.prepare(LEASE, &source.blob.digest, parent).await?;
    // The diff ID covers every byte that was unpacked, and the layer's own name is made from it.
    let error = match containerd.unpack(&source.blob, &scratch).await {
        Ok(diff_id) if diff_id == source.diff_id => return Ok(Some(scratch.folder)),
        Ok(diff_id) => anyhow!("its blob holds {diff_id}, and not {}", source.diff_id),
        Err(error) => error.into(),
    };
    let (blobs, digest) = (containerd.paths.blobs(), source.blob.digest.clone());
    if spawn_blocking(move || blobs.is_whole(&digest)).await? { Err(error) } else { Ok(None) }
}

async fn compare(fresh: PathBuf, folder: PathBuf) -> anyhow::Result<Finding> {
    let compare = move || match files::first_difference(&fresh, &folder)? {
        Some(damage) => {
            let (damage, checksum) = (text::brief(&damage), files::checksum(&fresh)?);
            Ok(Finding::Mendable { damage, folder, fresh, checksum })
        }
        None => Ok(Finding::Whole { checksum: files::checksum(&folder)? }),
    };
    spawn_blocking(compare).await?
}
