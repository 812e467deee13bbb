//! Provisioning from the API server, in place of the usual sidecars.
//!
//! Watches and a survey of the pool make the view, [`decide`] turns that into tasks, and [`act`]
//! carries them out. Nothing is remembered but when a task may be tried again.

mod act;
mod adopt;
mod barrier;
mod binding;
pub mod capacity;
mod decide;
pub mod findings;
pub mod objects;
mod reclaim;
mod schedule;
mod survey;
mod task;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use common::api::{self, Credential, Mirror};
use common::legacy::logging::Lasting;
use common::legacy::safe_mode;
use common::time::Pace;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::api::storage::v1::{CSIStorageCapacity, StorageClass};
use kube::runtime::watcher::Config;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use self::act::Executor;
use self::barrier::Barrier;
use self::decide::{Adopted, View};
use self::schedule::Schedule;
use self::survey::Surveyor;
use self::task::Task;
use crate::driver::Driver;
use crate::names::{DRIVER, NAMESPACE};
use crate::pool::VolumeId;

/// Enough to overlap mkfs and fsync with the API server's latency.
const AT_ONCE: usize = 8;
const SURVEY_EVERY: Duration = Duration::from_secs(15);
/// How soon the scheduler hears of a change. A burst of claims makes one update, not one each.
const SURVEY_AFTER_CHANGE: Duration = Duration::from_millis(300);
/// How often every PV is compared with the pool again, as a volume can vanish behind our back.
const RECHECK_EVERY: Duration = Duration::from_secs(60);
/// On top of that, so that a node with thousands of volumes stays idle.
const RECHECK_REST_PER_PV: Duration = Duration::from_millis(500);

