//! Removing a volume. This is the only code that destroys data.

use std::io;
use std::time::{Duration, Instant};

use common::logging;
use common::{durable, mountinfo, tree};

use super::mounts::Mounts;
use super::{image, publish};
use crate::error::{Error, Result};
use crate::pool::{Backend, Pool, Stage, Volume, VolumeId};

/// udev opens each device that changes, and so delays its release by a moment.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

/// Removes the volume and its data, unless it is in use. It is fine if it has already gone.
pub fn delete(pool: &Pool, id: &VolumeId, why: &str) -> Result<()> {
    clear_leftovers(pool, id)?;
    let Some(volume) = pool.find(id)? else { return Ok(()) };
    check_unused(&volume)?;
    let retire = || durable::rename(volume.folder.path(), pool.folder(Stage::Deleting, id).path());
    match retire() {
        // An XFS with parent pointers, as mkfs now makes it, needs free blocks even for a rename.
        // So the data goes first. The record stays, so that the deletion is taken up again after a crash.
        Err(error) if error.kind() == io::ErrorKind::StorageFull => {
            tracing::info!("the pool is full, so the data of {id} is removed in place: {why}");
            tree::remove(&volume.folder.image())?;
            tree::remove(&volume.folder.data())?;
            retire()?;
        }
        result => result?,
    }
    logging::change("delete", "requested", id, format!("deleted {id}: {why}"));
    Ok(clear_leftovers(pool, id)?)
}

/// Removes what an unfinished creation or deletion of `id` left.
pub fn clear_leftovers(pool: &Pool, id: &VolumeId) -> io::Result<()> {
    for stage in [Stage::Creating, Stage::Deleting] {
        let folder = pool.folder(stage, id);
        let Some(found) = durable::missing_is_fine(fs_err::symlink_metadata(folder.path()))? else {
            continue;
        };
        // If the rename that brought it here were lost in a power cut, half a volume would be live.
        durable::sync(durable::parent(folder.path()))?;
        if found.is_dir()
            && let Ok(Backend::Quota { project }) = folder.record().map(|record| record.backend)
            && let Some(quotas) = pool.quotas()?
        {
            quotas.set_limits(project, 0, 0)?;
        }
        if found.is_dir() {
            image::give_space_back(&folder.image());
        }
        tree::remove(folder.path())?;
        durable::sync(durable::parent(folder.path()))?;
    }
    Ok(())
}

pub fn check_unused(volume: &Volume) -> Result<()> {
    let id = &volume.id;
    let folder = fs_err::canonicalize(volume.folder.path())?;
    let inside = mountinfo::read()?.into_iter().find(|mount| mount.point.starts_with(&folder));
    if let Some(mount) = Mounts::read()?.of(id).next().or(inside.as_ref()) {
        return Err(Error::Blocked(format!(
            "volume {id} is in use: {} is mounted",
            mount.point.display()
        )));
    }
    // A mount in another namespace shows only as a device that will not go.
    if matches!(volume.record.backend, Backend::Image { .. })
        && volume.folder.image().try_exists()?
    {
        publish::release_devices(volume)?;
        let deadline = Instant::now() + RELEASE_PATIENCE;
        while let Some(path) = image::devices(volume)?.pop().map(|device| device.path().to_owned())
        {
            if Instant::now() > deadline {
                return Err(Error::Blocked(format!(
                    "volume {id} is in use: something has {} open",
                    path.display()
                )));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    Ok(())
}
