//! The daemon, and `run --once`: wait for the Node, then follow its pods.

use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::bail;
use common::api::{self, Credential, Mirror};
use common::disk::durable;
use common::disk::lock::Lock;
use common::legacy::logging::Lasting;
use common::legacy::metrics;
use common::report::Outcome;
use common::systemd::{self, Stop};
use common::time::{Boot, Pace};
use k8s_openapi::api::core::v1::Node;
use kube::runtime::watcher;
use tokio::time::{timeout, timeout_at};

use crate::cli::{Run, Settings};
use crate::decide::Clock;
use crate::ledger::Ledger;
use crate::look::obstacles::Obstacles;
use crate::look::{self, pod::Pod};
use crate::pass::{Memory, Recovery};
use crate::rules::Rules;

/// How long `--once` bears with an API server that says no. One that is starting does, briefly.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(10);
/// A step asks nothing of the API server unless something is due.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub async fn run(settings: &Settings, Run { flags, boot_pass }: Run) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    let rules = Rules::load(settings, !flags.once)?;
    Lasting::default().set(rules.warnings.iter().cloned());
    if flags.once && !settings.api.kubeconfig.try_exists()? {
        tracing::info!("nothing to recover: {} does not exist", settings.api.kubeconfig.display());
        return Ok(Outcome::Fine);
    }
    let node = settings.node.resolve()?;
    let _lock = if flags.dry_run { None } else { Some(only_copy(&settings.run_dir)?) };
    let (boot, credential) =
        (Boot::now()?, Credential::new(common::legacy::reporter(), &settings.api.kubeconfig));
    let mut recovery = Recovery {
        settings,
        rules: &rules,
        node: &node,
        credential: &credential,
        obstacles: Obstacles::new(&credential, &settings.kubelet, &node, &boot.id),
        dry_run: flags.dry_run,
        ledger: Ledger::load(&settings.run_dir, &boot)?,
        memory: Memory::default(),
    };
    recovery.start(boot_pass, boot.uptime)?;
    systemd::ready();

    let work = async {
        let mut outage = Outage { once: flags.once, ..Outage::default() };
        await_node(&credential, &node, &boot.id, &mut outage).await?;
        follow_pods(recovery, &mut outage).await
    };
    match stop.or(work).await {
        Some(result) => result,
        None if flags.once => bail!("stopped before the pass was done"),
        None => Ok(Outcome::Fine),
    }
}

fn only_copy(folder: &Path) -> anyhow::Result<Lock> {
    durable::create_folder(folder, 0o700)?;
    // `status` takes it for a moment, to see whether we run.
    match Lock::acquire(folder, Duration::from_millis(200)) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!(
                "another copy is already running (it holds {}); stop that one first",
                folder.display()
            )
        }
        result => Ok(result?),
    }
}

/// Waits until the Node carries this boot's ID, which also proves that its name is ours.
async fn await_node(
    credential: &Credential,
    name: &str,
    boot_id: &str,
    outage: &mut Outage,
) -> anyhow::Result<()> {
    let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
    let mut nodes = Mirror::new(credential, config, |_: &Node| true);
    loop {
        // Also with no change, since a wait that lasts becomes a problem.
        let change = systemd::idle(timeout(LONGEST_PAUSE, nodes.changed())).await.unwrap_or(Ok(()));
        if let Err(error) = change {
            outage.bear(error)?;
            continue;
        }
        let Some(mut listed) = nodes.objects() else {
            outage.wait("the API server has not listed the Node yet");
            continue;
        };
        match listed.next() {
            Some(node) if look::reports_boot(node, boot_id) => return Ok(()),
            Some(_) => outage.wait(&format!("the Node {name} has not reported this boot yet")),
            None if outage.once => bail!("there is no Node {name}; check --node-name"),
            None => outage.tell(&format!(
                "there is no Node {name}; if this machine has joined, check --node-name"
            )),
        }
    }
}

/// Returns only for `--once`.
async fn follow_pods(mut recovery: Recovery<'_>, outage: &mut Outage) -> anyhow::Result<Outcome> {
    let config = watcher::Config::default()
        .fields(&api::pods::on_node(recovery.node))
        .page_size(api::pods::PAGE_SIZE);
    let mut mirror = Mirror::new(recovery.credential, config, |_: &Pod| true);
    let (mut pause, mut watching_since, mut has_summed_up) = (LONGEST_PAUSE, None, false);
    let mut pace = Pace::default();
    loop {
        // A step that is due does not wait for the pace.
        let due = tokio::time::Instant::now() + pause;
        let mut change = systemd::idle(timeout_at(due, mirror.changed())).await.ok();
        while let Some(Ok(())) = change {
            change = systemd::idle(timeout_at(due.min(pace.next()), mirror.changed())).await.ok();
        }
        if let Some(Err(error)) = change {
            outage.bear(error)?;
        }
        let Some(pods) = mirror.objects() else {
            (pause, watching_since) = (LONGEST_PAUSE, None);
            continue;
        };
        *outage = Outage { once: outage.once, ..Outage::default() };
        let now = Boot::now()?.uptime;
        let clock = Clock { now, watched: now.saturating_sub(*watching_since.get_or_insert(now)) };
        let was_open = recovery.ledger.open_pass().is_some();
        let pods: Vec<_> = pods.collect();
        let standing = recovery.step(&pods, clock).await?;
        pace.looked_at(pods.len());
        metrics::pass_succeeded();
        pause = standing.pause.unwrap_or(LONGEST_PAUSE).min(LONGEST_PAUSE);

        let is_open = recovery.ledger.open_pass().is_some();
        let is_over = standing.is_quiet && (outage.once || !is_open) || was_open && !is_open;
        if is_over && !std::mem::replace(&mut has_summed_up, true) && !recovery.dry_run {
            tracing::info!("{}", standing.findings.summary());
        }
        if is_over && outage.once {
            return Ok(Outcome::attention_if(!standing.findings.attention().is_empty()));
        }
    }
}

/// Says why we wait, and ends `--once` when waiting cannot help.
#[derive(Default)]
struct Outage {
    once: bool,
    lasting: Lasting,
    refused_since: Option<Instant>,
}

impl Outage {
    fn bear(&mut self, error: api::Error) -> anyhow::Result<()> {
        match error {
            api::Error::BadCredential { .. } if self.once => return Err(error.into()),
            api::Error::Refused { code: 401 | 403, .. } => {
                let problem = format!("{error}; check --node-name and --kubeconfig");
                if self.once
                    && self.refused_since.get_or_insert_with(Instant::now).elapsed()
                        > REFUSAL_PATIENCE
                {
                    bail!(problem);
                }
                self.wait(&problem);
            }
            _ => {
                self.refused_since = None;
                if error.may_pass() {
                    self.wait(&error.to_string())
                } else {
                    self.tell(&error.to_string())
                }
            }
        }
        Ok(())
    }

    /// For what is normal at the start of a boot.
    fn wait(&mut self, reason: &str) {
        common::legacy::status(&format!("waiting: {reason}"));
        self.lasting.set_with_waits([], [format!("waiting: {reason}")]);
    }

    fn tell(&mut self, problem: &str) {
        common::legacy::status(&format!("waiting: {problem}"));
        self.lasting.set([format!("waiting: {problem}")]);
    }
}