/// Runs for ever, keeps `note` saying how it is going, and `with_pv` naming the volumes that have a PV.
pub async fn run(
    driver: &Driver,
    credential: &Credential,
    note: &watch::Sender<String>,
    with_pv: &RefCell<Option<HashSet<VolumeId>>>,
) -> Infallible {
    let node = driver.node();
    // No selector can match an annotation, so every claim passes through here, and few are kept.
    let mut claims =
        Mirror::new(credential, Config::default(), |claim| objects::concerns(claim, node));
    // Not by our label: a PV that was written by hand may lack it, and still has to keep its data.
    let mut volumes = Mirror::new(credential, Config::default(), |pv| {
        objects::possible_handle(pv, node).is_some()
    });
    let mut classes = Mirror::new(credential, Config::default(), |class: &StorageClass| {
        class.provisioner == DRIVER
    });
    let own = Config::default().labels(&capacity::selector(node));
    let mut capacities = Mirror::new(credential, own, |capacity: &CSIStorageCapacity| {
        capacity.metadata.namespace.as_deref() == Some(NAMESPACE)
    });

    let barrier = Barrier::default();
    let executor = Executor { driver, credential, barrier: &barrier };
    let mut surveyor = Surveyor::new(driver);
    let mut schedule = Schedule::default();
    let (mut adopted, mut adopted_since) = (Adopted::new(), Instant::now());
    let mut running = FuturesUnordered::new();
    let (mut lasting, mut capacity_problem) = (Lasting::default(), Lasting::default());
    let (mut pace, mut is_look_owed) = (Pace::default(), false);
    let mut with_pv_pace = Pace::slow();
    loop {
        for task in schedule.start(AT_ONCE - running.len()) {
            running.push(
                async move { (executor.carry_out(&task).await, task) }
                    .map(|(result, task)| (task, result)),
            );
        }
        let watched = tokio::select! {
            result = claims.changed() => Some(result),
            result = volumes.changed() => {
                volumes.objects().into_iter().for_each(|all| barrier.observe(all));
                Some(result)
            }
            result = classes.changed() => Some(result),
            result = capacities.changed() => {
                // Any other failure shows in the other watches too.
                let is_forbidden = result.is_err_and(|error| error.code() == Some(403));
                let is_alone = is_forbidden && classes.objects().is_some();
                capacity_problem.set_with_waits([], is_alone.then(|| MAY_NOT_WATCH.into()));
                None
            }
            () = surveyor.changed(SURVEY_EVERY) => None,
            () = schedule.next_due() => None,
            () = sleep_until(pace.next()), if is_look_owed => None,
            Some((task, result)) = running.next() => {
                if let Task::Provision { .. } | Task::Grow { .. } | Task::Reclaim(_) | Task::Settle(..) = task {
                    surveyor.hurry(SURVEY_AFTER_CHANGE, Result::is_err(&result));
                }
                if let (Task::Adopt(binding), Ok(())) = (&task, &result) {
                    let seen = (binding.pv.resource_version.clone(), binding.context);
                    adopted.insert(binding.uid().into(), seen);
                }
                schedule.finish(&task, result, Instant::now());
                None
            }
        };
        // A mirror that lists anew says nothing until it has finished.
        let is_whole = claims.objects().is_some()
            && volumes.objects().is_some()
            && classes.objects().is_some();
        if is_whole {
            driver.set_sees_cluster(true);
        }
        if watched.is_some() || !is_whole {
            schedule.outdate();
        }
        if let Some(Err(error)) = watched {
            let problem = explain(&error);
            if error.may_pass() {
                lasting.set_with_waits([], [problem.clone()]);
            } else {
                lasting.set([problem.clone()]);
            }
            note.send_if_modified(|old| std::mem::replace(old, problem.clone()) != problem);
            driver.set_sees_cluster(false);
            // The cluster that comes back may have been restored from a backup.
            schedule.forget_finished();
            adopted.clear();
        }
        // Tasks that only lacked room do not wait for the pace.
        let is_starved = schedule.is_held_up() && running.len() <= AT_ONCE / 2;
        is_look_owed = !pace.is_due() && !is_starved;
        if is_look_owed {
            continue;
        }
        // A change that this passes over is taken up after the next survey.
        if with_pv_pace.is_due() || volumes.objects().is_none() {
            let id = |pv| objects::possible_handle(pv, node);
            with_pv.replace(volumes.objects().map(|all| all.filter_map(id).collect()));
            with_pv_pace.looked_at(with_pv.borrow().as_ref().map_or(0, HashSet::len));
        }
        let (Some(claims), Some(volumes), Some(classes), Some(survey)) =
            (claims.objects(), volumes.objects(), classes.objects(), surveyor.latest())
        else {
            continue;
        };
        if note.send_if_modified(|old| std::mem::replace(old, WORKING.into()) != WORKING) {
            tracing::info!("provisioning the claims of node {node}");
            lasting.set([]);
        }

        let claims: Vec<&PersistentVolumeClaim> = claims.collect();
        let volumes: Vec<_> = volumes.collect();
        pace.looked_at(claims.len().max(volumes.len()));
        let rest = RECHECK_REST_PER_PV.saturating_mul(volumes.len().try_into().unwrap_or(u32::MAX));
        if adopted_since.elapsed() > RECHECK_EVERY + rest {
            (adopted, adopted_since) = (Adopted::new(), Instant::now());
        }
        let safe_mode = safe_mode::reason();
        let view = View {
            node,
            claims,
            volumes,
            classes: classes.collect(),
            capacities: capacities.objects().map(Iterator::collect),
            survey,
            adopted: &adopted,
            safe_mode: safe_mode.as_deref(),
        };
        schedule.plan(decide::decide(&view), Instant::now());
    }
}

const WORKING: &str = "provisioning";
const MAY_NOT_WATCH: &str = "the credential may not watch this node's CSIStorageCapacity objects, \
                             so they can outlive the node; run `csi-plugin setup` again";

/// Why claims are not provisioned, with the way out.
pub fn explain(error: &api::Error) -> String {
    match error {
        api::Error::NoCredential(_) => format!("not provisioning: {error}; run `csi-plugin setup`"),
        api::Error::Refused { code: 401, .. } => {
            format!("not provisioning: {error}; if that lasts, run `csi-plugin setup` again")
        }
        // Without the server's words, which differ for each of the three watches.
        api::Error::Refused { code: 403, .. } => {
            "not provisioning: the API server refuses our credential (403); if that lasts, run `csi-plugin setup` again".into()
        }
        _ => format!("not provisioning: {error}"),
    }
}
