//! `run`: the service's loop, and the single pass of `--once`.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::anyhow;
use common::api::{self, Credential};
use common::disk::durable;
use common::disk::lock::Lock;
use common::problem::Problem;
use common::program::Context;
use common::report::{OpenProblems, Outcome};
use common::settings::flags::RunFlags;
use common::systemd::{self, Stop};
use common::time::{self, BUSY_BOOT, Backoff};
use proto::containerd::services::events::v1::Envelope;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use crate::cli::Settings;
use crate::code::Code;
use crate::containerd::{self, Containerd, SNAPSHOTTER};
use crate::databases::{self, Inventory};
use crate::layers::symptoms::Start;
use crate::layers::{Layers, Scope};
use crate::names::{duplicate, reserved};

/// A new layer, a change of the images, and the steps of a container's start.
const EVENTS: [&str; 5] = [
    r#"namespace=="k8s.io",topic=="/snapshot/commit""#,
    r#"namespace=="k8s.io",topic~="^/images/""#,
    r#"namespace=="k8s.io",topic=="/snapshot/prepare""#,
    r#"namespace=="k8s.io",topic=="/containers/create""#,
    r#"namespace=="k8s.io",topic=="/tasks/start""#,
];
const RESCAN_INTERVAL: Duration = Duration::from_secs(60);
/// Events that come in a burst share a pass.
const PAUSE_AFTER_PASS: Duration = Duration::from_millis(500);
/// Early in a boot every container starts, so the burst is a long one.
const PAUSE_IN_BUSY_BOOT: Duration = Duration::from_secs(2);
/// How often a check that left a problem is tried again, if no image has changed.
const RETRY_INTERVAL: Duration = Duration::from_secs(60 * 60);
const LONGEST_RECONNECT_PAUSE: Duration = Duration::from_secs(4);

pub async fn run(
    context: &Context,
    settings: &Settings,
    flags: RunFlags,
    all: bool,
) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    let mut runner = Runner {
        context,
        settings,
        dry_run: flags.dry_run,
        layers: Layers::new(context, flags.dry_run),
        open: context.reporter.open_problems(),
    };
    if flags.once {
        let scope = if all { Scope::All } else { Scope::Retry };
        let result = stop.or(runner.once(scope)).await;
        return result.unwrap_or_else(|| Outcome::stopped(true, "the pass was done"));
    }
    let credential = Credential::new(&context.reporter, &settings.api.kubeconfig);
    api::report_on_node(context, &credential, &settings.node.resolve()?);
    // One unpacking or sync can outlast the watchdog's period. Each call to containerd has its own limit.
    stop.or(systemd::idle(runner.serve())).await;
    Ok(Outcome::Fine)
}

struct Runner<'a> {
    context: &'a Context,
    settings: &'a Settings,
    dry_run: bool,
    layers: Layers<'a>,
    open: OpenProblems,
}

