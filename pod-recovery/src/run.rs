//! The daemon, and `run --once`: waits for the Node, and then follows its pods.

use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::bail;
use common::api::{self, Mirror};
use common::disk::lock::Lock;
use common::disk::{self, durable};
use common::problem::Problem;
use common::program::Context;
use common::report::{OpenProblems, Outcome};
use common::systemd::{self, Stop};
use common::time::{self, Pace};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher;
use tokio::time::{timeout, timeout_at};

use crate::boots::history::History;
use crate::boots::recorder::{self, BootRecorder};
use crate::cli::{Run, Settings};
use crate::decide::{Clock, boot_pass};
use crate::ledger::store::Store;
use crate::look::{Pod, ThisNode, disk_pressure};
use crate::reconcile::{Reconciler, StepResult};
use crate::report::problems;
use crate::report::rows::PodState;
use crate::rules;

/// How long `--once` retries when the API server refuses it. One that is starting does so briefly.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A step is taken at least this often. It sends no request unless something is due.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub async fn run(context: &Context, settings: Settings, run: Run) -> anyhow::Result<Outcome> {
    let (flags, reporter, stop) = (run.flags, &context.reporter, Stop::listen()?);
    let rules = rules::sources::load(context, &settings)?;
    let mut ignored_settings = reporter.open_problems();
    ignored_settings.set(rules.warnings.iter().cloned());
    if flags.once && !settings.api.kubeconfig.try_exists()? {
        tracing::info!("nothing to recover: {} does not exist", settings.api.kubeconfig.display());
        return Ok(Outcome::Fine);
    }
    let node = &ThisNode::new(context, settings)?;
    let ThisNode { name, boot, credential, settings, .. } = node;
    let _lock = if flags.dry_run { None } else { Some(lock(&settings.run_dir)?) };

    let folder = disk::state_folder();
    let history = History::read(&folder);
    let last_boot = history.as_ref().ok().and_then(History::last_boot_id);
    let mut store = Store::open(&settings.run_dir, &folder, boot, last_boot)?;
    store.is_read_only = flags.dry_run;
    // Problems are shown in the order in which their lists were made, and this is a cause of the pods'.
    let pressure = reporter.open_problems();
    let mut reconciler = Reconciler::new(store, node, &rules);
    if run.boot_pass {
        reconciler.force_boot_pass(boot.uptime);
    }
    // The ledger is saved first. Once this boot is in the history, only the ledger says that a pass is due.
    reconciler.store.save()?;
    let mut boots = (context.is_service || !flags.dry_run).then(|| {
        BootRecorder::start(&folder, history, reporter, boot, Timestamp::now(), context.is_service)
    });
    api::report_on_node(context, credential, name);
    systemd::ready();

    let problem = reporter.open_problems();
    let mut watcher = Watcher { node, once: flags.once, problem, refused_since: None };
    let work = async {
        let nodes = watcher.await_node().await?;
        tokio::select! {
            result = watcher.follow_pods(reconciler, boots.as_mut()) => result,
            never = disk_pressure::watch(node, nodes, pressure) => match never {},
        }
    };
    let result = stop.or(work).await;
    if let Some(boots) = boots.filter(|_| context.is_service) {
        boots.stop(recorder::is_shutting_down());
    }
    result.unwrap_or_else(|| Outcome::stopped(flags.once, "the pass was done"))
}

fn lock(folder: &Path) -> anyhow::Result<Lock> {
    durable::create_folder(folder, 0o700)?;
    // `status` takes the lock for a moment, to see whether the daemon runs.
    match Lock::acquire(folder, Duration::from_millis(200)) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            let folder = folder.display();
            bail!("another copy is already running (it holds {folder}); stop that one first")
        }
        result => Ok(result?),
    }
}

struct Watcher<'a> {
    node: &'a ThisNode,
    once: bool,
    /// Why the pods cannot be seen at the moment.
    problem: OpenProblems,
    refused_since: Option<Instant>,
}

