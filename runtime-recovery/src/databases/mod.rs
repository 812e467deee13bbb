//! Brings containerd back when `meta.db` or the snapshotter's `metadata.db` is damaged.
//!
//! While containerd is well, each pass saves an `inventory` of its images and of its layers' `folders`. Before
//! containerd starts, a `survey` checks both files. They refer to each other, so if either is damaged both go
//! `aside`, with the data that they describe. containerd then starts empty, and the next pass does the
//! `restore`. Damaged or not, `ingest` puts in place any listed blob that a cut has kept from its name.

mod aside;
mod folders;
mod ingest;
mod inventory;
mod restore;
mod survey;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Context;
use common::disk::{self, durable};
use common::problem::Problem;
use common::report::{Outcome, Reporter};

pub use self::inventory::Inventory;
pub use self::restore::restore_images;
use self::survey::{Damage, Survey};
use crate::code::Code;
use crate::containerd::{self, Paths};
use crate::layers::record::Record;

/// Why a repair is not made, and what to do about it.
struct Obstacle {
    why: String,
    remedy: String,
    command: Option<&'static str>,
}

/// `run --once --databases`. It does nothing until a pass has recorded where the databases are.
pub fn mend(reporter: &Reporter, dry_run: bool) -> anyhow::Result<Outcome> {
    let Some((inventory, survey)) = look()? else { return Ok(Outcome::Fine) };
    let paths = &inventory.paths;
    if !dry_run {
        durable::missing_is_fine(fs_err::remove_file(refusal_file()))?;
    }
    let mut blobs = survey.blobs.clone();
    if let Some(damage) = &survey.damage {
        let only_looking =
            || Obstacle::new("this is a dry run", "Without --dry-run, it would be set aside.");
        if let Some(obstacle) = obstacle(&inventory)?.or_else(|| dry_run.then(only_looking)) {
            let problem = obstacle.problem(damage);
            reporter.open_problems().set([problem.clone()]);
            if !dry_run {
                fs_err::create_dir_all(disk::status_folder())?;
                fs_err::write(refusal_file(), serde_json::to_vec(&problem)?)?;
            }
            return Ok(Outcome::NeedsAttention);
        }
        blobs.extend(inventory.blobs.iter().map(|blob| blob.digest.clone()));
    }
    if let Err(error) = ingest::finish(paths, &blobs, reporter, dry_run) {
        tracing::warn!("cannot look for interrupted blobs: {error}");
    }
    let Some(Damage { path, description }) = &survey.damage else { return Ok(Outcome::Fine) };
    // If an earlier restore has not finished, its list is the complete one.
    if !fs_err::exists(Inventory::to_restore())? {
        inventory.write(&Inventory::to_restore())?;
    }
    aside::move_all(paths, path).context("cannot set containerd's data aside")?;
    let message = format!(
        "{} was damaged ({description}), so containerd starts with new databases, which have no record of dead containers. The old data is in {}.",
        path.display(),
        aside::folders(paths)
    );
    let repair = Problem::repaired(Code::DatabaseDamaged, path.display(), message);
    reporter.repaired("set-aside", "damaged-database", repair);
    Ok(Outcome::Fine)
}

/// For when containerd does not answer: the damage that explains it, if there is any.
pub fn diagnose() -> Option<Problem> {
    let diagnosis = || -> anyhow::Result<_> {
        let Some((inventory, Survey { damage: Some(damage), .. })) = look()? else {
            return Ok(None);
        };
        let too_late = || Obstacle::until_reboot("that is done only before containerd starts");
        Ok(Some(obstacle(&inventory)?.unwrap_or_else(too_late).problem(&damage)))
    };
    diagnosis()
        .inspect_err(|error| tracing::debug!("cannot check the databases: {error:#}"))
        .ok()?
}

/// For when containerd runs: damage that it has started with, and what earlier repairs have left.
pub fn problems(paths: &Paths) -> impl Iterator<Item = Problem> {
    let refusal = fs_err::read(refusal_file()).ok().and_then(|it| serde_json::from_slice(&it).ok());
    refusal.into_iter().chain(aside::reminder(paths))
}

/// Whether containerd has started with damaged databases. What it lists then must not replace the inventory.
pub fn was_repair_refused() -> bool {
    refusal_file().exists()
}

/// Holds the problem of a repair that was refused in this boot. The files cannot be checked while containerd runs.
fn refusal_file() -> PathBuf {
    disk::status_folder().join("runtime-recovery.refusal")
}

/// `None` before the first pass, and while containerd has a database open.
fn look() -> anyhow::Result<Option<(Inventory, Survey)>> {
    let Some(mut inventory) = Inventory::read(&Inventory::latest())? else { return Ok(None) };
    let Some(survey) = Survey::take(&inventory)? else { return Ok(None) };
    inventory.add_newer(&survey);
    if let Ok(record) = Record::read() {
        folders::forget_doubtful(&mut inventory.folders, &record);
    }
    Ok(Some((inventory, survey)))
}

/// Why the data must not be set aside, if there is a reason.
fn obstacle(inventory: &Inventory) -> anyhow::Result<Option<Obstacle>> {
    let Inventory { paths, other_namespaces, other_snapshotters, other_containers, .. } = inventory;
    let list =
        |names: &BTreeSet<String>| common::text::brief(&Vec::from_iter(names.clone()).join(", "));
    let root = paths.root().display();
    let by_hand = format!(
        "Restore {root} from a backup, or move it away and bring the images again. Then reboot."
    );
    let why = if !other_namespaces.is_empty() {
        format!("it also serves other namespaces ({})", list(other_namespaces))
    } else if !other_snapshotters.is_empty() {
        format!("containers also use other snapshotters ({})", list(other_snapshotters))
    } else if !other_containers.is_empty() {
        format!("it has containers that belong to no pod ({})", list(other_containers))
    } else if !inventory.shares_blobs {
        "containerd's content_sharing_policy is not \"shared\"".into()
    } else if !containerd::mounted_containers()?.is_empty() {
        // A new database would not know them, and the kubelet would start each a second time.
        return Ok(Some(Obstacle::until_reboot("containers still run")));
    } else if aside::free_number(paths) <= aside::MOST_REPAIRS || Inventory::to_restore().exists() {
        // A repair that has begun is always finished: what it has set aside is the images' only copy.
        return Ok(None);
    } else {
        let folders = aside::folders(paths);
        return Ok(Some(Obstacle::new(
            format!("that was done {} times before", aside::MOST_REPAIRS),
            format!("Check the disk. To allow another repair, remove {folders} and reboot."),
        )));
    };
    Ok(Some(Obstacle::new(why, by_hand)))
}

impl Obstacle {
    fn new(why: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { why: why.into(), remedy: remedy.into(), command: None }
    }

    fn until_reboot(why: &str) -> Self {
        let remedy = "Reboot the node. The database is mended during the boot.";
        Self { command: Some("systemctl reboot"), ..Self::new(why, remedy) }
    }

    fn problem(self, Damage { path, description }: &Damage) -> Problem {
        let (path, why) = (path.display(), self.why);
        let message = format!(
            "{path} is damaged ({description}), so containerd cannot run, or has lost images. It was not set aside, because {why}."
        );
        let problem = Problem::error(Code::DatabaseDamaged, path, message, self.remedy);
        self.command.into_iter().fold(problem, Problem::with_command)
    }
}
