//! `status`: what was done in this boot, and what remains.

use std::io::ErrorKind;
use std::time::Duration;

use common::api::{self, Credential};
use common::disk::{self, lock::Lock};
use common::problem::{CommonCode, Problem};
use common::program::Context;
use common::report::Report;
use common::time::Boot;

use crate::boots::history::History;
use crate::cli::Settings;
use crate::decide::clock::Clock;
use crate::decide::{boot_pass, deletions};
use crate::ledger::store::Store;
use crate::look::cluster::Cluster;
use crate::look::pod::Pod;
use crate::look::runtime::Sandboxes;
use crate::report::problems;
use crate::report::rows::{Overview, PodRow, PodState};
use crate::{dismiss, look, reconcile, rules};

pub async fn report(context: &Context, settings: &Settings) -> anyhow::Result<Report<PodRow>> {
    let (rules, boot) = (rules::sources::load(context, settings)?, Boot::now()?);
    let (kubeconfig, mut found) = (&settings.api.kubeconfig, rules.warnings.clone());
    if !kubeconfig.try_exists()? {
        found.push(problems::api_error(&api::Error::NoCredential(kubeconfig.clone()), settings));
        let summary = format!("No pods are watched: {} does not exist.", kubeconfig.display());
        return Ok(Report { summary, items: Vec::new(), problems: found });
    }
    // No pod has an empty UID, so this only checks that the runtime answers.
    let endpoints = settings.runtime.candidates();
    if let Err(error) = Sandboxes::of("", &endpoints).await {
        let socket = endpoints.first().cloned().unwrap_or_default();
        found.push(Problem::runtime_unreachable(socket.display(), format!("{error:#}")));
    }
    let (name, credential) =
        (settings.node.resolve()?, Credential::new(&context.reporter, kubeconfig));
    let state_folder = disk::state_folder();
    let history = History::read(&state_folder).unwrap_or_default();
    let mut ledger =
        Store::open(&settings.run_dir, &state_folder, &boot, history.last_boot_id())?.ledger;
    dismiss::apply(&settings.run_dir, &mut ledger);

    let overview = match pods_of_this_boot(settings, &credential, &name, &boot).await {
        Ok(pods) => {
            let (pods, clock) = (Vec::from_iter(&pods), Clock::at(boot.uptime));
            if ledger.wants_boot_pass && ledger.pass.is_none() {
                ledger.pass =
                    Some(boot_pass::begin(&ledger, &pods, look::dead_containers(&pods), clock.now));
            }
            let mut cluster = Cluster::new(settings.other_nodes);
            cluster
                .refresh(&credential, &name, &deletions::owners_to_look_up(&ledger, &pods))
                .await;
            let (decisions, _) =
                reconcile::evaluate(&mut ledger, &rules, &pods, &cluster, settings.deadline, clock);
            Overview::new(&ledger, &decisions)
        }
        Err(problem) => {
            found.push(*problem);
            Overview::new(&ledger, &[])
        }
    };
    let is_running = Lock::acquire(&settings.run_dir, Duration::ZERO)
        .is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    if !is_running && overview.has(&[PodState::Pending, PodState::Waiting]) {
        let message = "Pods wait for pod-recovery, which is not running.";
        let problem =
            Problem::error(CommonCode::UnitNotRunning, "pod-recovery", message, "Start it.");
        found.push(problem.with_command("systemctl start pod-recovery"));
    }
    found.extend(overview.problems());
    Ok(Report { summary: overview.summary() + ".", items: overview.rows, problems: found })
}

async fn pods_of_this_boot(
    settings: &Settings,
    credential: &Credential,
    name: &str,
    boot: &Boot,
) -> Result<Vec<Pod>, Box<Problem>> {
    let problem = |error: api::Error| match error.code() {
        Some(404) => Box::new(api::node_not_found(name)),
        _ => Box::new(problems::api_error(&error, settings)),
    };
    if !look::reports_boot(&look::node(credential, name).await.map_err(problem)?, &boot.id) {
        return Err(Box::new(problems::boot_not_reported(name)));
    }
    look::pods_on(credential, name).await.map_err(problem)
}
