//! One step of the work: decides on the pods as they are now, does what is due, and records it.

use std::io;
use std::time::Duration;

use common::problem::Problem;
use common::report::OpenProblems;

use crate::act::{Executor, Removals};
use crate::decide::{self, Clock, Decision, Inputs, Verdict};
use crate::decide::{awaited, boot_pass, deletions, owners, restarts, timers};
use crate::dismiss;
use crate::ledger::store::Store;
use crate::ledger::{DeletionState, HeldPod, Ledger};
use crate::look::cluster::Cluster;
use crate::look::{self, Pod, ThisNode};
use crate::report::events::PodEvents;
use crate::report::problems;
use crate::report::rows::{Overview, PodState};
use crate::rules::Rules;

/// How often to look for replacements on other nodes: until the deadline, and after it.
const FAST_LOOKUP: Duration = Duration::from_secs(5);
const SLOW_LOOKUP: Duration = Duration::from_secs(5 * 60);

/// Brings the ledger up to date with the pods, and decides on each of them. `status` uses this too.
///
/// It also returns how long until the next deadline or grace period ends.
pub fn evaluate<'a>(
    ledger: &mut Ledger,
    inputs: Inputs<'a>,
    cluster: &Cluster,
) -> (Vec<Decision<'a>>, Option<Duration>) {
    // The order matters: the restarts read the new timers, and the owners read the new deletions.
    let (deletion_due, restart_due);
    ledger.timers = timers::follow(ledger, inputs);
    (ledger.restarts, restart_due) = restarts::follow(ledger, inputs);
    (ledger.deletions, deletion_due) = deletions::follow(ledger, inputs, cluster);
    ledger.owners = owners::follow(ledger, inputs);

    let (decisions, gates) = decide::plan(ledger, inputs);
    let pods_due = awaited::update(ledger, inputs);
    if let Some(pass) = &mut ledger.pass {
        pass.gates.extend(gates);
    }
    ledger.held.retain(|uid, _| decisions.iter().any(|it| it.is_due() && it.pod.uid == *uid));
    let waits = decisions.iter().filter_map(|it| match it.verdict {
        Verdict::Wait(left) => Some(left),
        _ => None,
    });
    let next = waits.chain(deletion_due).chain(restart_due).chain(pods_due).min();
    (decisions, next)
}

pub struct Reconciler<'a> {
    pub store: Store,
    node: &'a ThisNode,
    rules: &'a Rules,
    executor: Executor<'a>,
    removals: Removals,
    events: PodEvents,
    problems: OpenProblems,
    cluster: Cluster,
    last_lookup: Option<Duration>,
    is_first_step: bool,
    /// Whether the first step begins a boot pass even if there has been one.
    forces_pass: bool,
}

pub struct StepResult {
    pub overview: Overview,
    /// Nothing is left that would change soon by waiting.
    pub is_settled: bool,
    /// When to take the next step, if no pod changes before then.
    pub pause: Option<Duration>,
}

impl<'a> Reconciler<'a> {
    /// With a `store` that is read-only, this is a dry run.
    pub fn new(store: Store, node: &'a ThisNode, rules: &'a Rules) -> Self {
        Self {
            store,
            node,
            rules,
            executor: Executor::new(node),
            removals: Removals::default(),
            events: PodEvents::default(),
            problems: node.reporter.open_problems(),
            cluster: Cluster::new(node.settings.other_nodes),
            last_lookup: None,
            is_first_step: true,
            forces_pass: false,
        }
    }

    /// For `--boot-pass`. A pass that is open and has time left just goes on.
    pub fn force_boot_pass(&mut self, now: Duration) {
        self.store.ledger.wants_boot_pass = true;
        self.forces_pass =
            boot_pass::time_left(&self.store.ledger, self.rules, Clock::at(now)).is_none();
    }