impl<'a> Watcher<'a> {
    /// Waits until the Node has this boot's ID, which also proves that the Node is this machine.
    ///
    /// It returns the watch on the Node.
    async fn await_node(&mut self) -> anyhow::Result<Mirror<'a, Node>> {
        let ThisNode { name, credential, .. } = self.node;
        let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
        let mut nodes = Mirror::new(credential, config, |_: &Node| true);
        loop {
            // This also wakes up with no change, because a wait that lasts becomes a problem.
            if let Ok(Err(error)) = systemd::idle(timeout(LONGEST_PAUSE, nodes.changed())).await {
                self.handle(error)?;
                continue;
            }
            match nodes.objects().map(|mut listed| listed.next()) {
                Some(Some(node)) if self.node.is_boot_reported(node) => break,
                Some(Some(_)) => self.report_wait(problems::boot_not_reported(name)),
                Some(None) if self.once => bail!("there is no Node {name}; check --node-name"),
                Some(None) => self.report_wait(api::node_not_found(name)),
                None => {
                    self.handle(api::Error::Unreachable("it has not listed the Node".into()))?
                }
            }
        }
        Ok(nodes)
    }

    /// Returns only for `--once`.
    async fn follow_pods(
        &mut self,
        mut reconciler: Reconciler<'_>,
        mut boots: Option<&mut BootRecorder>,
    ) -> anyhow::Result<Outcome> {
        let ThisNode { name, credential, reporter, .. } = self.node;
        let config = watcher::Config::default().fields(&api::pods::on_node(name));
        let mut mirror =
            Mirror::new(credential, config.page_size(api::pods::PAGE_SIZE), |_: &Pod| true);
        let (mut pause, mut watching_since, mut has_logged_summary) = (LONGEST_PAUSE, None, false);
        let mut pace = Pace::default();
        loop {
            // Changes are gathered for as long as the pace asks, but never beyond a step that is due.
            let due = tokio::time::Instant::now() + pause;
            let mut change = systemd::idle(timeout_at(due, mirror.changed())).await.ok();
            while let Some(Ok(())) = change {
                change =
                    systemd::idle(timeout_at(due.min(pace.next()), mirror.changed())).await.ok();
            }
            if let Some(Err(error)) = change {
                self.handle(error)?;
            }
            let Some(pods) = mirror.objects().map(Vec::from_iter) else {
                (pause, watching_since) = (LONGEST_PAUSE, None);
                continue;
            };
            self.problem.clear();
            self.refused_since = None;
            let now = time::uptime()?;
            let clock =
                Clock { now, watched: now.saturating_sub(*watching_since.get_or_insert(now)) };
            let was_open = reconciler.store.ledger.open_pass().is_some();
            let StepResult { overview, is_settled, pause: next_step } =
                reconciler.step(&pods, clock).await?;
            pace.pass_covered(pods.len());
            reporter.pass_succeeded();

            let ledger = &reconciler.store.ledger;
            let mut next_annotation = None;
            if let Some(boots) = &mut boots {
                let is_busy = overview.has(&[PodState::Pending, PodState::Restarting]);
                let all_ready = boot_pass::all_ready(ledger, &pods).map(|ready| ready && !is_busy);
                boots.update(all_ready, time::uptime()?, Timestamp::now());
                next_annotation = boots.annotate(self.node, now).await;
            }
            pause = next_step.into_iter().chain(next_annotation).fold(LONGEST_PAUSE, Duration::min);

            let is_open = ledger.open_pass().is_some();
            if is_settled && (self.once || !is_open) || was_open && !is_open {
                if !std::mem::replace(&mut has_logged_summary, true)
                    && !reconciler.store.is_read_only
                {
                    tracing::info!("{}", overview.summary());
                }
                if self.once {
                    return Ok(Outcome::of(&Vec::from_iter(overview.problems())));
                }
            }
        }
    }

    /// Reports an error of a watch. It ends `--once` if waiting cannot help.
    fn handle(&mut self, error: api::Error) -> anyhow::Result<()> {
        let is_refusal = matches!(error.code(), Some(401 | 403));
        self.refused_since = is_refusal.then(|| self.refused_since.unwrap_or_else(Instant::now));
        if self.once && self.refused_since.is_some_and(|since| since.elapsed() > REFUSAL_TIMEOUT) {
            bail!("{error}; check --node-name and --kubeconfig");
        }
        if self.once && matches!(error, api::Error::BadCredential { .. }) {
            return Err(error.into());
        }
        self.report_wait(problems::api_error(&error, &self.node.settings));
        Ok(())
    }

    fn report_wait(&mut self, problem: Problem) {
        self.node.reporter.set_status(&format!("waiting: {}", problem.message));
        self.problem.set([problem]);
    }
}
