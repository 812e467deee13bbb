//! Growing a volume, in use or not. The record changes last, so a retry does whatever is left.

use std::io;

use rustix::thread::CapabilitySet;

use super::request::SizeRange;
use super::{filesystem, image, quota};
use crate::error::{Error, IoContext, Result};
use crate::kernel::{loop_device, resize};
use crate::pool::{Backend, Filesystem, Pool, Volume, VolumeId};
use crate::quantity::{self, MIB};

/// Returns the size that the volume now has. It never shrinks.
pub fn grow(pool: &Pool, id: &VolumeId, range: SizeRange) -> Result<u64> {
    let mut volume = pool.get(id)?;
    let old = volume.record.capacity_bytes;
    if range.at_most.is_some_and(|most| most < old) {
        let size = quantity::exact(old);
        return Err(Error::BadSize(format!("volume {id} has {size}, and cannot shrink")));
    }
    if range.at_least <= old {
        return Ok(old);
    }
    let mut size = range.choose(MIB)?;
    match volume.record.backend {
        Backend::Image { filesystem } => {
            check_can_grow(filesystem)?;
            let path = volume.folder.image();
            // An interrupted attempt may have made the image larger than this, and XFS must not be
            // asked to shrink.
            let length = fs_err::symlink_metadata(&path)?.len();
            size = size.max(length.next_multiple_of(MIB));
            let room = pool.claim_room(size - length)?;
            image::extend(&path, size)?;
            image::reserve_missing_blocks(pool.reporter(), &volume)?;
            drop(room);
            grow_content(pool, &volume, filesystem, size)?;
        }
        Backend::Quota { project } => {
            let promised = quota::check(pool, &volume.folder.data(), project)?.limit;
            let _room = pool.claim_room(size.saturating_sub(promised))?;
            quota::limit(&quota::of(pool)?, project, size)?;
        }
        Backend::Directory => drop(pool.claim_room(size - old)?),
    }
    volume.record.capacity_bytes = size;
    volume.folder.save(&volume.record)?;
    let message = format!("grew {id} from {} to {}", quantity::exact(old), quantity::exact(size));
    pool.reporter().changed("grow", "requested", id, message);
    Ok(size)
}

/// Fails if [`grow_content`] would, before any space is taken.
fn check_can_grow(filesystem: Filesystem) -> Result<()> {
    let capabilities = rustix::thread::capabilities(None).map_err(io::Error::from)?.effective;
    if filesystem == Filesystem::Ext4 && !capabilities.contains(CapabilitySet::SYS_RESOURCE) {
        return Err(Error::Blocked(
            "growing ext4 needs CAP_SYS_RESOURCE, which this host withholds; copy the data to a larger volume".into(),
        ));
    }
    Ok(())
}

/// Makes the devices and the filesystem as large as the file, whether or not a pod has them.
fn grow_content(pool: &Pool, volume: &Volume, filesystem: Filesystem, size: u64) -> Result<()> {
    for device in image::devices(volume)? {
        device.refresh_size()?;
    }
    let grow = match filesystem {
        Filesystem::Ext4 => resize::ext4,
        Filesystem::Xfs => resize::xfs,
        Filesystem::None => return Ok(()),
    };
    let device = image::device(volume, filesystem, false)?;
    let number = device.number();
    let grown = filesystem::mount(pool, volume, filesystem, &device, &[]).and_then(|mount| {
        let root = mount.root()?;
        grow(&root, size / image::BLOCK)?;
        Ok(rustix::fs::syncfs(&root).io_context(|| "sync the grown filesystem".into())?)
    });
    drop(device);
    loop_device::recreate(number);
    grown
}
