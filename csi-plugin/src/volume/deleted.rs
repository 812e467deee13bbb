//! Keeps a deleted volume for three days, brings it back, and purges it.
//!
//! A command may do so beside the daemon. Each step is one rename out of `deleted`, so only one of the two succeeds.

use std::collections::HashSet;
use std::io;
use std::io::ErrorKind::{QuotaExceeded, StorageFull};

use common::disk::durable::{self, missing_is_fine};
use uuid::Uuid;

use super::delete;
use crate::error::{Error, Result};
use crate::pool::{Deleted, Pool, Space, Stage, Volume, VolumeId};
use crate::quantity::MIB;

/// Even with no reserve, deleted volumes leave this much for records.
const LEAST_FREE: u64 = 8 * MIB;

/// Moves a live volume that nothing uses to `deleted`. Returns false if the pool is too full for that.
pub(super) fn keep(pool: &Pool, volume: &Volume) -> Result<bool> {
    rename_earlier(pool, &volume.id)?;
    let held = missing_is_fine(volume.storage().held_bytes(pool, volume))?.unwrap_or(0);
    let place = pool.folder(Stage::Deleted, &volume.id);
    let moved = durable::create_folder(durable::parent(place.path()), 0o700)
        .and_then(|()| volume.folder.note_deletion(held))
        .and_then(|()| durable::rename(volume.folder.path(), place.path()));
    match moved {
        Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => {
            tracing::warn!("the pool is too full to keep the deleted {}", volume.id);
            Ok(false)
        }
        moved => Ok(moved.map(|()| true)?),
    }
}

/// A CSI caller may use an ID again. The deleted volume that had it gets another, so that it can still come back.
pub(super) fn rename_earlier(pool: &Pool, id: &VolumeId) -> io::Result<()> {
    let Some(earlier) = pool.find_deleted(id)? else { return Ok(()) };
    let name = VolumeId::for_name(&format!("{id}.{:08x}", fastrand::u32(..)));
    durable::rename(earlier.folder.path(), pool.folder(Stage::Deleted, &name).path())
}

/// Makes it a live volume again. It still has its space, so this needs no room.
pub fn undelete(pool: &Pool, Deleted { id, folder, .. }: &Deleted) -> Result<()> {
    let _lock = folder.lock()?;
    if delete::is_half_deleted(folder)? {
        return Err(Error::Blocked(format!("the deleted volume {id} is partly purged already")));
    }
    // Its claim has gone, so no new claim of that name must wait for it.
    if let Ok(mut record) = folder.record()
        && record.tracking.take().is_some()
    {
        record.history.revision = record.revision().saturating_add(1);
        record.history.released = true;
        folder.save(&record)?;
    }
    let live = pool.folder(Stage::Live, id);
    durable::rename(folder.path(), live.path())?;
    missing_is_fine(fs_err::remove_file(live.deletion_note()))?;
    pool.reporter().changed("undelete", "requested", id, format!("brought the deleted {id} back"));
    Ok(())
}

/// Removes its data for good.
pub fn purge(pool: &Pool, Deleted { id, folder, .. }: &Deleted, why: &str) -> Result<()> {
    if let Some(hold) = pool.config.deletion_hold() {
        return Err(delete::held_back(id, &hold));
    }
    let _lock = folder.lock()?;
    delete::check_not_mounted_by_hand(folder)?;
    // A live volume may have its ID by now.
    let name = VolumeId::for_name(&format!("purged-{}", Uuid::new_v4()));
    let doomed = pool.folder(Stage::Deleting, &name);
    delete::retire(folder, &doomed)?;
    pool.reporter().changed("purge", "deleted", id, format!("purged the deleted {id}: {why}"));
    Ok(delete::remove_files(pool, id, &doomed)?)
}

/// Frees `bytes` for a volume, or else purges nothing. Returns whether it has. The caller holds the pool's room.
pub(super) fn make_room(pool: &Pool, bytes: u64) -> Result<bool> {
    let mut all = measured(pool)?;
    all.retain(|it| it.held_bytes > 0);
    if all.iter().map(|it| it.held_bytes).fold(0, u64::saturating_add) < bytes {
        return Ok(false);
    }
    Ok(purge_in_turn(pool, &all, bytes, "a volume needs its space"))
}

/// Adds an hour to the age of each, unless a PV names it. A pod may then wait for it, as after a restore of etcd.
pub fn count_an_hour(pool: &Pool, with_pv: &HashSet<VolumeId>) -> io::Result<()> {
    for deleted in pool.deleted()?.iter().filter(|it| !with_pv.contains(&it.id)) {
        if let Err(error) = deleted.count_an_hour() {
            tracing::debug!("the deleted {} is kept for an hour more: {error}", deleted.id);
        }
    }
    Ok(())
}

/// Purges those whose time is up, or else the oldest if the disk runs low. Returns whether to look again soon.
pub fn tidy(pool: &Pool) -> Result<bool> {
    let all = pool.deleted()?;
    if all.is_empty() || pool.config.deletion_hold().is_some() {
        return Ok(false);
    }
    let is_over =
        |it: &&Deleted| it.is_time_up() || delete::is_half_deleted(&it.folder).unwrap_or(false);
    let results: Vec<_> =
        all.iter().filter(is_over).map(|it| purge(pool, it, "its time is up")).collect();
    // XFS frees the space of removed files only after a while, so the disk is measured at the next look.
    if !results.iter().any(Result::is_ok) {
        let _room = pool.lock_room()?;
        let Space { free, reserved, .. } = pool.space()?;
        if let lacking @ 1.. = reserved.max(LEAST_FREE).saturating_sub(free) {
            let mut all = measured(pool)?;
            all.sort_by_key(|it| it.held_bytes == 0);
            purge_in_turn(pool, &all, lacking, "the disk needs its space");
        }
    }
    results.into_iter().collect::<Result<()>>().map(|()| true)
}

/// The deleted volumes, oldest first, with what each holds now. A backup may have come to share an image's blocks.
fn measured(pool: &Pool) -> io::Result<Vec<Deleted>> {
    let measure = |Deleted { id, folder, .. }: Deleted| {
        let volume = Volume { id, record: folder.record().ok()?, folder };
        // A directory is slow to measure, and its note still holds.
        let storage = Some(volume.storage()).filter(|it| it.holds_its_size())?;
        storage.held_bytes(pool, &volume).ok()
    };
    let update =
        |it: Deleted| Deleted { held_bytes: measure(it.clone()).unwrap_or(it.held_bytes), ..it };
    Ok(pool.deleted()?.into_iter().map(update).collect())
}

/// Returns whether that has freed `bytes`.
fn purge_in_turn(pool: &Pool, all: &[Deleted], mut bytes: u64, why: &str) -> bool {
    for next in all {
        if bytes == 0 {
            break;
        }
        match purge(pool, next, why) {
            Ok(()) => bytes = bytes.saturating_sub(next.held_bytes),
            Err(error) => tracing::debug!("the deleted {} stays for now: {error}", next.id),
        }
    }
    bytes == 0
}

#[cfg(test)]
mod tests;