    pub async fn step(&mut self, pods: &[&Pod], clock: Clock) -> io::Result<StepResult> {
        let (node, now, dry_run) = (self.node, clock.now, self.store.is_read_only);
        let (deadline, has_disk_pressure) = (node.settings.deadline, node.has_disk_pressure.get());
        let inputs = Inputs { rules: self.rules, pods, deadline, clock, has_disk_pressure };
        if std::mem::take(&mut self.is_first_step) {
            self.prepare_boot_pass(inputs);
        }
        // Each part of the step says when it needs the next one.
        let mut pauses = Vec::from_iter(self.look_at_other_nodes(pods, now).await);
        let ledger = &mut self.store.ledger;
        dismiss::apply(&node.settings.run_dir, ledger);
        let (decisions, next_deadline) = evaluate(ledger, inputs, &self.cluster);
        pauses.extend(next_deadline);
        if let Some(pass) = &mut ledger.pass
            && boot_pass::waits_for_safe_mode(&decisions, node.safe_mode.reason().as_deref())
        {
            pass.extended = Some(now);
        }

        pauses.extend(self.executor.act_on_next(&mut self.store, inputs, &decisions).await?);
        let ledger = &mut self.store.ledger;
        if !dry_run {
            pauses.extend(self.removals.poll(&mut ledger.restarts, pods, &node.reporter, now));
        }

        let overview = Overview::new(&node.name, ledger, pods, &decisions);
        self.events.log(&overview.rows, dry_run);
        if !dry_run {
            pauses.extend(self.events.write(node, ledger, &overview.rows, now).await);
        }
        let next_status = boot_pass::wait_for_statuses(ledger, pods, clock);
        let is_recent = |held: &HeldPod| clock.left(inputs.deadline, held.since).is_some();
        let is_settled = next_status.is_none()
            && !overview.has(&[PodState::Restarting, PodState::Pending, PodState::Waiting])
            && (dry_run || !ledger.held.values().any(is_recent));
        pauses.extend(self.end_pass_if_over(&decisions, is_settled, clock));
        self.store.save()?;
        self.report(&overview);
        Ok(StepResult { overview, is_settled, pause: pauses.into_iter().chain(next_status).min() })
    }

    /// Begins the pass if it is due, or ends one that an earlier process left open long ago.
    fn prepare_boot_pass(&mut self, inputs: Inputs) {
        let (pods, now) = (inputs.pods, inputs.clock.now);
        let (ledger, clock) = (&mut self.store.ledger, Clock::at(now));
        if ledger.wants_boot_pass && (self.forces_pass || ledger.pass.is_none()) {
            ledger.pass = Some(boot_pass::begin(ledger, pods, look::dead_containers(pods), now));
        } else if ledger.open_pass().is_some()
            && boot_pass::time_left(ledger, self.rules, clock).is_none()
        {
            let (decisions, _) = decide::plan(ledger, Inputs { clock, ..inputs });
            ledger.pass = boot_pass::end(ledger, &decisions);
        }
    }

    /// Ends the pass when its work is done or its time is up. Returns when to take the next step for it.
    fn end_pass_if_over(
        &mut self,
        decisions: &[Decision<'_>],
        is_settled: bool,
        clock: Clock,
    ) -> Option<Duration> {
        let ledger = &mut self.store.ledger;
        let is_done = is_settled && boot_pass::remaining(decisions).next().is_none();
        if let Some(left) = boot_pass::time_left(ledger, self.rules, clock).filter(|_| !is_done) {
            return Some(left);
        }
        ledger.pass = Some(boot_pass::end(ledger, decisions)?);
        Some(Duration::ZERO)
    }

    /// Looks for replacements on other nodes, as far as the credential may. Returns when to look again.
    async fn look_at_other_nodes(&mut self, pods: &[&Pod], now: Duration) -> Option<Duration> {
        let ledger = &self.store.ledger;
        let owners = deletions::owners_to_look_up(ledger, pods);
        let is_urgent = ledger.deletions.values().any(|it| it.state == DeletionState::Waiting);
        let interval = if is_urgent { FAST_LOOKUP } else { SLOW_LOOKUP };
        if owners.is_empty() || self.last_lookup.is_none_or(|last| now >= last + interval) {
            self.cluster.refresh(self.node, &owners).await;
            self.last_lookup = (!owners.is_empty()).then_some(now);
        }
        // Even between slow lookups, the next step comes after the short interval. It sends no request,
        // and it notices a `dismiss`, which should clear the Node's condition promptly.
        self.last_lookup.map(|_| FAST_LOOKUP)
    }

    fn report(&mut self, overview: &Overview) {
        // The warnings are about deletions that are over, and would stay open for the rest of the boot.
        let errors = overview.problems().filter(Problem::needs_attention);
        let not_saved = self.store.disk_error.as_ref();
        let not_saved =
            not_saved.map(|it| problems::state_not_saved(self.store.state_folder(), it));
        self.problems.set(errors.chain(not_saved));
        self.node.reporter.set_status(&overview.summary());
    }
}
