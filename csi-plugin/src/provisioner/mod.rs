//! Provisioning from the API server, in place of the usual sidecars.
//!
//! Watches and a summary of the pool give a view of the cluster. [`decide`] turns that into tasks,
//! [`schedule`] says which may start, and [`act`] runs them. A [`worker`] does that for each pool.

mod act;
mod barrier;
mod binding;
pub mod capacity;
mod data_source;
mod decide;
mod executor;
mod lost;
pub mod node_pvs;
pub mod objects;
mod pool_summary;
mod provision;
pub mod pv_watch;
mod reclaim;
mod reserve;
mod schedule;
mod snapshot_api;
mod snapshots;
mod sync_record;
mod task;
#[cfg(test)]
mod tests;
mod track;
pub mod unseen_use;
mod worker;

use std::cell::RefCell;
use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use common::api::{self, Credential, Mirror};
use common::problem::Problem;
use common::time::Pace;
use futures::future::select_all;
use k8s_openapi::api::storage::v1::{CSIStorageCapacity, StorageClass};
use kube::runtime::watcher::Config;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use self::barrier::WatchBarrier;
use self::executor::Executor;
use self::pv_watch::PvWatch;
use self::snapshot_api::VolumeSnapshotContent;
use self::worker::{Objects, Worker};
use crate::code::Code;
use crate::drivers::Drivers;
use crate::names::{DRIVER, NAMESPACE};
use crate::pool::VolumeId;

/// The least time between two looks for the snapshot API. The next poll of the pool wakes the loop for that.
const SNAPSHOT_API_RETRY: Duration = Duration::from_secs(50);

const SETUP_COMMAND: &str = "csi-plugin setup";
const SETUP_REMEDY: &str = "To renew this node's credential and its rights, run `csi-plugin setup` with an administrator's kubeconfig. `relight setup` finds that, or says what to run on the control plane.";

