//! Giving a volume to a pod, and taking it back. Neither formats, creates or removes data.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use common::disk::durable::missing_is_fine;
use common::legacy::logging;
use common::text;
use rustix::fs::Gid;
use rustix::mount::MountAttrFlags;

use super::mounts::{self, Entry, Mounts};
use super::wish::Wish;
use super::{create, delete, filesystem, group, image, kubelet_record, quota};
use crate::error::{Doing, Error, Result};
use crate::kernel::loop_device;
use crate::kernel::mount::{self, Detached};
use crate::pool::{self, Backend, Filesystem, Pool, Volume, VolumeId};

/// How a pod wants a volume.
#[derive(Clone, Debug)]
pub struct Use {
    pub wish: Wish,
    /// The pod's `fsGroup`.
    pub group: Option<Gid>,
    /// No other target may have it meanwhile.
    pub exclusive: bool,
}

impl Use {
    pub fn make_read_only(&mut self) {
        self.wish.flags.attributes |= MountAttrFlags::MOUNT_ATTR_RDONLY;
    }
}

pub fn publish(pool: &Pool, id: &VolumeId, target: &str, wanted: &Use) -> Result<()> {
    let real_target = mounts::real_target(target)?;
    let mut volume = pool.get(id)?;
    let target = real_target.ok_or_else(|| {
        Error::Blocked(format!("the folder that holds {target:?} does not exist"))
    })?;
    check_outside(pool, &target)?;

    let mounts = Mounts::read()?;
    match mounts.at(&target) {
        Some(entry) if entry.stale => mount::unmount(&target)?,
        Some(entry) => return check_same(entry, &volume, wanted),
        None => {}
    }
    wanted
        .wish
        .check(&volume.record)
        .map_err(|how| Error::Blocked(format!("volume {id} cannot be used so: {how}")))?;
    if let Some(other) = mounts.of(id).next().filter(|_| wanted.exclusive) {
        return Err(Error::Blocked(format!(
            "volume {id} is for one pod at a time, and {} has it",
            other.point.display()
        )));
    }

    delete::check_whole(&volume)?;
    create::confirm(&mut volume)?;
    make_target(&target, volume.record.backend.is_block())?;
    // After most errors the kubelet never unpublishes, so nothing may be left half done.
    attach(pool, &volume, &target, wanted).inspect_err(|_| {
        if let Err(error) = release_devices(&volume).and(remove_target(&target)) {
            tracing::warn!("cannot undo the failed publication of {id}: {error}");
        }
    })?;
    logging::change("publish", "csi-call", id, format!("published {id} at {}", target.display()));
    Ok(())
}

/// Needs neither the record nor the pool, since the kubelet retries a failure for ever.
pub fn unpublish(
    pool: Option<&Pool>,
    kubelet_root: &Path,
    id: Option<&VolumeId>,
    target: &str,
) -> Result<()> {
    if let Some(target) = mounts::real_target(target)? {
        pool.map_or(Ok(()), |pool| check_outside(pool, &target))?;
        // A volume whose folder was moved out of the pool is no longer known by its path. But the
        // kubelet gives each of its targets to one volume only.
        let is_kubelets = kubelet_root
            .canonicalize()
            .is_ok_and(|root| kubelet_record::file_for(&root, &target).is_some());
        while let Some(entry) = Mounts::read()?.at(&target) {
            let is_this = |id: &&VolumeId| {
                entry.volume.as_ref().map_or(entry.stale || is_kubelets, |found| found == *id)
            };
            let Some(id) = id.filter(is_this) else {
                return Err(Error::Blocked(format!(
                    "what is mounted on {} is not this volume; unmount it",
                    target.display()
                )));
            };
            mount::unmount(&target)?;
            logging::change(
                "unpublish",
                "csi-call",
                id,
                format!("unpublished {id} from {}", target.display()),
            );
            if let Some(number) = entry.device
                && !Mounts::read()?.uses_device(number)
            {
                release(number, id)?;
            }
        }
        remove_target(&target)?;
    }
    match pool.zip(id).and_then(|(pool, id)| pool.find(id).ok().flatten()) {
        Some(volume) => Ok(release_devices(&volume)?),
        None => Ok(()),
    }
}

/// Lets go of the image's devices that no mount uses.
pub(super) fn release_devices(volume: &Volume) -> io::Result<()> {
    let devices = missing_is_fine(image::devices(volume))?.unwrap_or_default();
    for number in devices.into_iter().map(|device| device.number()).collect::<Vec<_>>() {
        if !Mounts::read()?.uses_device(number) {
            release(number, &volume.id)?;
        }
    }
    Ok(())
}

