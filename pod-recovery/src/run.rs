//! The daemon.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::bail;
use common::api::{self, Credential, Mirror};
use common::backoff::Backoff;
use common::lock::Lock;
use common::logging::Lasting;
use common::program::Outcome;
use common::service::{self, Stop};
use common::{durable, text};
use k8s_openapi::api::core::v1::Node;
use kube::runtime::watcher;
use tokio::time::Instant;

use crate::cli::{Run, Settings};
use crate::decide::{Verdict, judge};
use crate::ledger::Ledger;
use crate::look::PodFacts;
use crate::{act, look};
use common::boot::Boot;

/// How long `--once` bears with an API server that says no. One that is starting does, briefly.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(10);
/// How long a pod may wait for its disruption budget, or for the node to be uncordoned.
const PASS_LENGTH: Duration = Duration::from_secs(15 * 60);
/// The same for `--once`.
const BUDGET_PATIENCE: Duration = Duration::from_secs(120);

pub async fn run(settings: &Settings, Run { flags, boot_pass }: Run) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    if flags.once && !settings.api.kubeconfig.try_exists()? {
        tracing::info!("nothing to recover: {} does not exist", settings.api.kubeconfig.display());
        return Ok(Outcome::Fine);
    }
    let node = settings.node.resolve()?;
    let _lock = if flags.dry_run { None } else { Some(only_copy(&settings.run_dir)?) };
    let boot = Boot::now()?;
    let mut pass = Pass {
        settings,
        node,
        credential: Credential::new(&settings.api.kubeconfig),
        ledger: Ledger::load(&settings.run_dir, &boot)?,
        once: flags.once,
        dry_run: flags.dry_run,
    };
    if boot_pass {
        (pass.ledger.boot_pass, pass.ledger.ends_at) = (true, None);
    }
    // Now, so that the pass is still owed if the API takes hours and we are restarted meanwhile.
    pass.save()?;
    service::ready();

    let work = async {
        pass.await_node(&boot).await?;
        let outcome = pass.restart_pods().await?;
        if !flags.once {
            std::future::pending::<()>().await;
        }
        Ok(outcome)
    };
    match stop.or(work).await {
        Some(result) => result,
        None if flags.once => bail!("stopped before the pass was done"),
        None => Ok(Outcome::Fine),
    }
}

fn only_copy(folder: &Path) -> anyhow::Result<Lock> {
    durable::create_folder(folder, 0o700)?;
    match Lock::acquire(folder, Duration::ZERO) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!(
                "another copy is already running (it holds {}); stop that one first",
                folder.display()
            )
        }
        result => Ok(result?),
    }
}

struct Pass<'a> {
    settings: &'a Settings,
    node: String,
    credential: Credential,
    ledger: Ledger,
    once: bool,
    dry_run: bool,
}

