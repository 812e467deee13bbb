//! The quarantine keeps files that may matter until a person restores or purges them.
//!
//! An item is a folder with `record.json` and `data`, the thing itself. The record is on the disk
//! before the rename that brings the data, so data never lacks its record. A record without data is
//! left by a crash, and is ignored.

mod record;
pub mod verbs;

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use common::disk::durable::{self, missing_is_fine};
use common::disk::lock::Lock;
use common::disk::{expected_mounts, tree};
use common::report::Reporter;
use rustix::fs::{AtFlags, CWD, RenameFlags, StatxFlags};

pub use self::record::Record;
use crate::cli::Settings;

/// The name of the folders that are used when `--quarantine` cannot be.
const FALLBACK_NAME: &str = "relight-quarantine";
const DATA: &str = "data";
const RECORD: &str = "record.json";
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Quarantine {
    /// In order of preference: `--quarantine`, a folder beside the kubelet's root, and one inside it.
    /// The one inside comes last because `kubeadm reset` empties the root.
    places: [PathBuf; 3],
    pods: PathBuf,
    /// The items' sizes by ID, for the metrics.
    sizes: HashMap<String, u64>,
}

#[derive(Debug)]
pub struct Item {
    pub id: String,
    folder: PathBuf,
}

impl Quarantine {
    pub fn new(settings: &Settings) -> Self {
        let root = settings.kubelet.root();
        let real_root = root.canonicalize().unwrap_or_else(|_| root.into());
        let (beside, inside) = (real_root.with_file_name(FALLBACK_NAME), root.join(FALLBACK_NAME));
        let places = [settings.quarantine.clone(), beside, inside];
        Self { places, pods: settings.kubelet.pods(), sizes: HashMap::new() }
    }

    /// Moves `origin`, whose folder is open as `folder`, into a new item. Returns its ID.
    pub fn add(&self, folder: BorrowedFd<'_>, origin: &Path, reason: &str) -> io::Result<String> {
        let name = origin.file_name().ok_or(io::ErrorKind::InvalidInput)?;
        let record = Record::new(origin, reason);
        let item = self.new_item(self.place_for(folder, origin, make_private)?, &record.stem())?;
        let _lock = item.lock()?;
        let moved = record.write(&item.folder.join(RECORD)).and_then(|()| {
            Ok(rustix::fs::renameat_with(folder, name, CWD, item.data(), RenameFlags::NOREPLACE)?)
        });
        if let Err(error) = moved {
            // The first error is the one to report.
            let _ = item.remove_record();
            return Err(error);
        }
        durable::sync(&item.folder)?;
        rustix::fs::fsync(folder)?;
        Ok(item.id)
    }

    /// The items, oldest first if the clock was right.
    pub fn items(&self) -> io::Result<Vec<Item>> {
        let mut items = Vec::new();
        let mut seen = HashSet::new();
        for place in &self.places {
            let Some(real) = missing_is_fine(fs_err::canonicalize(place))? else { continue };
            if !real.is_dir() || !seen.insert(real) {
                continue;
            }
            for entry in fs_err::read_dir(place)? {
                let entry = entry?;
                let item =
                    Item { id: entry.file_name().to_string_lossy().into(), folder: entry.path() };
                // The folder may have been chosen badly, and hold things that are not ours.
                if Record::is_id(&item.id) && entry.file_type()?.is_dir() && item.has_data()? {
                    items.push(item);
                }
            }
        }
        items.sort_by(|one, other| one.id.cmp(&other.id));
        Ok(items)
    }

    /// An item is measured once, as it may be large and does not change.
    pub async fn update_metrics(&mut self, reporter: &Reporter) {
        let Some(Ok(items)) = reporter.has_metrics().then(|| self.items()) else { return };
        let known = std::mem::take(&mut self.sizes);
        let size = move |item: Item| {
            let size = known.get(&item.id).copied().or_else(|| tree::size(&item.data()).ok());
            (item.id, size.unwrap_or(0))
        };
        let sizes = tokio::task::spawn_blocking(|| items.into_iter().map(size).collect());
        self.sizes = sizes.await.unwrap_or_default();
        let (count, bytes) = (self.sizes.len() as u64, self.sizes.values().sum());
        reporter.set_gauge("quarantine_items", "Items in quarantine.", count);
        reporter.set_gauge("quarantine_size_bytes", "The space that they take.", bytes);
    }

