//! Finishing what a crash interrupted, and keeping the status line, the log and the metrics true.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use common::legacy::logging::Lasting;
use common::legacy::metrics;
use common::text;
use tokio::sync::watch;

use crate::driver::Driver;
use crate::error::Result;
use crate::pool::{Backend, Pool, Pools, Stage, VolumeId};
use crate::volume::mounts::Mounts;
use crate::volume::{create, delete, health, kubelet_record};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
const POOL_RETRY: Duration = Duration::from_secs(5);
/// An operation takes less, and so does the time between a volume's making and its PV's.
const PATIENCE: Duration = Duration::from_secs(30);

struct Sweep {
    line: String,
    volumes: Vec<VolumeId>,
    problems: Vec<String>,
    /// Until the next sweep.
    pause: Duration,
}

pub async fn run(
    driver: &Driver,
    mut provisioning: watch::Receiver<String>,
    with_pv: &RefCell<Option<HashSet<VolumeId>>>,
) -> Infallible {
    let (mut lasting, mut without_pv) = (Lasting::default(), HashMap::new());
    loop {
        let (line, pause) = match sweep(driver).await {
            Ok(Sweep { line, mut volumes, problems, pause }) => {
                volumes.retain(|id| with_pv.borrow().as_ref().is_some_and(|ids| !ids.contains(id)));
                let since = |id| (without_pv.get(&id).copied().unwrap_or_else(Instant::now), id);
                without_pv =
                    volumes.into_iter().map(since).map(|(since, id)| (id, since)).collect();
                let stranded = without_pv.iter().filter(|(_, since)| since.elapsed() > PATIENCE);
                lasting.set(problems.into_iter().chain(stranded.map(|(id, _)| lacks_pv(id))));
                if !driver.is_stalled(PATIENCE) {
                    metrics::pass_succeeded();
                }
                (line, pause)
            }
            Err(error) => {
                lasting.set([error.to_string()]);
                (error.to_string(), POOL_RETRY)
            }
        };
        common::legacy::status(&format!("{line}; {}", *provisioning.borrow_and_update()));
        let _ = tokio::time::timeout(pause, provisioning.changed()).await;
    }
}

/// Apart from [`run`], which a disk that hangs may stop too.
pub async fn notice_stalls(driver: &Driver) -> Infallible {
    const STALLED: &str = "an operation on the pool has not ended for a long time; \
                           unless a large volume is being checked, deleted or given to a new fsGroup, check the pool's disk";
    let mut lasting = Lasting::default();
    loop {
        tokio::time::sleep(PATIENCE / 2).await;
        let problem = driver.is_stalled(PATIENCE).then_some(STALLED);
        problem.into_iter().for_each(common::legacy::status);
        lasting.set(problem.map(String::from));
    }
}

pub fn lacks_pv(id: &VolumeId) -> String {
    format!("{id} has no PV; its data is kept, and `csi-plugin recover {id}` brings it back")
}

/// Apart from [`run`], since a walk through a large directory can take minutes.
pub async fn watch_directories(driver: &Driver) -> Infallible {
    let mut lasting = Lasting::default();
    loop {
        let start = Instant::now();
        let volumes = driver.read_all(|pools| {
            let volumes = pools.ids()?.into_iter().filter_map(|id| pools.find(&id).ok()?);
            Ok(volumes.filter(|volume| volume.record.backend == Backend::Directory).collect())
        });
        let volumes: Vec<_> = volumes.await.unwrap_or_default();
        let problems = tokio::task::spawn_blocking(move || {
            let overuse = |volume| health::overuse(volume, health::directory_bytes(volume).ok()?);
            volumes
                .iter()
                .filter_map(|volume| Some(format!("{}: {}", volume.id, overuse(volume)?)))
                .collect::<Vec<_>>()
        });
        lasting.set(problems.await.unwrap_or_default());
        // So that walking takes a hundredth of the time at most.
        tokio::time::sleep(SWEEP_EVERY.max(start.elapsed() * 100)).await;
    }
}

async fn sweep(driver: &Driver) -> Result<Sweep> {
    let kubelet_root = driver.location().kubelet_root.clone();
    let (leftovers, without_record) = driver
        .read_all(move |pools| {
            let stages =
                |pool: &Pool| [Stage::Creating, Stage::Deleting].map(|stage| pool.ids(stage));
            let leftovers: Vec<_> =
                pools.available().flat_map(stages).flatten().flatten().collect();
            let mounts = Mounts::read()?;
            let lacks_record =
                |id: &&VolumeId| !kubelet_record::lost(&kubelet_root, &mounts, id).is_empty();
            Ok((leftovers, mounts.volumes().filter(lacks_record).cloned().collect::<Vec<_>>()))
        })
        .await?;
    let mut failures = Vec::new();
    for id in leftovers {
        let turn = id.clone();
        // If it is being made right now, its turn comes when that is done and nothing is left.
        let cleared = driver.run(Some(&turn), move |pools| {
            pools.available().try_for_each(|pool| delete::clear_leftovers(pool, &id))
        });
        failures.extend(cleared.await.err());
    }
    for id in without_record {
        let (this, turn) = (driver.clone(), id.clone());
        let restored = driver.run(Some(&turn), move |_| {
            Ok(kubelet_record::restore(&this.location().kubelet_root, &id, this.node())?)
        });
        failures.extend(restored.await.err());
    }
    let mut sweep = driver.read_all(inspect).await?;
    sweep.problems.extend(failures.iter().map(ToString::to_string));
    Ok(sweep)
}

fn inspect(pools: &Pools) -> Result<Sweep> {
    let (volumes, mounts) = (pools.ids()?, Mounts::read()?);
    let mut problems = pools.problems();
    let pause = if problems.is_empty() { SWEEP_EVERY } else { POOL_RETRY };
    metrics::set("pool_volumes", "Volumes in the pool.", volumes.len() as u64);
    let line = match pools.main() {
        Ok(pool) => {
            let space = pool.space()?;
            metrics::set("pool_size_bytes", "The size of the pool's filesystem.", space.total);
            metrics::set("pool_available_bytes", "Room for new volumes.", space.available);
            metrics::set(
                "pool_reserved_bytes",
                "Space that is never given to volumes.",
                space.reserved,
            );
            problems.extend(create::obstacle(pool)?);
            format!(
                "{}, room for {}",
                text::count(volumes.len(), "volume"),
                text::size(space.available)
            )
        }
        Err(error) if volumes.is_empty() => return Err(error),
        Err(error) => error.to_string(),
    };
    let problem = |id| match pools.holding(id).and_then(|pool| Ok((pool, pool.find(id)?))) {
        Ok((pool, volume)) => health::problem(pool, &volume?, mounts.of(id).next()),
        Err(error) => Some(error.to_string()),
    };
    problems.extend(volumes.iter().filter_map(|id| Some(format!("{id}: {}", problem(id)?))));
    Ok(Sweep { line, volumes, problems, pause })
}
