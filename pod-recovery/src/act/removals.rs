//! Removes sandboxes in background tasks, since a pod's containers may take minutes to stop.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use common::problem::Problem;
use common::report::Reporter;
use common::time::Backoff;
use tokio::task::JoinSet;

use super::sandbox;
use crate::code::Code;
use crate::ledger::{Phase, Restart, Restarts};
use crate::look::Pod;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
pub const LONGEST_RETRY: Duration = Duration::from_secs(10);

/// The tasks, by the UID of their pod.
#[derive(Default)]
pub struct Removals(BTreeMap<String, Removal>);

struct Removal {
    task: Task,
    backoff: Backoff,
}

/// One run of [`sandbox::remove`]. Unlike a `JoinHandle`, a set aborts its task when it is dropped.
type Task = JoinSet<anyhow::Result<BTreeSet<String>>>;

impl Removals {
    /// Keeps a task running for each restart that is stopping, including one that an earlier process
    /// began, and records the results of the tasks that have ended. Returns when to call it again.
    pub fn poll(
        &mut self,
        restarts: &mut Restarts,
        pods: &[&Pod],
        reporter: &Reporter,
        now: Duration,
    ) -> Option<Duration> {
        self.0.retain(|uid, _| restarts.get(uid).is_some_and(|it| it.phase == Phase::Stopping));
        let mut has_work = false;
        for pod in pods {
            let stopping = restarts.get_mut(&pod.uid).filter(|it| it.phase == Phase::Stopping);
            let Some(restart) = stopping else { continue };
            has_work = true;
            let removal = self.0.entry(pod.uid.clone()).or_insert_with(|| Removal {
                task: spawn(restart, pod, Duration::ZERO),
                backoff: Backoff::up_to(LONGEST_RETRY),
            });
            let Some(ended) = removal.task.try_join_next() else { continue };
            match ended.unwrap_or_else(|error| Err(error.into())) {
                Ok(containers) => {
                    let Restart { pod: name, rule, why, .. } = &*restart;
                    let message = format!("Restarted {name} in place: {why} ({rule}).");
                    let repair = Problem::repaired(Code::PodRestarted, name, message);
                    reporter.repaired("restart", rule, repair);
                    restart.old_containers.extend(containers);
                    (restart.phase, restart.since, restart.error) = (Phase::Starting, now, None);
                    self.0.remove(&pod.uid);
                }
                Err(error) => {
                    restart.error = Some(format!("{error:#}"));
                    removal.task = spawn(restart, pod, removal.backoff.pause());
                }
            }
        }
        has_work.then_some(POLL_INTERVAL)
    }
}

fn spawn(restart: &Restart, pod: &Pod, delay: Duration) -> Task {
    let remove = sandbox::remove(restart.sandboxes.clone(), pod.clone());
    Task::from_iter([async move {
        tokio::time::sleep(delay).await;
        remove.await
    }])
}