impl Runner<'_> {
    async fn once(&mut self, scope: Scope) -> anyhow::Result<Outcome> {
        let problems = match Containerd::connect(&self.settings.runtime.candidates()).await {
            Ok(containerd) => {
                let problems = self.pass(&containerd, scope).await?;
                if self.layers.fetcher.finish().await {
                    self.pass(&containerd, Scope::Retry).await?
                } else {
                    problems
                }
            }
            Err(problem) => match self.help_to_start().await {
                Some(causes) => causes,
                None if problem.needs_attention() => {
                    return Err(anyhow!("{}: {problem}", problem.code));
                }
                None => vec![problem],
            },
        };
        self.open.set(problems.clone());
        tracing::info!("{}", self.layers.record.summary());
        Ok(Outcome::of(&problems))
    }

    /// For when containerd does not answer. `None` if no cause is found, or else those that it cannot clear.
    async fn help_to_start(&self) -> Option<Vec<Problem>> {
        match databases::diagnose() {
            None => duplicate::clear(self.context, self.dry_run).await,
            Some(damage) => Some(vec![damage]),
        }
    }

    async fn serve(&mut self) -> Infallible {
        let mut backoff = Backoff::up_to(LONGEST_RECONNECT_PAUSE);
        // A containerd that keeps failing has its databases locked for part of the time, so one look is not enough.
        let mut diagnoses = Backoff::up_to(RESCAN_INTERVAL);
        let (mut causes, mut next_diagnosis) = (Vec::new(), Instant::now());
        loop {
            match Containerd::connect(&self.settings.runtime.candidates()).await {
                Ok(containerd) => {
                    self.follow(&containerd).await;
                    (causes, next_diagnosis) = (Vec::new(), Instant::now());
                    backoff.reset();
                    diagnoses.reset();
                }
                Err(problem) => {
                    systemd::ready();
                    if Instant::now() >= next_diagnosis {
                        causes = self.help_to_start().await.unwrap_or_default();
                        next_diagnosis = Instant::now() + diagnoses.pause();
                    }
                    let is_unsupported = problem.is(Code::UnsupportedRuntime);
                    self.context.reporter.set_status(&causes.first().unwrap_or(&problem).message);
                    self.open.set(causes.iter().cloned().chain([problem]));
                    if is_unsupported {
                        self.context.reporter.pass_succeeded();
                        sleep(RESCAN_INTERVAL).await;
                    }
                }
            }
            sleep(backoff.pause()).await;
        }
    }

    /// Makes a pass now and after each event, until the connection to containerd ends.
    async fn follow(&mut self, containerd: &Containerd) {
        let (wake, has_ended, retry_at) =
            (Notify::new(), Cell::new(false), Cell::new(Instant::now()));
        let (starts, new_layer, dry_run) = (RefCell::new(Vec::new()), Notify::new(), self.dry_run);
        let listen = async {
            let handle = |event: Envelope| {
                starts.borrow_mut().extend(Start::of(&event));
                // The image may have brought the blob that a damaged layer lacks.
                if event.topic.starts_with("/images/") {
                    retry_at.set(Instant::now());
                }
                if event.topic == "/snapshot/commit" && !dry_run {
                    new_layer.notify_one();
                }
                wake.notify_one();
            };
            if let Err(status) = containerd.subscribe(&EVENTS, handle).await {
                tracing::debug!("containerd's events have ended: {status}");
            }
            has_ended.set(true);
            wake.notify_one();
        };
        // A pass always runs to its end, so that it records what it has done.
        let work = async {
            let mut backoff = Backoff::up_to(RESCAN_INTERVAL);
            loop {
                let mut scope = Scope::New;
                if Instant::now() >= retry_at.get() {
                    scope = Scope::Retry;
                    retry_at.set(Instant::now() + RETRY_INTERVAL);
                }
                self.layers.symptoms.starts.extend(starts.take());
                let pause = if self.pass_and_report(containerd, scope).await {
                    backoff.reset();
                    RESCAN_INTERVAL
                } else {
                    backoff.pause()
                };
                systemd::ready();
                let is_busy = time::uptime().is_ok_and(|uptime| uptime < BUSY_BOOT);
                sleep(if is_busy { PAUSE_IN_BUSY_BOOT } else { PAUSE_AFTER_PASS }).await;
                if timeout(pause, wake.notified()).await.is_ok() && has_ended.get() {
                    return;
                }
            }
        };
        tokio::select! {
            _ = async { tokio::join!(listen, work) } => {}
            never = sync_at_once(containerd, &new_layer) => match never {},
        }
    }

    /// Returns whether the pass came to its end.
    async fn pass_and_report(&mut self, containerd: &Containerd, scope: Scope) -> bool {
        let reporter = &self.context.reporter;
        match self.pass(containerd, scope).await {
            Ok(problems) => {
                self.open.set(problems);
                reporter.set_status(&self.layers.record.summary());
                reporter.pass_succeeded();
                true
            }
            Err(error) => {
                let message = format!("runtime-recovery cannot finish its work ({error:#}).");
                reporter.set_status(&message);
                let remedy = "Fix that cause, and it goes on by itself.";
                let problem = Problem::error(
                    Code::RuntimeRecoveryFailed,
                    containerd.socket.display(),
                    message,
                    remedy,
                );
                // CRI refuses calls for a moment after containerd has started.
                self.open.set(
                    [problem.expected_at_boot()].into_iter().chain(self.layers.record.problems()),
                );
                false
            }
        }
    }

    async fn pass(
        &mut self,
        containerd: &Containerd,
        scope: Scope,
    ) -> anyhow::Result<Vec<Problem>> {
        // This keeps the service and `run --once` from working at the same time. containerd does not lock that folder.
        let _lock = Lock::wait(&containerd.paths.snapshotter).await?;
        let containers = containerd.containers().await?;
        let restored = if self.dry_run {
            Ok(())
        } else {
            databases::restore_images(containerd, &self.context.reporter).await
        };
        let is_supported =
            containers.is_empty() || containers.iter().any(|it| it.snapshotter == SNAPSHOTTER);
        let checked = if is_supported {
            self.layers.pass(containerd, &containers, scope).await
        } else {
            let why = "The containers do not use overlayfs";
            Ok(vec![containerd::unsupported(&containerd.socket, why)])
        };
        // The errors come last, so that the layers and the databases are each protected if the other fails.
        restored?;
        systemd::ready();
        if !self.dry_run && !databases::was_repair_refused() {
            Inventory::save(containerd, &containers, &self.layers.record).await?;
        }
        let mut problems = checked?;
        if is_supported {
            problems.extend(reserved::clear(containerd, self.context, self.dry_run).await);
        }
        Ok(problems.into_iter().chain(databases::problems(&containerd.paths)).collect())
    }
}

/// Syncs each new layer without waiting for a pass, which may be busy with a long check or a pod's restart.
///
/// The next pass syncs again, records the layer, and reports any error.
async fn sync_at_once(containerd: &Containerd, new_layer: &Notify) -> Infallible {
    loop {
        new_layer.notified().await;
        let folder = containerd.paths.snapshots();
        let _ = spawn_blocking(move || durable::sync_filesystem(&folder)).await;
    }
}
