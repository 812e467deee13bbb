//! Growing a volume, in use or not. The record changes last, so a retry does whatever is left.

use common::legacy::logging;

use super::wish::SizeRange;
use super::{image, quota};
use crate::error::{Error, Result};
use crate::pool::{Backend, Pool, VolumeId};
use crate::quantity::{self, MIB};

/// Returns the size that the volume now has. It never shrinks.
pub fn grow(pool: &Pool, id: &VolumeId, range: SizeRange) -> Result<u64> {
    let mut volume = pool.get(id)?;
    let old = volume.record.capacity_bytes;
    if range.at_most.is_some_and(|most| most < old) {
        return Err(Error::BadSize(format!(
            "volume {id} has {}, and cannot shrink",
            quantity::exact(old)
        )));
    }
    if range.at_least <= old {
        return Ok(old);
    }
    let mut size = range.choose(MIB)?;
    match volume.record.backend {
        Backend::Image { filesystem } => {
            image::check_can_grow(filesystem)?;
            let path = volume.folder.image();
            // An interrupted attempt may have gone further, and asking XFS for less would shrink it.
            let length = fs_err::symlink_metadata(&path)?.len();
            size = size.max(length.next_multiple_of(MIB));
            let room = pool.make_room(size - length)?;
            image::extend(&path, size)?;
            image::mend(&path)?;
            drop(room);
            image::grow_content(&volume, filesystem, size)?;
        }
        Backend::Quota { project } => {
            let promised = quota::check(pool, &volume.folder.data(), project)?.limit;
            let _room = pool.make_room(size.saturating_sub(promised))?;
            quota::limit(&quota::of(pool)?, project, size)?;
        }
        Backend::Directory => drop(pool.make_room(size - old)?),
    }
    volume.record.capacity_bytes = size;
    volume.folder.save(&volume.record)?;
    let message = format!("grew {id} from {} to {}", quantity::exact(old), quantity::exact(size));
    logging::change("grow", "requested", id, message);
    Ok(size)
}
