//! The daemon, and `run --once`.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use common::disk::folder_watch::FolderWatch;
use common::legacy::logging::Lasting;
use common::legacy::metrics;
use common::report::Outcome;
use common::settings::flags::RunFlags;
use common::systemd::{self, Stop};
use common::text;
use common::time::Backoff;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::act;
use crate::cli::Settings;
use crate::pass::{Finding, Inspector, Scope};
use crate::problems::Problems;
use crate::quarantine::Quarantine;
use crate::verdict::{Problem, Verdict};

const RESCAN: Duration = Duration::from_secs(60);
/// Lets the kubelet finish with a pod that it has begun to start or to clear.
const DEBOUNCE: Duration = Duration::from_secs(5);
/// Half of the time for which a daemon may hold the boot back. What is left then is cleared beside the running kubelet.
const EARLY_LIMIT: Duration = Duration::from_secs(2);

pub async fn run(settings: &Settings, flags: RunFlags) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    let mut reaper = Reaper {
        inspector: Inspector::new(settings)?,
        hands: Hands {
            quarantine: Quarantine::new(settings),
            foretold: flags.dry_run.then(HashSet::new),
            cleared: 0,
        },
        lasting: Lasting::default(),
    };
    if flags.once {
        let stopped = || anyhow::bail!("stopped before the pass was complete");
        stop.or(reaper.once()).await.unwrap_or_else(stopped)
    } else {
        stop.or(reaper.serve(settings)).await;
        Ok(Outcome::Fine)
    }
}

struct Reaper<'a> {
    inspector: Inspector<'a>,
    hands: Hands,
    lasting: Lasting,
}

struct Hands {
    quarantine: Quarantine,
    /// In a dry run, what it has already said.
    foretold: Option<HashSet<String>>,
    cleared: usize,
}

/// What a pass left.
#[derive(Debug, Default)]
struct Tally {
    warnings: Problems,
    attention: Problems,
    failures: Problems,
    witness: Option<String>,
    awaits_runtime: bool,
    /// The locks that could not be had.
    contended: HashSet<PathBuf>,
    /// The shortest and the longest wait.
    waits: Option<(Duration, Duration)>,
}

impl Tally {
    fn wait(&mut self, left: Duration) {
        let (shortest, longest) = self.waits.unwrap_or((left, left));
        self.waits = Some((shortest.min(left), longest.max(left)));
    }

    fn missing_witness(&self) -> Option<String> {
        self.witness.as_ref().map(|why| format!("no pod folder is removed: {why}"))
    }

    fn errors(&self) -> impl Iterator<Item = String> {
        self.missing_witness().into_iter().chain(self.failures.lines())
    }

    fn notes(&self) -> impl Iterator<Item = String> {
        self.warnings.lines().chain(self.attention.lines())
    }
}

