//! Periodic work: it clears what a crash left, and updates the open problems, the status line and the
//! metrics.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, Instant};

use common::problem::Problem;
use common::report::Reporter;
use common::text;
use tokio::sync::watch;

use crate::backend;
use crate::code::Code;
use crate::driver::Driver;
use crate::error::Result;
use crate::mounts::Mounts;
use crate::pool::{Backend, Pool, Pools, Space, Stage, VolumeId};
use crate::volume::{create, delete, deleted, health, kubelet_record};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// Deleted volumes must give way before the kubelet finds the disk full.
const DISK_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const POOL_RETRY_INTERVAL: Duration = Duration::from_secs(5);
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A new volume gets its PV well within this time.
const PV_GRACE_PERIOD: Duration = Duration::from_secs(30);

struct Sweep {
    line: String,
    volumes: BTreeSet<VolumeId>,
    problems: Vec<Problem>,
    /// The time until the next sweep.
    pause: Duration,
}

/// Runs for ever, for one pool. `provisioning` is the provisioner's part of the status line.
pub async fn run(
    driver: &Driver,
    provisioning: watch::Receiver<String>,
    with_pv: &RefCell<Option<HashSet<VolumeId>>>,
) -> Infallible {
    tokio::select! {
        never = sweep_regularly(driver, provisioning, with_pv) => never,
        never = watch_directories(driver) => never,
        never = count_hours(driver, with_pv) => never,
        never = purge_deleted(driver) => never,
        never = notice_stalls(driver) => never,
        never = driver.failures().expire() => never,
    }
}

async fn sweep_regularly(
    driver: &Driver,
    mut provisioning: watch::Receiver<String>,
    with_pv: &RefCell<Option<HashSet<VolumeId>>>,
) -> Infallible {
    let reporter = driver.reporter();
    let (mut open, mut without_pv) = (reporter.open_problems(), HashMap::new());
    loop {
        let (line, pause) = match sweep(driver).await {
            Ok(Sweep { line, mut volumes, mut problems, pause }) => {
                volumes.retain(|id| with_pv.borrow().as_ref().is_some_and(|ids| !ids.contains(id)));
                without_pv.retain(|id, _| volumes.contains(id));
                for id in volumes {
                    let since = without_pv.entry(id.clone()).or_insert_with(Instant::now);
                    if since.elapsed() > PV_GRACE_PERIOD {
                        problems.push(health::without_pv(&id));
                    }
                }
                open.set(problems);
                if !driver.is_stalled(STALL_TIMEOUT) {
                    reporter.pass_succeeded();
                }
                (line, pause)
            }
            Err(error) => {
                let problem = error.to_problem(driver.config().path.display());
                open.set([problem.clone()]);
                (problem.message, POOL_RETRY_INTERVAL)
            }
        };
        let line = format!("{line} {}", *provisioning.borrow_and_update());
        // The unit's one line is the default pool's. Each pool's problems are reported all the same.
        if driver.pool_name().is_none() {
            reporter.set_status(&line);
        }
        let _ = tokio::time::timeout(pause, provisioning.changed()).await;
    }
}