impl Pass<'_> {
    /// Waits until the Node carries this boot's ID, which also proves that its name is ours.
    async fn await_node(&self, boot: &Boot) -> anyhow::Result<()> {
        let name = &self.node;
        let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
        let mut nodes = Mirror::new(&self.credential, config, |_: &Node| true);
        let mut lasting = Lasting::default();
        let mut refused_since = None;
        loop {
            let problem = match nodes
                .changed()
                .await
                .map(|()| nodes.objects().and_then(|mut all| all.next()))
            {
                Ok(Some(node)) if look::reports_boot(node, &boot.id) => return Ok(()),
                Ok(Some(_)) => format!("the Node {name} has not reported this boot yet"),
                Ok(None) if self.once => bail!("there is no Node {name}; check --node-name"),
                Ok(None) => format!(
                    "there is no Node {name}; if this machine has joined, check --node-name"
                ),
                Err(error @ api::Error::BadCredential { .. }) if self.once => {
                    return Err(error.into());
                }
                Err(error) if matches!(error.code(), Some(401 | 403)) => {
                    let problem = format!("{error}; check --node-name and --kubeconfig");
                    if self.once
                        && refused_since.get_or_insert_with(Instant::now).elapsed()
                            > REFUSAL_PATIENCE
                    {
                        bail!(problem);
                    }
                    problem
                }
                Err(error) => error.to_string(),
            };
            service::status(&format!("waiting: {problem}"));
            lasting.set([format!("waiting: {problem}")]);
        }
    }

    /// Looks, decides and acts until nothing is left to do.
    async fn restart_pods(&mut self) -> anyhow::Result<Outcome> {
        let mut backoff = Backoff::up_to(Duration::from_secs(10));
        let mut lasting = Lasting::default();
        let started = Instant::now();
        loop {
            let boot = Boot::now()?;
            if self.ledger.ends_at.is_some_and(|end| boot.uptime > end) {
                let summary =
                    "this boot's pass has ended; `pod-recovery status` shows what it left";
                tracing::info!("{summary}");
                service::status(summary);
                return Ok(Outcome::attention_if(!self.ledger.complete));
            }
            let problems = match look::look(&self.credential, &self.node, &boot.id).await {
                Ok(Some(pods)) => self.act_on(&pods, &boot).await?,
                Ok(None) => {
                    vec!["the Node reports another boot; is its name another machine's too?".into()]
                }
                Err(error) => vec![format!("cannot list this node's pods: {error}")],
            };
            let Some(problem) = problems.first() else { break };
            service::status(problem);
            lasting.set(problems);
            if self.once && started.elapsed() > BUDGET_PATIENCE {
                return Ok(Outcome::NeedsAttention);
            }
            tokio::time::sleep(backoff.pause()).await;
        }
        self.ledger.complete = self.ledger.boot_pass;
        self.save()?;
        let summary =
            format!("{} restarted in this boot", text::count(self.ledger.restarted.len(), "pod"));
        tracing::info!("{summary}");
        service::status(&summary);
        Ok(Outcome::Fine)
    }

    /// Returns what has to be tried again.
    async fn act_on(&mut self, pods: &[PodFacts], boot: &Boot) -> anyhow::Result<Vec<String>> {
        let first = self.ledger.first_list.is_none();
        if self.ledger.boot_pass && self.ledger.ends_at.is_none() {
            self.ledger
                .first_list
                .get_or_insert_with(|| pods.iter().map(|pod| pod.uid.clone()).collect());
            self.ledger.ends_at = Some(boot.uptime + PASS_LENGTH);
            self.save()?;
        }
        let mut problems = Vec::new();
        for pod in pods {
            let name = &pod.name;
            match judge(pod, &self.ledger) {
                Some(Verdict::Spare(why)) if first => {
                    tracing::info!("not restarting {name}: {why}")
                }
                None | Some(Verdict::Spare(_)) => {}
                Some(Verdict::Hold(why)) if self.dry_run => {
                    tracing::info!("would wait with {name}: {why}")
                }
                Some(Verdict::Hold(why)) => {
                    problems.push(format!("not restarting {name} yet: {why}"))
                }
                Some(Verdict::Restart(_)) if self.dry_run => {
                    tracing::info!("would restart {name}: {WHY}")
                }
                Some(Verdict::Restart(method)) => match act::restart(&self.credential, pod, method)
                    .await
                {
                    Ok(true) => {
                        tracing::info!("restarted {name}: {WHY}");
                        self.ledger.restarted.insert(pod.uid.clone(), name.clone());
                        self.save()?;
                    }
                    Ok(false) => problems.push(format!("{name} changed meanwhile; looking again")),
                    Err(error) => problems.push(format!("cannot restart {name} yet: {error}")),
                },
            }
        }
        Ok(problems)
    }

    fn save(&self) -> std::io::Result<()> {
        if self.dry_run { Ok(()) } else { self.ledger.save(&self.settings.run_dir) }
    }
}

const WHY: &str = "it is labelled restart-on-reboot=true";
