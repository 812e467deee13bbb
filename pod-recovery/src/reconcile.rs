//! One step of the work: decides on the pods as they are now, does what is due, and records it.

use std::io;
use std::time::Duration;

use common::problem::Problem;
use common::report::OpenProblems;
use common::settings::SafeMode;

use crate::act::executor::Executor;
use crate::cli::Settings;
use crate::decide::clock::Clock;
use crate::decide::decision::{Decision, Verdict};
use crate::decide::{boot_pass, deletions, plan, track};
use crate::ledger::store::Store;
use crate::ledger::{DeletionState, HeldPod, Ledger};
use crate::look::cluster::Cluster;
use crate::look::holds::ThisNode;
use crate::look::pod::Pod;
use crate::report::events::PodEvents;
use crate::report::problems;
use crate::report::rows::{Overview, PodState};
use crate::rules::Rules;
use crate::{dismiss, look};

/// How often to look for replacements on other nodes: until the deadline, and after it.
const FAST_LOOKUP: Duration = Duration::from_secs(5);
const SLOW_LOOKUP: Duration = Duration::from_secs(5 * 60);

/// Brings the ledger up to date with the pods, and decides on each of them. `status` uses this too.
///
/// It also returns how long until the next deadline or grace period ends.
pub fn evaluate<'a>(
    ledger: &mut Ledger,
    rules: &'a Rules,
    pods: &[&'a Pod],
    cluster: &Cluster,
    deadline: Duration,
    clock: Clock,
) -> (Vec<Decision<'a>>, Option<Duration>) {
    let update = track::track(ledger, rules, pods, cluster, deadline, clock);
    (ledger.timers, ledger.owners) = (update.timers, update.owners);
    (ledger.deletions, ledger.restarts) = (update.deletions, update.restarts);

    let plan::Plan { decisions, gates } = plan::plan(ledger, rules, pods, clock);
    if let Some(pass) = &mut ledger.pass {
        pass.gates.extend(gates);
    }
    ledger.held.retain(|uid, _| decisions.iter().any(|it| it.is_due() && it.pod.uid == *uid));
    let waits = decisions.iter().filter_map(|it| match it.verdict {
        Verdict::Wait(left) => Some(left),
        _ => None,
    });
    let next = waits.chain(update.next_deadline).min();
    (decisions, next)
}

pub struct Reconciler<'a> {
    pub store: Store,
    node: ThisNode<'a>,
    settings: &'a Settings,
    rules: &'a Rules,
    safe_mode: &'a SafeMode,
    executor: Executor<'a>,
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
    pub fn new(
        store: Store,
        node: ThisNode<'a>,
        settings: &'a Settings,
        rules: &'a Rules,
        safe_mode: &'a SafeMode,
    ) -> Self {
        Self {
            executor: Executor::new(node, settings, safe_mode, store.is_read_only),
            events: PodEvents::default(),
            problems: node.reporter.open_problems(),
            cluster: Cluster::new(settings.other_nodes),
            last_lookup: None,
            is_first_step: true,
            forces_pass: false,
            store,
            node,
            settings,
            rules,
            safe_mode,
        }
    }

    /// For `--boot-pass`. A pass that is open and has time left just goes on.
    pub fn force_boot_pass(&mut self, now: Duration) {
        self.store.ledger.wants_boot_pass = true;
        self.forces_pass =
            boot_pass::time_left(&self.store.ledger, self.rules, Clock::at(now)).is_none();
    }

    pub async fn step(&mut self, pods: &[&Pod], clock: Clock) -> io::Result<StepResult> {
        let (deadline, dry_run) = (self.settings.deadline, self.store.is_read_only);
        if std::mem::take(&mut self.is_first_step) {
            self.prepare_boot_pass(pods, clock.now);
        }
        let next_lookup = self.look_at_other_nodes(pods, clock.now).await;
        let ledger = &mut self.store.ledger;
        dismiss::apply(&self.settings.run_dir, ledger);
        let (decisions, next_deadline) =
            evaluate(ledger, self.rules, pods, &self.cluster, deadline, clock);
        if let Some(pass) = &mut ledger.pass
            && boot_pass::waits_for_safe_mode(&decisions, self.safe_mode.reason().as_deref())
        {
            pass.extended = Some(clock.now);
        }

        let next_attempt =
            self.executor.act_on_next(&mut self.store, &decisions, pods, clock.now).await?;
        let ledger = &mut self.store.ledger;
        let next_poll = self.executor.continue_restarts(ledger, pods, clock.now).await;

        let overview = Overview::new(ledger, &decisions);
        self.events.log(&overview.rows, dry_run);
        let next_event = match dry_run {
            true => None,
            false => self.events.write(self.node, ledger, &overview.rows, clock.now).await,
        };
        let next_status = boot_pass::wait_for_statuses(ledger, pods, clock);
        let is_recent = |held: &HeldPod| clock.left(deadline, held.since).is_some();
        let is_settled = next_status.is_none()
            && !overview.has(&[PodState::Restarting, PodState::Pending, PodState::Waiting])
            && (dry_run || !ledger.held.values().any(is_recent));
        let pass_ends = self.end_pass_if_over(&decisions, is_settled, clock);
        self.store.save()?;
        self.report(&overview);

        let pauses = [
            next_lookup,
            next_deadline,
            next_attempt,
            next_poll,
            next_event,
            next_status,
            pass_ends,
        ];
        Ok(StepResult { overview, is_settled, pause: pauses.into_iter().flatten().min() })
    }

    /// Begins the pass if it is due, or ends one that an earlier process left open long ago.
    fn prepare_boot_pass(&mut self, pods: &[&Pod], now: Duration) {
        let (ledger, clock) = (&mut self.store.ledger, Clock::at(now));
        if ledger.wants_boot_pass && (self.forces_pass || ledger.pass.is_none()) {
            ledger.pass = Some(boot_pass::begin(ledger, pods, look::dead_containers(pods), now));
        } else if ledger.open_pass().is_some()
            && boot_pass::time_left(ledger, self.rules, clock).is_none()
        {
            let decisions = plan::plan(ledger, self.rules, pods, clock).decisions;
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
            self.cluster.refresh(self.node.credential, self.node.name, &owners).await;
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
