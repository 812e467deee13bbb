//! The pool: the folder that holds the volumes, and the format that users keep.
//!
//! ```text
//! pool.json               the format's version and the pool's ID
//! live/ID/volume.json     a volume's record, beside its `image` or its `data/`
//! creating/ID/            being made; no pod has seen it
//! deleting/ID/            its deletion was asked for
//! ```
//!
//! A volume changes stage by one rename. So whatever a crash interrupts, all in `live` is whole,
//! and all in the other two may go.

mod disk;
mod id;
mod identity;
mod pools;
mod record;
mod space;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use common::disk::durable::{self, missing_is_fine};
use common::disk::lock::Lock;
use common::disk::mountinfo;
use common::time::Pace;
use uuid::Uuid;

pub use self::id::VolumeId;
pub use self::pools::Pools;
pub use self::record::{Backend, Claim, Filesystem, History, Record};
pub use self::space::{PROJECTS, Reserve};
use crate::error::{Error, Result};

const LIVE: &str = "live";
const IMAGE: &str = "image";
const DATA: &str = "data";

/// Where a pool should be, and what surrounds it.
#[derive(Clone, Debug)]
pub struct Location {
    pub path: PathBuf,
    /// A file outside the pool that remembers its ID.
    pub known_pools: PathBuf,
    pub kubelet_root: PathBuf,
    pub reserve: Option<Reserve>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Creating,
    Live,
    Deleting,
}

impl Stage {
    const ALL: [Self; 3] = [Self::Creating, Self::Live, Self::Deleting];

    fn folder(self) -> &'static str {
        match self {
            Self::Creating => "creating",
            Self::Live => LIVE,
            Self::Deleting => "deleting",
        }
    }
}

/// A pool that has proved to be the right one.
#[derive(Debug)]
pub struct Pool {
    pub id: Uuid,
    location: Location,
    /// Absent when the pool is only looked at.
    lock: Option<Lock>,
    /// Held from checking for room until that room is taken.
    allocation: Mutex<()>,
    /// When to look again at images that all had their space.
    hole_search: Mutex<Pace>,
    preallocates: OnceLock<bool>,
}

impl Pool {
    /// Opens the pool for this process alone, and starts one if nothing says that there should be one.
    pub fn open(location: &Location) -> Result<Self> {
        let open = || -> anyhow::Result<Self> {
            if check(location)?.is_none() {
                durable::create_folder(&location.path, 0o700)?;
            }
            let lock = Lock::acquire(&location.path, Duration::from_secs(1))?;
            check_path(&location.path)?;
            let id = identity::establish(location)?;
            for stage in Stage::ALL {
                durable::create_folder(&location.path.join(stage.folder()), 0o700)?;
            }
            Ok(Self::new(id, location, Some(lock)))
        };
        open().map_err(|error| Error::NoPool(format!("{error:#}")))
    }

    /// Looks at the pool and changes nothing. `None` if it is yet to be started.
    pub fn inspect(location: &Location) -> Result<Option<Self>> {
        let id = check(location).map_err(|error| Error::NoPool(format!("{error:#}")))?;
        Ok(id.map(|id| Self::new(id, location, None)))
    }

    fn new(id: Uuid, location: &Location, lock: Option<Lock>) -> Self {
        Self {
            id,
            location: location.clone(),
            lock,
            allocation: Mutex::default(),
            hole_search: Mutex::new(Pace::slow()),
            preallocates: OnceLock::new(),
        }
    }

    /// Whether an image can be given its space in advance. A full disk gets the benefit of the doubt.
    pub fn can_preallocate(&self) -> bool {
        let known = self.preallocates.get().copied();
        let found = known.or_else(|| disk::can_preallocate(self.path()));
        found.is_none_or(|found| *self.preallocates.get_or_init(|| found))
    }

    /// Such a pool is served only until its volumes have gone, and has no room for more.
    pub fn is_in_memory(&self) -> bool {
        disk::is_in_memory(self.path())
    }

    /// False once its disk has gone, or another has been mounted over it.
    pub fn is_in_place(&self) -> bool {
        self.lock.as_ref().is_some_and(|lock| lock.covers(self.path()))
    }

    pub fn path(&self) -> &Path {
        &self.location.path
    }

    pub fn folder(&self, stage: Stage, id: &VolumeId) -> Folder {
        Folder(self.path().join(stage.folder()).join(id.as_str()))
    }

