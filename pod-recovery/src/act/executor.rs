//! Restarts or deletes the pods that are due, one at a time. Each is recorded before anything is done to it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use common::problem::Problem;
use common::settings::SafeMode;
use common::text;
use common::time::Backoff;

use super::api;
use super::removals::{LONGEST_RETRY, Removals};
use crate::cli::Settings;
use crate::code::Code;
use crate::decide::decision::Decision;
use crate::decide::{guards, owners, restarts};
use crate::hold::{Cause, Hold};
use crate::ledger::store::Store;
use crate::ledger::{Deletion, DeletionState, GateState, HeldPod, Ledger, Phase, Restart};
use crate::look::holds::{HoldFinder, ThisNode};
use crate::look::pod::Pod;
use crate::look::runtime::Sandboxes;
use crate::rules::Method;

pub struct Executor<'a> {
    node: ThisNode<'a>,
    settings: &'a Settings,
    safe_mode: &'a SafeMode,
    dry_run: bool,
    holds: HoldFinder<'a>,
    removals: Removals,
    /// `--pace` allows no attempt before this uptime.
    next_attempt: Duration,
    /// The held pods, by UID.
    retries: BTreeMap<String, Retry>,
}

struct Retry {
    at: Duration,
    backoff: Backoff,
    /// A change in readiness changes which holds apply, so the pod is then tried again at once.
    was_ready: bool,
}

impl<'a> Executor<'a> {
    pub fn new(
        node: ThisNode<'a>,
        settings: &'a Settings,
        safe_mode: &'a SafeMode,
        dry_run: bool,
    ) -> Self {
        let (holds, removals, retries) =
            (HoldFinder::new(node), Removals::default(), BTreeMap::new());
        Self {
            node,
            settings,
            safe_mode,
            dry_run,
            holds,
            removals,
            next_attempt: Duration::ZERO,
            retries,
        }
    }

    /// Carries on with the restarts in place that have begun. Returns when to call it again.
    pub async fn continue_restarts(
        &mut self,
        ledger: &mut Ledger,
        pods: &[&Pod],
        now: Duration,
    ) -> Option<Duration> {
        if self.dry_run {
            return None;
        }
        self.removals.poll(&mut ledger.restarts, pods, self.node.reporter, now).await
    }

