//! Brings containerd back when `meta.db` or the snapshotter's `metadata.db` is damaged.
//!
//! While containerd is well, each pass saves an `inventory` of its images. Before containerd starts, `bolt`
//! checks both files. They refer to each other, so if either is damaged both go `aside`, with the data that
//! they describe. containerd then starts empty, and the next pass does the `restore`. If both are whole,
//! `ingest` puts in place any blob that they list and that a cut has kept from its name.

mod aside;
mod ingest;
mod inventory;
mod restore;

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::disk::bolt::{self, Item};
use common::disk::durable;
use common::problem::Problem;
use common::report::{Outcome, Reporter};

pub use self::aside::reminder;
pub use self::inventory::Inventory;
pub use self::restore::restore_images;
use crate::code::Code;
use crate::containerd::{self, NAMESPACE};

const REBOOT: &str = "Reboot the node, and it is mended.";

/// A database that is proved to be damaged.
struct Damage {
    path: PathBuf,
    description: String,
    /// Its namespaces include those that can still be read from the files.
    inventory: Inventory,
    /// Both databases, under the lock that containerd takes to open them.
    _locked: Vec<File>,
}

/// Why a repair is not made, and what to do about it.
struct Obstacle {
    why: String,
    remedy: String,
}

enum Database {
    /// containerd cannot open it until this is dropped.
    Locked(File),
    Missing,
    InUse,
}

