//! Finishing what a crash interrupted, and keeping the status line, the log and the metrics true.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use common::logging::Lasting;
use common::{metrics, service, text};
use tokio::sync::watch;

use crate::driver::Driver;
use crate::error::Result;
use crate::pool::{Pool, Stage, VolumeId};
use crate::volume::mounts::Mounts;
use crate::volume::{delete, health};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
const POOL_RETRY: Duration = Duration::from_secs(5);
/// An operation takes less, and so does the time between a volume's making and its PV's.
const PATIENCE: Duration = Duration::from_secs(30);

struct Sweep {
    line: String,
    volumes: Vec<VolumeId>,
    problems: Vec<String>,
}

pub async fn run(
    driver: &Driver,
    mut provisioning: watch::Receiver<String>,
    with_pv: &RefCell<Option<HashSet<VolumeId>>>,
) -> Infallible {
    let (mut lasting, mut without_pv) = (Lasting::default(), HashMap::new());
    loop {
        let (line, pause) = match sweep(driver).await {
            Ok(Sweep { line, mut volumes, problems }) => {
                volumes.retain(|id| with_pv.borrow().as_ref().is_some_and(|ids| !ids.contains(id)));
                let since = |id| (without_pv.get(&id).copied().unwrap_or_else(Instant::now), id);
                without_pv =
                    volumes.into_iter().map(since).map(|(since, id)| (id, since)).collect();
                let stranded = without_pv.iter().filter(|(_, since)| since.elapsed() > PATIENCE);
                lasting.set(problems.into_iter().chain(stranded.map(|(id, _)| lacks_pv(id))));
                if !driver.is_stalled(PATIENCE) {
                    metrics::pass_succeeded();
                }
                (line, SWEEP_EVERY)
            }
            Err(error) => {
                lasting.set([error.to_string()]);
                (error.to_string(), POOL_RETRY)
            }
        };
        service::status(&format!("{line}; {}", *provisioning.borrow_and_update()));
        let _ = tokio::time::timeout(pause, provisioning.changed()).await;
    }
}

/// Apart from [`run`], which a disk that hangs may stop too.
pub async fn notice_stalls(driver: &Driver) -> Infallible {
    const STALLED: &str = "an operation on the pool has not ended for a long time; \
                           unless a large volume is being deleted or given to a new fsGroup, check the pool's disk";
    let mut lasting = Lasting::default();
    loop {
        tokio::time::sleep(PATIENCE / 2).await;
        let problem = driver.is_stalled(PATIENCE).then_some(STALLED);
        problem.into_iter().for_each(service::status);
        lasting.set(problem.map(String::from));
    }
}

pub fn lacks_pv(id: &VolumeId) -> String {
    format!("{id} has no PV; its data is kept, and `csi-plugin recover {id}` brings it back")
}

async fn sweep(driver: &Driver) -> Result<Sweep> {
    let leftovers = driver
        .read(|pool| Ok([pool.ids(Stage::Creating)?, pool.ids(Stage::Deleting)?].concat()))
        .await?;
    let mut failures = Vec::new();
    for id in leftovers {
        // If it is being made right now, its turn comes when that is done and nothing is left.
        let cleared = driver.change(&id, |pool, id| Ok(delete::clear_leftovers(pool, id)?)).await;
        failures.extend(cleared.err().map(|error| error.to_string()));
    }
    let mut sweep = driver.read(inspect).await?;
    sweep.problems.extend(failures);
    Ok(sweep)
}

fn inspect(pool: &Pool) -> Result<Sweep> {
    let (volumes, space, mounts) = (pool.ids(Stage::Live)?, pool.space()?, Mounts::read()?);
    metrics::set("pool_volumes", "Volumes in the pool.", volumes.len() as u64);
    metrics::set("pool_size_bytes", "The size of the pool's filesystem.", space.total);
    metrics::set("pool_available_bytes", "Room for new volumes.", space.available);
    metrics::set("pool_reserved_bytes", "Space that is never given to volumes.", space.reserved);
    let problem = |id| match pool.find(id) {
        Ok(volume) => health::problem(pool, &volume?, mounts.of(id).next()),
        Err(error) => Some(error.to_string()),
    };
    Ok(Sweep {
        line: format!(
            "{}, room for {}",
            text::count(volumes.len(), "volume"),
            text::size(space.available)
        ),
        problems: volumes.iter().filter_map(|id| Some(format!("{id}: {}", problem(id)?))).collect(),
        volumes,
    })
}