/// Runs for ever. It keeps its part of the status line in `note`, and the volumes that have a PV in
/// `with_pv`.
pub async fn run(
    drivers: &Drivers,
    credential: &Credential,
    note: &watch::Sender<String>,
    with_pv: &RefCell<Option<HashSet<VolumeId>>>,
) -> Infallible {
    let (node, reporter) = (drivers.node(), drivers.default_pool().reporter());
    // No selector can match an annotation, so all claims are watched, and only this node's are kept. A label on
    // them would not do: a backup that restores a claim with its label would hide it from every other node.
    let mut claims =
        Mirror::new(credential, Config::default(), |claim| objects::concerns(claim, node));
    let mut volumes = PvWatch::new(credential, node);
    let mut classes = Mirror::new(credential, Config::default(), |class: &StorageClass| {
        class.provisioner == DRIVER
    });
    let own = Config::default().labels(&capacity::selector(node));
    let mut capacities = Mirror::new(credential, own, |capacity: &CSIStorageCapacity| {
        capacity.metadata.namespace.as_deref() == Some(NAMESPACE)
    });
    let mut contents = Mirror::new(credential, Config::default(), |it: &VolumeSnapshotContent| {
        it.spec.driver == DRIVER && it.node().is_none_or(|name| name == node)
    });
    let mut watch_contents_from = Instant::now();

    let barrier = &WatchBarrier::default();
    let ephemeral_claims: Vec<_> = drivers.all().map(|_| RefCell::default()).collect();
    let executors = drivers.all().zip(&ephemeral_claims).map(|(driver, ephemeral_claims)| {
        Executor { driver, drivers, credential, barrier, ephemeral_claims }
    });
    let mut workers: Vec<_> = executors.map(Worker::new).collect();
    let [mut watch_problem, mut capacity_problem, mut snapshot_problem] =
        [(); 3].map(|()| reporter.open_problems());
    let (mut pace, mut is_plan_pending) = (Pace::default(), false);
    let mut with_pv_pace = Pace::slow();
    loop {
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
                capacity_problem.set(is_alone.then(|| may_not_watch_capacities(node)));
                None
            }
            result = contents.changed(), if Instant::now() >= watch_contents_from => {
                let code = result.as_ref().err().and_then(api::Error::code);
                // 404 means that the cluster has no snapshot API, which is no fault.
                if matches!(code, Some(403 | 404)) {
                    watch_contents_from = Instant::now() + SNAPSHOT_API_RETRY;
                }
                let is_alone = code == Some(403) && classes.objects().is_some();
                snapshot_problem.set(is_alone.then(|| may_not_watch_snapshots(node)));
                // A content that has just appeared may protect a snapshot.
                workers.iter_mut().for_each(Worker::invalidate);
                None
            }
            () = async { drop(select_all(workers.iter_mut().map(|it| Box::pin(it.work()))).await) } => None,
            () = sleep_until(pace.next()), if is_plan_pending => None,
        };
        // A mirror has no objects while it lists them again.
        let is_synced_with_api = claims.objects().is_some()
            && volumes.objects().is_some()
            && classes.objects().is_some();
        if is_synced_with_api {
            drivers.all().for_each(|it| it.set_sees_cluster(true));
        }
        if watched.is_some() || !is_synced_with_api {
            workers.iter_mut().for_each(Worker::invalidate);
        }
        if let Some(Err(error)) = watched {
            let problem = api_problem(&error);
            set_note(note, &problem.message);
            watch_problem.set([problem]);
            drivers.all().for_each(|it| it.set_sees_cluster(false));
            workers.iter_mut().for_each(Worker::forget_cluster);
        }
        // Planning is rate-limited, unless tasks are waiting for it.
        is_plan_pending = !pace.is_due() && !workers.iter().any(Worker::is_starved);
        if is_plan_pending {
            continue;
        }
        // If this skips a change, the next poll of the pool picks it up.
        if with_pv_pace.is_due() || volumes.objects().is_none() {
            let id = |pv| objects::possible_handle(pv, node);
            with_pv.replace(volumes.objects().map(|all| all.filter_map(id).collect()));
            with_pv_pace.pass_covered(with_pv.borrow().as_ref().map_or(0, HashSet::len));
        }
        let (Some(claims), Some(volumes), Some(classes)) =
            (claims.objects(), volumes.objects(), classes.objects())
        else {
            continue;
        };
        if set_note(note, "Claims are provisioned.") {
            tracing::info!("provisioning the claims of node {node}");
            watch_problem.clear();
        }

        let objects = Objects {
            claims: claims.collect(),
            volumes: volumes.collect(),
            classes: classes.collect(),
            capacities: capacities.objects().map(Iterator::collect),
            contents: contents.objects().into_iter().flatten().collect(),
        };
        pace.pass_covered(objects.claims.len().max(objects.volumes.len()));
        workers.iter_mut().for_each(|worker| worker.plan(&objects));
    }
}

/// Returns whether the note has changed.
fn set_note(note: &watch::Sender<String>, text: &str) -> bool {
    note.send_if_modified(|old| std::mem::replace(old, text.into()) != text)
}

fn may_not_watch_capacities(node: &str) -> Problem {
    let message = "The credential may not watch this node's CSIStorageCapacity objects, so they can outlive the node.";
    Problem::warning(Code::CapacityNotPublished, node, message, SETUP_REMEDY)
        .with_command(SETUP_COMMAND)
        .expected_at_boot()
}

fn may_not_watch_snapshots(node: &str) -> Problem {
    let message = "The credential may not watch VolumeSnapshotContents, so no snapshot is taken.";
    Problem::warning(Code::SnapshotFailed, node, message, SETUP_REMEDY)
        .with_command(SETUP_COMMAND)
        .expected_at_boot()
}

/// The problem of a daemon that cannot use the API server.
pub fn api_problem(error: &api::Error) -> Problem {
    let mut problem = error.problem("no claim is provisioned and no PV is checked");
    if error.code() == Some(403) {
        // The server's own words differ for each of the watches, and would be logged again and again.
        problem.message =
            "The API server refuses the credential (403), so no claim is provisioned.".into();
    }
    if !error.is_transient() || matches!(error.code(), Some(401 | 403)) {
        (problem.remedy, problem.command) = (SETUP_REMEDY.into(), Some(SETUP_COMMAND.into()));
    }
    problem
}