    /// Fails if there is no place to which `origin` could be moved. It changes nothing.
    pub fn check_room_for(&self, origin: &Path) -> io::Result<()> {
        let folder = fs_err::File::open(durable::parent(origin))?;
        self.place_for(folder.as_fd(), origin, |_| Ok(())).map(drop)
    }

    /// The first place that is usable, and that `prepare` succeeds on. A rename works only within one mount.
    fn place_for(
        &self,
        folder: BorrowedFd<'_>,
        origin: &Path,
        prepare: fn(&Path) -> io::Result<()>,
    ) -> io::Result<&Path> {
        let mount = |at: BorrowedFd<'_>, path: &Path| {
            rustix::fs::statx(at, path, AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)
                .map(|it| it.stx_mnt_id)
        };
        let wanted = mount(folder, Path::new(""))?;
        let mut failure = io::Error::other(format!(
            "no quarantine is on the mount of {}; set --quarantine to a folder that is, outside pods/",
            origin.display()
        ));
        for place in &self.places {
            let Some(nearest) = place.ancestors().find(|above| above.exists()) else { continue };
            // A disk that is mounted later would hide the items, and the kubelet owns all in pods/.
            let is_usable = nearest.is_dir()
                && mount(CWD, nearest) == Ok(wanted)
                && matches!(within(&self.pods, place), Ok(None))
                && matches!(expected_mounts::missing(place), Ok(None));
            match is_usable.then(|| prepare(place)) {
                Some(Ok(())) => return Ok(place),
                Some(Err(error)) => failure = error,
                None => {}
            }
        }
        Err(failure)
    }

    fn new_item(&self, place: &Path, stem: &str) -> io::Result<Item> {
        loop {
            let id = format!("{stem}-{:06x}", fastrand::u32(..1 << 24));
            let folder = place.join(&id);
            match std::fs::DirBuilder::new().mode(0o700).create(&folder) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => {
                    return made.and_then(|()| durable::sync(place)).map(|()| Item { id, folder });
                }
            }
        }
    }
}

/// `path` relative to `folder`, if it leads there by any way: links, `..` or a bind mount.
fn within(folder: &Path, path: &Path) -> io::Result<Option<PathBuf>> {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let nearest = path.ancestors().find(|above| above.exists()).ok_or(io::ErrorKind::NotFound)?;
    let rest = path.strip_prefix(nearest).map_err(io::Error::other)?;
    if rest.components().any(|part| part == Component::ParentDir) {
        return Err(io::Error::other(format!("give {} without \"..\"", path.display())));
    }
    let real = fs_err::canonicalize(nearest)?.join(rest);
    let is_it = |above: &&Path| {
        *above == folder || identity(above).is_some_and(|it| Some(it) == identity(folder))
    };
    Ok(real.ancestors().find(is_it).and_then(|above| Some(real.strip_prefix(above).ok()?.into())))
}

/// Makes the folder, for root alone. A folder that is not empty keeps its mode, as each item is private too.
fn make_private(place: &Path) -> io::Result<()> {
    durable::create_folder(place, 0o700)?;
    if fs_err::metadata(place)?.mode() & 0o077 != 0 && fs_err::read_dir(place)?.next().is_none() {
        fs_err::set_permissions(place, std::fs::Permissions::from_mode(0o700))?;
    }
    Ok(())
}

impl Item {
    pub fn data(&self) -> PathBuf {
        self.folder.join(DATA)
    }

    pub fn record(&self) -> io::Result<Record> {
        Record::read(&self.folder.join(RECORD))
    }

    /// Moves the data to `to`, which must not exist.
    pub fn restore(&self, to: &Path) -> io::Result<()> {
        let _lock = self.lock()?;
        durable::create_folder(durable::parent(to), 0o750)?;
        durable::rename(&self.data(), to)?;
        self.remove_record()
    }

    pub fn purge(&self) -> io::Result<()> {
        let _lock = self.lock()?;
        tree::remove(&self.data())?;
        self.remove_record()
    }

    fn has_data(&self) -> io::Result<bool> {
        Ok(missing_is_fine(fs_err::symlink_metadata(self.data()))?.is_some())
    }

    fn lock(&self) -> io::Result<Lock> {
        Lock::acquire(&self.folder, LOCK_TIMEOUT)
    }

    /// Removes an item whose data has gone, or never came.
    fn remove_record(&self) -> io::Result<()> {
        for name in [RECORD, ".record.json.new"] {
            missing_is_fine(fs_err::remove_file(self.folder.join(name)))?;
        }
        fs_err::remove_dir(&self.folder)
    }
}