fn open(path: &Path) -> io::Result<Database> {
    let Some(file) = durable::missing_is_fine(fs_err::File::open(path))? else {
        return Ok(Database::Missing);
    };
    match file.file().try_lock() {
        Ok(()) => Ok(Database::Locked(file.into_file())),
        Err(TryLockError::WouldBlock) => Ok(Database::InUse),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// `run --once --databases`. It does nothing until a pass has recorded where the databases are.
pub fn mend(reporter: &Reporter, dry_run: bool) -> anyhow::Result<Outcome> {
    let Some(inventory) = Inventory::read(&Inventory::latest())? else { return Ok(Outcome::Fine) };
    let paths = inventory.paths.clone();
    let Some(damage) = Damage::find(inventory)? else {
        ingest::finish(&paths, reporter, dry_run).context("cannot look for interrupted blobs")?;
        return Ok(Outcome::Fine);
    };
    let only_looking = || Obstacle {
        why: "this is a dry run".into(),
        remedy: "Without --dry-run, it would be set aside.".into(),
    };
    if let Some(obstacle) = damage.obstacle()?.or_else(|| dry_run.then(only_looking)) {
        reporter.open_problems().set([damage.problem(obstacle)]);
        return Ok(Outcome::NeedsAttention);
    }
    let Damage { path, description, inventory, _locked } = damage;
    // If an earlier restore has not finished, its list is the complete one.
    if !fs_err::exists(Inventory::to_restore())? {
        inventory.write(&Inventory::to_restore())?;
    }
    aside::move_all(&inventory.paths, &path).context("cannot set containerd's data aside")?;
    let message = format!(
        "{} was damaged ({description}), so containerd starts with new databases. It loses its record of dead containers. The old data is in {}.",
        path.display(),
        aside::folders(&inventory.paths)
    );
    let repair = Problem::repaired(Code::DatabaseDamaged, path.display(), message);
    reporter.repaired("set-aside", "damaged-database", repair);
    Ok(Outcome::Fine)
}

/// For when containerd does not answer: the damage that explains it, if there is any.
pub fn diagnose() -> Option<Problem> {
    let diagnosis = || -> anyhow::Result<_> {
        let Some(inventory) = Inventory::read(&Inventory::latest())? else { return Ok(None) };
        let Some(damage) = Damage::find(inventory)? else { return Ok(None) };
        let obstacle = damage.obstacle()?.unwrap_or_else(|| Obstacle {
            why: "that is done only before containerd starts".into(),
            remedy: REBOOT.into(),
        });
        Ok(Some(damage.problem(obstacle)))
    };
    diagnosis()
        .inspect_err(|error| tracing::debug!("cannot check the databases: {error:#}"))
        .ok()?
}

impl Damage {
    /// Finds nothing while containerd has a database open.
    fn find(mut inventory: Inventory) -> anyhow::Result<Option<Self>> {
        let (mut locked, mut found) = (Vec::new(), None);
        for path in aside::databases(&inventory.paths) {
            let file = match open(&path)? {
                Database::Locked(file) => file,
                // That is no damage. Its disk may not be mounted, or a person may have removed it.
                Database::Missing => continue,
                Database::InUse => return Ok(None),
            };
            let is_meta = path == inventory.paths.database;
            let visit = |item: Item<'_>| {
                let namespace = namespace_of(is_meta, item).filter(|it| *it != NAMESPACE);
                inventory.other_namespaces.extend(namespace.map(String::from));
            };
            let damage = bolt::find_damage(&file, visit)
                .with_context(|| format!("cannot check {}", path.display()))?;
            found = found.or(damage.map(|description| (path, description)));
            locked.push(file);
        }
        Ok(found.map(|(path, description)| Self { path, description, inventory, _locked: locked }))
    }

    /// Why the data must not be set aside, if there is a reason.
    fn obstacle(&self) -> anyhow::Result<Option<Obstacle>> {
        let Inventory {
            paths,
            shares_blobs,
            other_namespaces,
            other_snapshotters,
            other_containers,
            ..
        } = &self.inventory;
        let list = |names: &BTreeSet<String>| {
            common::text::brief(&Vec::from_iter(names.clone()).join(", "))
        };
        let root = paths.root().display();
        let by_hand =
            &format!("Restore {root} from a backup, or move it away and bring the images again.");
        let (why, remedy) = if !other_namespaces.is_empty() {
            (
                format!("it also serves other namespaces ({})", list(other_namespaces)),
                by_hand.into(),
            )
        } else if !other_snapshotters.is_empty() {
            (
                format!("containers also use other snapshotters ({})", list(other_snapshotters)),
                by_hand.into(),
            )
        } else if !other_containers.is_empty() {
            (
                format!("it has containers that belong to no pod ({})", list(other_containers)),
                by_hand.into(),
            )
        } else if !shares_blobs {
            ("containerd's content_sharing_policy is not \"shared\"".into(), by_hand.into())
        } else if !containerd::mounted_containers()?.is_empty() {
            // A new database would not know them, and the kubelet would start each a second time.
            ("containers still run".into(), REBOOT.into())
        } else if aside::free_number(paths) <= aside::MOST_REPAIRS
            || Inventory::to_restore().exists()
        {
            // A repair that has begun is always finished: what it has set aside is the images' only copy.
            return Ok(None);
        } else {
            let remedy = format!(
                "Check the disk. To allow another repair, remove {} and reboot.",
                aside::folders(paths)
            );
            (format!("that was done {} times before", aside::MOST_REPAIRS), remedy)
        };
        Ok(Some(Obstacle { why, remedy }))
    }

    fn problem(&self, Obstacle { why, remedy }: Obstacle) -> Problem {
        let (path, description) = (self.path.display(), &self.description);
        let message = format!(
            "{path} is damaged ({description}), so containerd cannot run. It was not set aside, because {why}."
        );
        let problem = Problem::error(Code::DatabaseDamaged, path, message, &remedy);
        if remedy == REBOOT { problem.with_command("systemctl reboot") } else { problem }
    }
}

/// `meta.db` has the buckets `v1/NAMESPACE`. In `metadata.db`, the names in `v1/snapshots` begin with `NAMESPACE/`.
fn namespace_of(is_meta: bool, item: Item<'_>) -> Option<&str> {
    match item.path {
        _ if item.value.is_some() => None,
        [top] if is_meta && top == "v1" => Some(item.name),
        [_, parent] if !is_meta && parent == "snapshots" => item.name.split('/').next(),
        _ => None,
    }
}