fn release(device: u32, id: &VolumeId) -> io::Result<()> {
    loop_device::release(device, |file| pool::volume_of(file).as_ref() == Some(id))
}

fn check_outside(pool: &Pool, target: &Path) -> Result<()> {
    if pool.path().canonicalize().is_ok_and(|pool| target.starts_with(pool)) {
        return Err(Error::Invalid(format!("the target {} is inside the pool", target.display())));
    }
    Ok(())
}

fn check_same(entry: &Entry, volume: &Volume, wanted: &Use) -> Result<()> {
    let (mount, flags) = (&entry.mount, &wanted.wish.flags);
    let differs =
        |how| Err(Error::Differs(format!("{} is already mounted {how}", mount.point.display())));
    if entry.volume.as_ref() != Some(&volume.id) {
        differs("with something else")
    } else if wanted.wish.check(&volume.record).is_err() {
        differs("as another kind of volume")
    } else if mount.has("ro") != flags.is_read_only()
        || !flags.restrictions().all(|name| mount.has(name))
    {
        differs("with other flags")
    } else {
        Ok(())
    }
}

fn attach(pool: &Pool, volume: &Volume, target: &Path, wanted: &Use) -> Result<()> {
    let flags = &wanted.wish.flags;
    let is_image = matches!(volume.record.backend, Backend::Image { .. });
    let source = if is_image { volume.folder.image() } else { volume.folder.data() };
    let found = missing_is_fine(fs_err::symlink_metadata(&source))?;
    if !found.is_some_and(|found| if is_image { found.is_file() } else { found.is_dir() }) {
        return Err(Error::Blocked(format!(
            "{} is missing or has been replaced; restore it",
            source.display()
        )));
    }

    let mount = match volume.record.backend {
        Backend::Image { filesystem: Filesystem::None } => {
            image::mend(&source)?;
            // A read-only bind of a device node still takes writes: the device itself must refuse.
            let device = image::device(volume, Filesystem::None, flags.is_read_only())?;
            device.stay()?;
            Detached::bind(device.path())?
        }
        Backend::Image { filesystem } => {
            image::mend(&source)?;
            // Writable underneath also for a reader: the journal may need replaying, and a writer may join.
            let device = image::device(volume, filesystem, false)?;
            filesystem::mount(volume, filesystem, &device, &flags.filesystem)?
        }
        Backend::Quota { project } => {
            // A pod that has its data and no limit is better off than one that has neither.
            if let Err(error) = quota::restore(pool, volume, project) {
                tracing::warn!("volume {} has no size limit: {error}", volume.id);
            }
            Detached::bind(&source)?
        }
        Backend::Directory => Detached::bind(&source)?,
    };
    // Before the mount appears, as a repeated call does nothing more once it has.
    if let Some(group) = wanted.group.filter(|_| !flags.is_read_only()) {
        let unfinished = volume.folder.path().join("fsgroup-unfinished");
        let failures = group::apply(mount.root()?.as_fd(), group, &unfinished)
            .doing(|| format!("give volume {} to the pod's fsGroup", volume.id))?;
        if failures > 0 {
            let files = text::count(failures, "file");
            tracing::warn!(
                "{files} in volume {} could not be given to the pod's fsGroup; the next mount tries again",
                volume.id
            );
        }
    }
    mount.restrict(flags.attributes)?;
    Ok(mount.attach(target)?)
}

fn make_target(target: &Path, block: bool) -> Result<()> {
    match missing_is_fine(fs_err::symlink_metadata(target))? {
        None if block => drop(fs_err::File::create_new(target)?),
        None => fs_err::create_dir(target)?,
        Some(found) if if block { found.is_file() } else { found.is_dir() } => {}
        Some(_) => {
            let kind = if block { "a plain file" } else { "a folder" };
            return Err(Error::Invalid(format!(
                "the target {} exists and is not {kind}",
                target.display()
            )));
        }
    }
    Ok(())
}

/// Only if it is empty: whatever was written there with nothing mounted may be the only copy.
fn remove_target(target: &Path) -> io::Result<()> {
    let removed = match missing_is_fine(fs_err::symlink_metadata(target))? {
        None => Ok(()),
        Some(found) if found.is_dir() => fs_err::remove_dir(target),
        Some(found) if found.is_file() && found.len() == 0 => fs_err::remove_file(target),
        Some(_) => Err(io::ErrorKind::DirectoryNotEmpty.into()),
    };
    match removed {
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
            Err(io::Error::other(format!(
                "{} holds something that is not the volume's, so it stays; move that away",
                target.display()
            )))
        }
        result => missing_is_fine(result).map(drop),
    }
}
