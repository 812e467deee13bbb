//! Making a volume.

use common::disk::durable;
use common::legacy::logging;

use super::wish::{Means, Plan, SizeRange, Wish};
use super::{delete, image, quota};
use crate::error::{Error, Result};
use crate::kernel;
use crate::pool::{
    self, Backend, Claim, Filesystem, Folder, Pool, Record, Stage, Volume, VolumeId,
};
use crate::quantity;

#[derive(Clone, Debug)]
pub struct Order {
    pub name: String,
    pub wish: Wish,
    pub size: SizeRange,
    pub claim: Option<Claim>,
    /// See [`Record::provisional`].
    pub provisional: bool,
}

pub fn means(pool: &Pool) -> Result<Means> {
    Ok(Means {
        quotas: pool.quotas()?.is_some(),
        preallocation: pool.can_preallocate(),
        mkfs_ext4: image::mkfs(Filesystem::Ext4).is_some(),
        mkfs_xfs: image::mkfs(Filesystem::Xfs).is_some(),
    })
}

/// Why the pool can make no volume for a claim of the default class, however much space it has.
pub fn obstacle(pool: &Pool) -> Result<Option<String>> {
    if pool.is_in_memory() {
        return Ok(Some(pool::in_memory(pool.path())));
    }
    let plan = Wish::default().plan(SizeRange::default(), means(pool)?);
    Ok(plan.err().map(|why| format!("no volume with a size limit can be made: {why}")))
}

/// Makes the volume, or finds the one that an earlier call made.
pub fn create(pool: &Pool, id: &VolumeId, order: &Order) -> Result<Volume> {
    if let Some(volume) = pool.find(id)? {
        check_same(&volume.record, order)
            .map_err(|how| Error::Differs(format!("volume {id} exists, and {how}")))?;
        delete::check_whole(&volume)?;
        // That call may have died between its rename and the sync.
        durable::sync(durable::parent(volume.folder.path()))?;
        return Ok(volume);
    }
    let (plan, size) = order.wish.plan(order.size, means(pool)?)?;
    delete::clear_leftovers(pool, id)?;

    let (draft, folder) = (pool.folder(Stage::Creating, id), pool.folder(Stage::Live, id));
    let record = build(pool, &draft, order, plan, size).inspect_err(|_| {
        if let Err(error) = delete::clear_leftovers(pool, id) {
            tracing::debug!("the next sweep has to remove the unfinished {id}: {error}");
        }
    })?;
    durable::rename(draft.path(), folder.path())?;

    let owner =
        order.claim.as_ref().map(|claim| format!(" for {}/{}", claim.namespace, claim.name));
    let reason = if owner.is_some() { "claim" } else { "csi-call" };
    let (owner, size) = (owner.unwrap_or_default(), quantity::exact(size));
    logging::change(
        "create",
        reason,
        id,
        format!("created {id}{owner}: {size}, {}", record.backend.name()),
    );
    Ok(Volume { id: id.clone(), folder, record })
}

/// Ends the time in which the volume may be discarded as never used.
pub fn confirm(volume: &mut Volume) -> Result<()> {
    if std::mem::take(&mut volume.record.provisional) {
        volume.folder.save(&volume.record)?;
    }
    Ok(())
}

fn check_same(record: &Record, order: &Order) -> Result<(), String> {
    if record.name != order.name {
        Err(format!("was made under the name {:?}", record.name))
    } else if !order.size.contains(record.capacity_bytes) {
        Err(format!("its size is {}", quantity::exact(record.capacity_bytes)))
    } else {
        order.wish.check(record)
    }
}

fn build(pool: &Pool, draft: &Folder, order: &Order, plan: Plan, size: u64) -> Result<Record> {
    let save = |backend| {
        let (name, claim) = (order.name.clone(), order.claim.clone());
        let record = Record {
            name,
            capacity_bytes: size,
            backend,
            claim,
            pv_uid: None,
            provisional: order.provisional,
            history: Default::default(),
        };
        draft.save(&record).map(|()| record)
    };
    let room = pool.make_room(size)?;
    // Not synced here: saving the record and the final rename see to that.
    fs_err::create_dir(draft.path())?;
    Ok(match plan {
        Plan::Image(filesystem) => {
            image::allocate(&draft.image(), size)?;
            drop(room);
            image::format(&draft.image(), filesystem)?;
            save(Backend::Image { filesystem })?
        }
        Plan::Quota => {
            let quotas = quota::of(pool)?;
            let project = quota::free_project(&quotas)?;
            // First, so that a sweep knows which limit to lift.
            let record = save(Backend::Quota { project })?;
            durable::create_folder(&draft.data(), 0o755)?;
            kernel::quota::assign(&draft.data(), project)?;
            quota::limit(&quotas, project, size)?;
            record
        }
        Plan::Directory => {
            drop(room);
            durable::create_folder(&draft.data(), 0o755)?;
            save(Backend::Directory)?
        }
    })
}