    /// Sorted. Entries that cannot be volumes are not ours, and are passed over.
    pub fn ids(&self, stage: Stage) -> io::Result<Vec<VolumeId>> {
        let mut ids = Vec::new();
        for entry in missing_is_fine(fs_err::read_dir(self.path().join(stage.folder())))?
            .into_iter()
            .flatten()
        {
            ids.extend(entry?.file_name().to_str().and_then(VolumeId::parse));
        }
        ids.sort();
        Ok(ids)
    }

    /// The live volume `id`. A damaged one is an error, and never "absent".
    pub fn find(&self, id: &VolumeId) -> Result<Option<Volume>> {
        let folder = self.folder(Stage::Live, id);
        let Some(found) = missing_is_fine(fs_err::symlink_metadata(folder.path()))? else {
            // With the whole of `live` missing, nothing is known about any volume.
            fs_err::metadata(durable::parent(folder.path()))?;
            return Ok(None);
        };
        let record =
            if found.is_dir() { folder.record() } else { Err("it is not a folder".into()) };
        let record = record.map_err(|why| {
            let path = folder.path().display();
            Error::Blocked(format!(
                "the record in {path} is unusable ({why}); the data is untouched: see \"A damaged record\" in the manual"
            ))
        })?;
        Ok(Some(Volume { id: id.clone(), folder, record }))
    }

    pub fn get(&self, id: &VolumeId) -> Result<Volume> {
        if let Some(volume) = self.find(id)? {
            return Ok(volume);
        }
        self.check_others_are_available()?;
        Err(Error::NotFound(format!("there is no volume {id} in {}", self.path().display())))
    }
}

#[derive(Clone, Debug)]
pub struct Volume {
    pub id: VolumeId,
    pub folder: Folder,
    pub record: Record,
}

/// One volume's folder.
#[derive(Clone, Debug)]
pub struct Folder(PathBuf);

impl Folder {
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn image(&self) -> PathBuf {
        self.0.join(IMAGE)
    }

    pub fn data(&self) -> PathBuf {
        self.0.join(DATA)
    }

    pub fn record(&self) -> Result<Record, String> {
        Record::read(&self.record_file())
    }

    pub fn save(&self, record: &Record) -> io::Result<()> {
        record.write(&self.record_file())
    }

    fn record_file(&self) -> PathBuf {
        self.0.join("volume.json")
    }
}

/// The live volume whose image or data `path` is in, told from the path alone so that it works with
/// the pool gone. The first match counts, as all below it is a pod's to name.
pub fn volume_of(path: &Path) -> Option<VolumeId> {
    let parts: Vec<_> = path.iter().collect();
    parts.windows(3).find_map(|window| match window {
        [stage, id, content] if *stage == LIVE && (*content == IMAGE || *content == DATA) => {
            VolumeId::parse(id.to_str()?)
        }
        _ => None,
    })
}

/// The pool's ID, or `None` if a pool may be started here.
fn check(location: &Location) -> anyhow::Result<Option<Uuid>> {
    // A filesystem that has shut down fails every call.
    if rustix::fs::stat(&location.path).is_err_and(|errno| errno == rustix::io::Errno::IO) {
        anyhow::bail!(
            "the filesystem that holds {} has shut down; read the kernel's log (`journalctl -k`), check the disk, and reboot",
            location.path.display()
        );
    }
    let id = identity::check(location)?;
    pools::check_not_moved(&location.path)?;
    anyhow::ensure!(id.is_some() || !disk::is_in_memory(&location.path), in_memory(&location.path));
    Ok(id)
}

pub fn in_memory(path: &Path) -> String {
    format!(
        "{} is in memory (tmpfs), where a reboot loses every volume, so none is made; set RELIGHT_POOL to a folder on a disk",
        path.display()
    )
}

/// Fails if [`volume_of`] would be misled by the pool's own path, as the table of mounts or sysfs shows it.
fn check_path(pool: &Path) -> anyhow::Result<()> {
    let (real, mounts) = (fs_err::canonicalize(pool)?, mountinfo::read()?);
    let in_filesystem = mountinfo::holding(&real, &mounts)
        .and_then(|mount| Some(mount.root.join(real.strip_prefix(&mount.point).ok()?)));
    for path in in_filesystem.iter().chain([&real]) {
        let found = volume_of(&path.join(LIVE).join("volume").join(DATA));
        anyhow::ensure!(
            found == VolumeId::parse("volume"),
            "{} looks like a part of a volume (live/NAME/data); choose another --pool",
            path.display()
        );
    }
    Ok(())
}

#[cfg(test)]
pub mod tests;