/// Reports operations that hang. It is separate from the sweep, which a hung disk would stop too.
async fn notice_stalls(driver: &Driver) -> Infallible {
    let stalled = Problem::error(
        Code::OperationStalled,
        driver.config().path.display(),
        "An operation on the pool has run for more than 30 s, so pods may wait for their volumes.",
        "Unless a large volume is being checked, deleted or given to a new fsGroup, check the pool's disk.",
    );
    let mut open = driver.reporter().open_problems();
    loop {
        tokio::time::sleep(STALL_TIMEOUT / 2).await;
        if driver.is_stalled(STALL_TIMEOUT) {
            if driver.pool_name().is_none() {
                driver.reporter().set_status(&stalled.to_string());
            }
            open.set([stalled.clone()]);
            // Close the problem promptly when the operation ends.
            while driver.is_stalled(STALL_TIMEOUT) {
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
            open.clear();
        }
    }
}

/// Reports directory volumes that are past their size. It is separate from the sweep, because measuring
/// a large directory can take minutes.
async fn watch_directories(driver: &Driver) -> Infallible {
    let mut open = driver.reporter().open_problems();
    loop {
        let start = Instant::now();
        let volumes = driver.read(|pools| {
            let volumes = pools.ids()?.into_iter().filter_map(|id| pools.find(&id).ok()?);
            Ok(volumes.filter(|volume| volume.record.backend == Backend::Directory).collect())
        });
        let volumes: Vec<_> = volumes.await.unwrap_or_default();
        let problems = tokio::task::spawn_blocking(move || {
            let overuse = |volume| backend::overuse(volume, backend::measure_folder(volume).ok()?);
            volumes.iter().filter_map(overuse).collect::<Vec<_>>()
        });
        open.set(problems.await.unwrap_or_default());
        // Measuring takes at most 1% of the time.
        tokio::time::sleep(SWEEP_INTERVAL.max(start.elapsed() * 100)).await;
    }
}

/// Keeps the age of deleted volumes.
async fn count_hours(driver: &Driver, with_pv: &RefCell<Option<HashSet<VolumeId>>>) -> Infallible {
    loop {
        tokio::time::sleep(Duration::from_hours(1)).await;
        // While the PVs are not known, any volume may have one.
        let Some(with_pv) = with_pv.borrow().clone() else { continue };
        let count = move |pools: &Pools| {
            Ok(pools.available().try_for_each(|pool| deleted::count_an_hour(pool, &with_pv))?)
        };
        // A pool that cannot be read is reported by `purge_deleted`.
        let _ = driver.run(None, count).await;
    }
}

/// Purges deleted volumes. It is separate from the sweep, because it has to look more often.
async fn purge_deleted(driver: &Driver) -> Infallible {
    let mut open = driver.reporter().open_problems();
    loop {
        let tidy = |pools: &Pools| {
            Ok(pools.available().map(|it| (it.path().to_owned(), deleted::tidy(it))).collect())
        };
        let results: Vec<_> = driver.run(None, tidy).await.unwrap_or_default();
        let has_any = results.iter().any(|(_, result)| !matches!(result, Ok(false)));
        open.set(results.iter().filter_map(|(pool, result)| {
            let (error, effect) = (result.as_ref().err()?, "A deleted volume cannot be purged");
            Some(error.to_failure(Code::MaintenanceFailed, pool.join("deleted").display(), effect))
        }));
        tokio::time::sleep(if has_any { DISK_CHECK_INTERVAL } else { SWEEP_INTERVAL }).await;
    }
}

async fn sweep(driver: &Driver) -> Result<Sweep> {
    let root = driver.config().kubelet_root.clone();
    let (leftovers, without_record) = driver.read(move |pools| find_work(pools, &root)).await?;
    let mut failures = Vec::new();
    // One that is locked is being made right now.
    for id in leftovers.into_iter().filter(|id| !driver.is_locked(id)) {
        let owned = id.clone();
        let cleared = driver.run(Some(&id), move |pools| {
            pools.available().try_for_each(|pool| delete::repair_leftovers(pool, &owned))
        });
        let effect = format!("What is left of the unfinished volume {id} cannot be removed");
        if let Err(error) = cleared.await {
            failures.push(error.to_failure(Code::MaintenanceFailed, &id, effect));
        }
    }
    for id in without_record.into_iter().filter(|id| id.pool() == driver.pool_name()) {
        let (this, owned) = (driver.clone(), id.clone());
        let restored = driver.run(Some(&id), move |_| {
            Ok(kubelet_record::restore(this.config(), &owned, this.node())?)
        });
        let effect = format!("The kubelet's lost vol_data.json for volume {id} cannot be written");
        if let Err(error) = restored.await {
            failures.push(error.to_failure(Code::MaintenanceFailed, &id, effect));
        }
    }
    // The gauges have no labels, and are the default pool's.
    let reporter =
        if driver.pool_name().is_none() { driver.reporter().clone() } else { Reporter::default() };
    let mut sweep = driver.read(move |pools| inspect(&reporter, pools)).await?;
    sweep.problems.extend(failures);
    Ok(sweep)
}

/// The volumes that have leftovers, and those for which the kubelet has lost its record under `root`.
fn find_work(pools: &Pools, root: &Path) -> Result<(Vec<VolumeId>, Vec<VolumeId>)> {
    let stages = |pool: &Pool| [Stage::Creating, Stage::Deleting].map(|stage| pool.ids(stage));
    let leftovers = pools.available().flat_map(stages).flatten().flatten().collect();
    let mounts = Mounts::read()?;
    let lacks_record = |id: &&VolumeId| !kubelet_record::lost(root, &mounts, id).is_empty();
    Ok((leftovers, mounts.volumes().filter(lacks_record).cloned().collect()))
}

fn inspect(reporter: &Reporter, pools: &Pools) -> Result<Sweep> {
    let (volumes, mounts) = (pools.ids()?, Mounts::read()?);
    let mut problems = pools.problems();
    let pause = if problems.is_empty() { SWEEP_INTERVAL } else { POOL_RETRY_INTERVAL };
    reporter.set_gauge("pool_volumes", "Volumes in the pool.", volumes.len() as u64);
    let line = match pools.main() {
        Ok(pool) => {
            let (Space { total, reserved, .. }, available) =
                (pool.space()?, pool.room_for_volumes()?);
            reporter.set_gauge("pool_size_bytes", "The size of the pool's filesystem.", total);
            reporter.set_gauge("pool_available_bytes", "Room for new volumes.", available);
            reporter.set_gauge(
                "pool_reserved_bytes",
                "Space that is never given to volumes.",
                reserved,
            );
            problems.extend(create::backend_problem(pool)?);
            format!("{}, room for {}.", text::count(volumes.len(), "volume"), text::size(available))
        }
        Err(error) if volumes.is_empty() => return Err(error),
        Err(error) => error.to_problem("The pool").message,
    };
    let problem = |id| match pools.holding(id).and_then(|pool| Ok((pool, pool.find(id)?))) {
        Ok((pool, volume)) => health::problem(pool, &volume?, mounts.of(id).next()),
        Err(error) => Some(error.to_problem(id)),
    };
    problems.extend(volumes.iter().filter_map(problem));
    Ok(Sweep { line, volumes, problems, pause })
}
