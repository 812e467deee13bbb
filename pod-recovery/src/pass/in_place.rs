//! Restarting a pod in place. Its containers may take minutes to stop, so that runs as a task.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use common::legacy::logging;
use common::time::Backoff;
use tokio::task::JoinHandle;

use super::Recovery;
use super::queue::{LONGEST_RETRY, hold_for};
use crate::act;
use crate::decide::{Case, Clock, guards, in_place};
use crate::ledger::{InPlace, Phase};
use crate::look::pod::Pod;
use crate::look::runtime::Sandboxes;

const CHECK_TASKS: Duration = Duration::from_millis(200);

/// The removal of one pod's sandboxes.
pub struct Removal {
    task: Option<JoinHandle<anyhow::Result<BTreeSet<String>>>>,
    backoff: Backoff,
}

impl Drop for Removal {
    fn drop(&mut self) {
        self.task.iter().for_each(JoinHandle::abort);
    }
}

impl Recovery<'_> {
    /// Writes the restart down for [`Self::remove_sandboxes`], or returns why it has to wait.
    pub(super) async fn restart_in_place(
        &mut self,
        case: &Case<'_>,
        clock: Clock,
    ) -> io::Result<Option<String>> {
        let pod = case.pod;
        let sandboxes = match self.sandboxes_to_remove(case).await {
            Ok(sandboxes) => sandboxes,
            Err(hold) => return Ok(Some(hold)),
        };
        if self.dry_run {
            self.pretend(case, "restart");
        } else if pod.ready
            && let Err(error) = act::try_eviction(self.credential, pod).await
        {
            return Ok(hold_for(&error, pod));
        }
        let earlier = in_place::in_a_row(self.ledger.in_place.get(&pod.uid), clock.now);
        let restart = InPlace {
            in_a_row: earlier.saturating_add(1),
            phase: if self.dry_run { Phase::Recovered } else { Phase::Stopping },
            sandboxes,
            ..InPlace::new(pod, case.rule, &case.why, clock.now)
        };
        self.ledger.in_place.insert(pod.uid.clone(), restart);
        self.save().map(|()| None)
    }

    async fn sandboxes_to_remove(&self, case: &Case<'_>) -> Result<Sandboxes, String> {
        if !self.settings.kubelet.is_running().unwrap_or(false) {
            return Err(format!(
                "no kubelet is running in {} to start it again; start the kubelet, or check --kubelet-root",
                self.settings.kubelet.root().display()
            ));
        }
        let unreachable = |error| {
            format!("cannot ask the runtime ({error:#}); start it, or check --runtime-endpoint")
        };
        let endpoints = self.settings.runtime.candidates();
        let sandboxes = Sandboxes::of(&case.pod.uid, &endpoints).await.map_err(unreachable)?;
        let running = sandboxes.running_containers().await.map_err(unreachable)?;
        let running: Vec<_> = running.into_iter().map(|container| container.id).collect();
        let has_started = self.ledger.has_started(case.pod);
        match guards::held_by_runtime(case, has_started, &sandboxes.ids, &running) {
            Some(hold) => Err(hold.into()),
            None => Ok(sandboxes),
        }
    }

    /// Runs a task for each restart that is stopping, also one that an earlier process began, and
    /// notes those that have ended. Returns when to look again.
    pub(super) async fn remove_sandboxes(
        &mut self,
        pods: &[&Pod],
        clock: Clock,
    ) -> Option<Duration> {
        if self.dry_run {
            return None;
        }
        let (restarts, removals) = (&mut self.ledger.in_place, &mut self.memory.removals);
        removals.retain(|uid, _| restarts.get(uid).is_some_and(|it| it.phase == Phase::Stopping));
        for pod in pods {
            let Some(restart) = restarts.get_mut(&pod.uid).filter(|it| it.phase == Phase::Stopping)
            else {
                continue;
            };
            let removal = removals
                .entry(pod.uid.clone())
                .or_insert_with(|| Removal { task: None, backoff: Backoff::up_to(LONGEST_RETRY) });
            let pause = match removal.task.take_if(|task| task.is_finished()) {
                None if removal.task.is_some() => continue,
                None => Duration::ZERO,
                Some(task) => match task.await.unwrap_or_else(|error| Err(error.into())) {
                    Ok(containers) => {
                        let InPlace { rule, why, .. } = &restart;
                        let message = format!("restarted {} in place: {why} ({rule})", pod.name);
                        logging::change("restart", rule, &pod.name, message);
                        restart.old_containers.extend(containers);
                        (restart.phase, restart.since, restart.error) =
                            (Phase::Starting, clock.now, None);
                        continue;
                    }
                    Err(error) => {
                        restart.error = Some(format!("{error:#}"));
                        removal.backoff.pause()
                    }
                },
            };
            let remove = act::sandbox::remove(restart.sandboxes.clone(), pod.shutdown.clone());
            removal.task = Some(tokio::spawn(async move {
                tokio::time::sleep(pause).await;
                remove.await
            }));
        }
        (!removals.is_empty()).then_some(CHECK_TASKS)
    }
}
