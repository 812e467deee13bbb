//! `run`: the service's loop, and the single run of `--once`.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use common::disk::folder_watch::FolderWatch;
use common::problem::Problem;
use common::program::Context;
use common::report::{OpenProblems, Outcome, Reporter};
use common::settings::flags::RunFlags;
use common::systemd::{self, Stop};
use common::time::Backoff;
use common::{api, text};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::act::Executor;
use crate::cli::Settings;
use crate::code::Code;
use crate::pass::{Entry, Gaps, Inspector};
use crate::problem_groups::ProblemGroups;
use crate::scope::Scope;
use crate::verdict::Verdict;

const RESCAN_INTERVAL: Duration = Duration::from_secs(60);
/// Lets the kubelet finish with a pod that it has begun to start or to clear.
const DEBOUNCE: Duration = Duration::from_secs(5);
/// Half of the time for which a daemon may hold the boot back. Later passes clear what is left.
const BOOT_PASS_LIMIT: Duration = Duration::from_secs(2);

pub async fn run(
    context: &Context,
    settings: &Settings,
    flags: RunFlags,
) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    let reporter = &context.reporter;
    let mut reaper = Reaper {
        reporter,
        inspector: Inspector::new(context, settings)?,
        executor: Executor::new(reporter, settings, flags.dry_run),
        open: reporter.open_problems(),
        cleared: 0,
    };
    if flags.once {
        let stopped = || anyhow::bail!("stopped before the pass was complete");
        stop.or(reaper.once()).await.unwrap_or_else(stopped)
    } else {
        stop.or(reaper.serve()).await;
        Ok(Outcome::Fine)
    }
}

struct Reaper<'a> {
    reporter: &'a Reporter,
    inspector: Inspector<'a>,
    executor: Executor,
    open: OpenProblems,
    /// How many files and folders this process has cleared.
    cleared: usize,
}

/// What a pass left undone.
#[derive(Debug, Default)]
struct PassResult {
    /// What only a person can resolve.
    reported: ProblemGroups,
    /// The actions that failed. They are soon tried again, and they make `--once` exit 1.
    failed: ProblemGroups,
    gaps: Gaps,
    /// The locks that another process holds.
    busy_locks: HashSet<PathBuf>,
    /// What is left of each grace period that is still running.
    waits: BTreeSet<Duration>,
}

impl PassResult {
    fn add_failure(&mut self, path: &Path, error: &io::Error) {
        let path = path.display();
        let message = format!("{path} cannot be cleared ({error}).");
        let problem = |remedy| Problem::error(Code::CleanupFailed, path, message, remedy);
        if matches!(error.kind(), ErrorKind::ResourceBusy | ErrorKind::CrossesDevices) {
            self.reported.add(problem("Unmount what is mounted there."));
        } else {
            self.failed.add(problem("Fix that cause, and the next pass clears it."));
        }
    }

    fn errors(&self) -> impl Iterator<Item = Problem> {
        self.gaps.pods_unknown.clone().into_iter().chain(self.failed.problems())
    }
}

impl Reaper<'_> {
    async fn once(&mut self) -> anyhow::Result<Outcome> {
        let mut backoff = Backoff::up_to(RESCAN_INTERVAL);
        let mut result = self.pass(Scope::Once).await;
        self.inspector.ages.close();
        if let Some(&longest) = result.waits.last().filter(|longest| !longest.is_zero()) {
            let longest = humantime::format_duration(longest);
            tracing::info!("waiting up to {longest} for grace periods");
        }
        while let Some(&shortest) = result.waits.first() {
            // Look again before the period ends, because the folder or file may turn out to be in use.
            sleep(shortest.min(backoff.pause().max(Duration::from_secs(1)))).await;
            result = self.pass(Scope::Once).await;
        }
        self.open.set(result.reported.problems());
        let errors: Vec<_> = result.errors().map(|it| format!("{}: {it}", it.code)).collect();
        ensure!(errors.is_empty(), "{}", errors.join(" "));
        Ok(Outcome::attention_if(result.reported.error_count() > 0))
    }

    async fn serve(&mut self) {
        let (mut watch, mut backoff) = (FolderWatch::default(), Backoff::up_to(RESCAN_INTERVAL));
        if let Ok(result) = timeout(BOOT_PASS_LIMIT, self.pass(Scope::Boot)).await {
            self.report(&result, &watch);
        }
        systemd::ready();
        api::report_on_node(
            self.inspector.context,
            &self.inspector.credential,
            &self.inspector.node,
        );

        loop {
            watch.add(&self.inspector.settings.kubelet.pods());
            let result = self.pass(Scope::Routine).await;
            self.report(&result, &watch);
            let has_failed = result.errors().next().is_some();
            if !has_failed {
                self.reporter.pass_succeeded();
            }
            self.executor.quarantine.update_metrics(self.reporter).await;

            let mut pause = result.waits.iter().copied().fold(RESCAN_INTERVAL, Duration::min);
            if has_failed || result.gaps.awaits_runtime {
                pause = pause.min(backoff.pause());
            } else {
                backoff.reset();
            }
            let next = Instant::now() + pause;
            systemd::idle(watch.changed(pause)).await;
            systemd::idle(sleep_until(next.min(Instant::now() + DEBOUNCE))).await;
        }
    }

    fn report(&mut self, result: &PassResult, watch: &FolderWatch) {
        self.open.set(result.errors().chain(result.reported.problems()).chain(watch.failure()));
        let left = result.reported.error_count() + result.failed.error_count();
        let (cleared, left) = (text::count(self.cleared, "leftover"), text::count(left, "problem"));
        let mut line = format!("{cleared} cleared; {left} left");
        if let Some(problem) = &result.gaps.pods_unknown {
            line += &format!(". {}", problem.message);
        }
        self.reporter.set_status(&line);
    }

    async fn pass(&mut self, scope: Scope) -> PassResult {
        let mut result = PassResult::default();
        let handle = async |entry| {
            self.cleared += usize::from(handle(&mut self.executor, entry, &mut result).await);
        };
        result.gaps = self.inspector.pass(scope, handle).await;
        result.gaps.unreadable.drain(..).for_each(|problem| result.reported.add(problem));
        result
    }
}

/// Acts on one verdict, and returns whether the entry has been cleared.
async fn handle(executor: &mut Executor, entry: Entry, result: &mut PassResult) -> bool {
    systemd::alive();
    match entry.verdict {
        Verdict::Keep(_) => {}
        Verdict::Wait(left, _) => result.waits.extend([left]),
        Verdict::Report(problem) => result.reported.add(problem),
        // Without this, every file under a busy lock would wait for it in turn.
        Verdict::Clear(plan) if plan.lock.iter().any(|lock| result.busy_locks.contains(lock)) => {
            let error = io::Error::other("another process holds the allocator's lock");
            result.add_failure(&entry.path, &error);
        }
        Verdict::Clear(mut plan) => {
            if let Some(name) = entry.pod.and_then(|pod| pod.name) {
                plan.why = format!("{} {name}", plan.why);
            }
            match executor.execute(&plan, entry.kind.into()).await {
                // The next pass has to judge what the mounts were hiding.
                Ok(true) if plan.detaches() => result.waits.extend([Duration::ZERO]),
                Ok(is_done) => return is_done,
                Err(error) => {
                    let is_locked = error.kind() == ErrorKind::WouldBlock;
                    result.busy_locks.extend(plan.lock.filter(|_| is_locked));
                    result.add_failure(&entry.path, &error);
                }
            }
        }
    }
    false
}