impl Reaper<'_> {
    async fn once(&mut self) -> anyhow::Result<Outcome> {
        let mut backoff = Backoff::up_to(RESCAN);
        let mut tally = self.pass(Scope::Once).await;
        self.inspector.ages.close();
        if let Some((_, longest)) = tally.waits.filter(|(_, longest)| !longest.is_zero()) {
            tracing::info!(
                "waiting up to {} for grace periods",
                humantime::format_duration(longest)
            );
        }
        while let Some((shortest, _)) = tally.waits {
            // What waits may turn out to be in use, and then there is no need to wait on.
            sleep(shortest.min(backoff.pause().max(Duration::from_secs(1)))).await;
            tally = self.pass(Scope::Once).await;
        }
        self.lasting.set(tally.notes());
        let errors: Vec<_> = tally.errors().collect();
        ensure!(errors.is_empty(), "{}", errors.join(". "));
        Ok(Outcome::attention_if(tally.attention.count() > 0))
    }

    async fn serve(&mut self, settings: &Settings) {
        if let Ok(tally) = timeout(EARLY_LIMIT, self.pass(Scope::Early)).await {
            self.tell(&tally);
        }
        systemd::ready();

        let (mut watch, mut backoff) = (FolderWatch::default(), Backoff::up_to(RESCAN));
        loop {
            watch.add(&settings.kubelet.pods());
            let tally = self.pass(Scope::Routine).await;
            self.tell(&tally);
            let mut pause = tally.waits.map_or(RESCAN, |(shortest, _)| shortest.min(RESCAN));
            if tally.witness.is_some() || tally.awaits_runtime || tally.failures.count() > 0 {
                pause = pause.min(backoff.pause());
            } else {
                backoff.reset();
            }
            if tally.errors().next().is_none() {
                metrics::pass_succeeded();
            }
            self.hands.quarantine.measure().await;
            let next = Instant::now() + pause;
            systemd::idle(watch.changed(pause)).await;
            systemd::idle(sleep_until(next.min(Instant::now() + DEBOUNCE))).await;
        }
    }

    fn tell(&mut self, tally: &Tally) {
        self.lasting
            .set_with_waits(tally.notes().chain(tally.failures.lines()), tally.missing_witness());
        let left = tally.attention.count() + tally.failures.count();
        let witness = tally.witness.as_ref().map(|why| format!("; {why}")).unwrap_or_default();
        common::legacy::status(&format!(
            "{} cleared; {} left{witness}",
            text::count(self.hands.cleared, "leftover"),
            text::count(left, "problem")
        ));
    }

    async fn pass(&mut self, scope: Scope) -> Tally {
        let mut tally = Tally::default();
        let handle = async |finding| self.hands.handle(finding, &mut tally).await;
        let gaps = self.inspector.pass(scope, handle).await;
        for (path, error) in &gaps.unreadable.0 {
            tally.attention.add(path, &Problem::unreadable(error));
        }
        Tally { witness: gaps.witness, awaits_runtime: gaps.awaits_runtime, ..tally }
    }
}

impl Hands {
    async fn handle(&mut self, Finding { kind, path, verdict, pod }: Finding, tally: &mut Tally) {
        systemd::alive();
        let mut plan = match verdict {
            Verdict::Keep(_) => return,
            Verdict::Wait(left, _) => return tally.wait(left),
            Verdict::Warn(problem) => return tally.warnings.add(&path, &problem),
            Verdict::Report(problem) => return tally.attention.add(&path, &problem),
            Verdict::Clear(plan) => plan,
        };
        if let Some(name) = pod.and_then(|pod| pod.name) {
            plan.why = format!("{} {name}", plan.why);
        }
        let result = match &mut self.foretold {
            // Each file would wait for it anew.
            _ if plan.lock.as_ref().is_some_and(|lock| tally.contended.contains(lock)) => {
                Err(io::Error::other("another process holds the allocator's lock"))
            }
            Some(foretold) => act::foretell(&plan, &self.quarantine).map(|lines| {
                for line in lines.into_iter().filter(|line| foretold.insert(line.clone())) {
                    tracing::info!("{}", text::printable(&line));
                }
                false
            }),
            None => act::carry_out(&plan, &kind.label(), &self.quarantine).await,
        };
        match result {
            // What the mounts hid has yet to be looked at.
            Ok(true) if plan.detaches() => tally.wait(Duration::ZERO),
            Ok(done) => self.cleared += usize::from(done),
            Err(error) => {
                let what = format!("cannot clear it: {error}");
                tally
                    .contended
                    .extend(plan.lock.filter(|_| error.kind() == io::ErrorKind::WouldBlock));
                match error.kind() {
                    io::ErrorKind::ResourceBusy | io::ErrorKind::CrossesDevices => {
                        tally
                            .attention
                            .add(&path, &Problem::new(what, "unmount what is mounted there"));
                    }
                    _ => {
                        let way_out = "mend that, and it goes in the next pass";
                        tally.failures.add(&path, &Problem::new(what, way_out));
                    }
                }
            }
        }
    }
}