    /// Tries only one pod, so that the next is decided on fresh statuses. Returns when to call it again.
    pub async fn act_on_next(
        &mut self,
        store: &mut Store,
        decisions: &[Decision<'_>],
        pods: &[&Pod],
        now: Duration,
    ) -> io::Result<Option<Duration>> {
        let due = decisions.iter().filter(|it| it.is_due());
        let due_uids: BTreeSet<_> = due.clone().map(|it| &it.pod.uid).collect();
        self.retries.retain(|uid, _| due_uids.contains(uid));
        store.ledger.deletions.retain(|uid, it| it.confirmed || due_uids.contains(uid));

        let retry_at = |pod: &Pod| {
            let retry = self.retries.get(&pod.uid).filter(|it| it.was_ready == pod.ready);
            retry.map_or(Duration::ZERO, |it| it.at)
        };
        let free = due.filter(|it| !guards::waits_for_neighbour(&store.ledger, it.pod));
        let Some(decision) = free.min_by_key(|it| retry_at(it.pod)) else { return Ok(None) };
        let pod = decision.pod;
        let wait = retry_at(pod).max(self.next_attempt).saturating_sub(now);
        if !wait.is_zero() {
            return Ok(Some(wait));
        }
        self.next_attempt = now.saturating_add(self.settings.pace);

        if let Some(hold) = self.attempt(store, decision, pods, now).await? {
            let since = store.ledger.held.get(&pod.uid).map_or(now, |held| held.since);
            store.ledger.held.insert(pod.uid.clone(), HeldPod { since, hold });
            let earlier = self.retries.remove(&pod.uid);
            let mut backoff =
                earlier.map_or_else(|| Backoff::up_to(LONGEST_RETRY), |it| it.backoff);
            let retry = Retry { at: now + backoff.pause(), backoff, was_ready: pod.ready };
            self.retries.insert(pod.uid.clone(), retry);
        }
        Ok(Some(Duration::ZERO))
    }

    /// Returns why the pod has to wait. `None` means that there is nothing to retry: either the action
    /// was taken, or the pod has changed and will be judged again.
    async fn attempt(
        &mut self,
        store: &mut Store,
        decision: &Decision<'_>,
        pods: &[&Pod],
        now: Duration,
    ) -> io::Result<Option<Hold>> {
        if let Some(hold) = guards::held_by_safe_mode(decision, self.safe_mode.reason().as_deref())
        {
            return Ok(Some(hold));
        }
        match (self.holds.find(decision.pod, decision.is_down).await, decision.method) {
            (Err(error), _) => {
                Ok(Some(Hold::new(Cause::ApiServer, format!("it cannot be checked: {error}"))))
            }
            (Ok(Some(hold)), _) => Ok(Some(hold)),
            (Ok(None), Method::InPlace) => self.begin_restart(store, decision, now).await,
            (Ok(None), Method::Delete) => self.delete(store, decision, pods, now).await,
        }
    }

    /// Only records the restart. [`Self::continue_restarts`] does the work.
    async fn begin_restart(
        &self,
        store: &mut Store,
        decision: &Decision<'_>,
        now: Duration,
    ) -> io::Result<Option<Hold>> {
        let Decision { pod, rule, why, .. } = decision;
        let sandboxes = match self.sandboxes_to_remove(&store.ledger, decision).await {
            Ok(sandboxes) => sandboxes,
            Err(hold) => return Ok(Some(hold)),
        };
        if self.dry_run {
            pretend(&mut store.ledger, decision, "restart");
        } else if pod.ready
            && let Err(error) = api::try_eviction(self.node.credential, pod).await
        {
            return Ok(hold_after(&error, pod));
        }
        let restart = Restart {
            in_a_row: restarts::in_a_row(store.ledger.restarts.get(&pod.uid), now)
                .saturating_add(1),
            phase: if self.dry_run { Phase::Recovered } else { Phase::Stopping },
            sandboxes,
            ..Restart::new(pod, rule, why, now)
        };
        store.ledger.restarts.insert(pod.uid.clone(), restart);
        store.save().map(|()| None)
    }

    async fn sandboxes_to_remove(
        &self,
        ledger: &Ledger,
        decision: &Decision<'_>,
    ) -> Result<Sandboxes, Hold> {
        if !self.node.kubelet.is_running().unwrap_or(false) {
            let root = self.node.kubelet.root().display();
            let why = format!("no kubelet is running in {root} to start it again");
            return Err(Hold::new(Cause::Kubelet, why));
        }
        let unreachable =
            |error| Hold::new(Cause::Runtime, format!("the runtime does not answer ({error:#})"));
        let endpoints = self.settings.runtime.candidates();
        let sandboxes = Sandboxes::of(&decision.pod.uid, &endpoints).await.map_err(unreachable)?;
        let running = sandboxes.running_containers().await.map_err(unreachable)?;
        let running: Vec<_> = running.into_iter().map(|container| container.id).collect();
        guards::held_by_runtime(
            decision,
            ledger.has_started(decision.pod),
            &sandboxes.ids,
            &running,
        )
        .map_or(Ok(sandboxes), Err)
    }

    async fn delete(
        &self,
        store: &mut Store,
        decision: &Decision<'_>,
        pods: &[&Pod],
        now: Duration,
    ) -> io::Result<Option<Hold>> {
        let Decision { pod, rule, why, .. } = decision;
        let mut deletion = Deletion::new(pod, rule, why, now);
        if self.dry_run {
            pretend(&mut store.ledger, decision, "delete");
            deletion.state = DeletionState::Recovered(String::new());
        } else {
            store.ledger.owners.extend(owners::after_deletion(&store.ledger, pod, pods, now));
            store.ledger.deletions.insert(pod.uid.clone(), deletion.clone());
            store.save()?;
            if let Err(error) = api::delete(self.node.credential, pod).await {
                // Without a clear refusal the pod may have been deleted, and the watch will show that.
                if matches!(error.code(), Some(400..500)) {
                    store.ledger.deletions.remove(&pod.uid);
                }
                return Ok(hold_after(&error, pod));
            }
            let (action, done) =
                if pod.ready { ("evict", "Evicted") } else { ("delete", "Deleted") };
            let message = format!("{done} {}: {why} ({rule}).", pod.name);
            let repair = Problem::repaired(Code::PodDeleted, &pod.name, message);
            self.node.reporter.repaired(action, rule, repair);
        }
        store.ledger.deletions.insert(pod.uid.clone(), Deletion { confirmed: true, ..deletion });
        Ok(None)
    }
}

/// Logs what a dry run would have done.
fn pretend(ledger: &mut Ledger, Decision { pod, rule, why, .. }: &Decision<'_>, verb: &str) {
    tracing::info!("would {verb} {}: {why} ({})", pod.name, text::printable(rule));
    // If this is a gate's pod, it will not come up, so the gate is opened for it.
    if let Some(gate) = ledger.pass.as_mut().and_then(|pass| pass.gates.get_mut(*rule)) {
        *gate = GateState::Open;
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
