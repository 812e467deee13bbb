//! One attempt to restart or delete a pod. It is recorded before anything is done to the pod.

use std::io;

use common::problem::Problem;
use common::text;

use super::api::{self, Mode};
use crate::code::Code;
use crate::decide::{Decision, Inputs, guards, owners, restarts};
use crate::hold::{Cause, Hold};
use crate::ledger::store::Store;
use crate::ledger::{Deletion, DeletionState, GateState, Phase, Restart};
use crate::look::holds::HoldFinder;
use crate::look::runtime::Sandboxes;
use crate::look::{Pod, ThisNode};
use crate::rules::Method;

pub struct Attempt<'a> {
    pub node: &'a ThisNode,
    /// If it is read-only, this is a dry run.
    pub store: &'a mut Store,
    pub inputs: Inputs<'a>,
    pub decision: &'a Decision<'a>,
}

impl Attempt<'_> {
    /// Returns why the pod has to wait. `None` means that there is nothing to retry: either the action
    /// was taken, or the pod has changed and will be judged again.
    pub async fn run(mut self, holds: &mut HoldFinder<'_>) -> io::Result<Option<Hold>> {
        let safe_mode = self.node.safe_mode.reason();
        if let Some(hold) = guards::held_by_safe_mode(self.decision, safe_mode.as_deref()) {
            return Ok(Some(hold));
        }
        match (holds.find(self.decision.pod, self.decision.is_down).await, self.decision.method) {
            (Err(error), _) => {
                Ok(Some(Hold::new(Cause::ApiServer, format!("it cannot be checked: {error}"))))
            }
            (Ok(Some(hold)), _) => Ok(Some(hold)),
            (Ok(None), Method::InPlace) => self.begin_restart().await,
            (Ok(None), Method::Delete) => self.delete().await,
        }
    }

    /// Only records the restart. [`super::Removals`] does the work.
    async fn begin_restart(&mut self) -> io::Result<Option<Hold>> {
        let (Decision { pod, rule, why, .. }, now) = (self.decision, self.inputs.clock.now);
        let mut restart = match self.sandboxes_to_remove().await {
            Ok(sandboxes) => Restart { sandboxes, ..Restart::new(pod, rule, why, now) },
            Err(hold) => return Ok(Some(hold)),
        };
        if self.store.is_read_only {
            self.pretend("restart");
            restart.phase = Phase::Recovered;
        } else if pod.ready
            && let Err(error) = api::delete(&self.node.credential, pod, Mode::DryRun).await
        {
            return Ok(hold_after(&error, pod));
        }
        let restarts = &mut self.store.ledger.restarts;
        restart.in_a_row = restarts::in_a_row(restarts.get(&pod.uid), now).saturating_add(1);
        restarts.insert(pod.uid.clone(), restart);
        self.store.save().map(|()| None)
    }

    async fn sandboxes_to_remove(&self) -> Result<Sandboxes, Hold> {
        let (settings, pod) = (&self.node.settings, self.decision.pod);
        if !settings.kubelet.is_running().unwrap_or(false) {
            let root = settings.kubelet.root().display();
            let why = format!("no kubelet is running in {root} to start it again");
            return Err(Hold::new(Cause::Kubelet, why));
        }
        let unreachable =
            |error| Hold::new(Cause::Runtime, format!("the runtime does not answer ({error:#})"));
        let endpoints = settings.runtime.candidates();
        let sandboxes = Sandboxes::of(&pod.uid, &endpoints).await.map_err(unreachable)?;
        let running = sandboxes.running_containers().await.map_err(unreachable)?;
        let running: Vec<_> = running.into_iter().map(|container| container.id).collect();
        let has_started = self.store.ledger.has_started(pod);
        let hold = guards::held_by_runtime(self.decision, has_started, &sandboxes.ids, &running);
        hold.map_or(Ok(sandboxes), Err)
    }

    async fn delete(&mut self) -> io::Result<Option<Hold>> {
        let Decision { pod, rule, why, .. } = self.decision;
        let mut deletion = Deletion::new(pod, rule, why, self.inputs.clock.now);
        if self.store.is_read_only {
            self.pretend("delete");
            deletion.state = DeletionState::Recovered(String::new());
        } else {
            let ledger = &mut self.store.ledger;
            ledger.owners.extend(owners::after_deletion(ledger, self.inputs, pod));
            ledger.deletions.insert(pod.uid.clone(), deletion.clone());
            self.store.save()?;
            if let Err(error) = api::delete(&self.node.credential, pod, Mode::Real).await {
                // Without a clear refusal the pod may have been deleted, and the watch will show that.
                if matches!(error.code(), Some(400..500)) {
                    self.store.ledger.deletions.remove(&pod.uid);
                }
                return Ok(hold_after(&error, pod));
            }
            let (action, done) =
                if pod.ready { ("evict", "Evicted") } else { ("delete", "Deleted") };
            let message = format!("{done} {}: {why} ({rule}).", pod.name);
            let repair = Problem::repaired(Code::PodDeleted, &pod.name, message);
            self.node.reporter.repaired(action, rule, repair);
        }
        deletion.confirmed = true;
        self.store.ledger.deletions.insert(pod.uid.clone(), deletion);
        Ok(None)
    }

    /// Logs what a dry run would have done.
    fn pretend(&mut self, verb: &str) {
        let Decision { pod, rule, why, .. } = self.decision;
        tracing::info!("would {verb} {}: {why} ({})", pod.name, text::printable(rule));
        // If this is a gate's pod, it will not come up, so the gate is opened for it.
        if let Some(gate) = self.store.ledger.pass.as_mut().and_then(|it| it.gates.get_mut(*rule)) {
            *gate = GateState::Open;
        }
    }
}

/// Why a pod is held, after the API server has answered its deletion or eviction with `error`.
fn hold_after(error: &common::api::Error, pod: &Pod) -> Option<Hold> {
    match error.code() {
        // The pod has changed, and is decided on again once the watch has caught up.
        Some(404 | 409) => None,
        Some(429) if pod.ready => {
            let why = format!("its disruption budget allows no disruption ({error})");
            Some(Hold::new(Cause::DisruptionBudget, why))
        }
        _ => Some(Hold::new(Cause::ApiServer, format!("its restart failed: {error}"))),
    }
}
