//! `status`: what was done in this boot, and what remains.

use std::io::ErrorKind;
use std::time::Duration;

use common::api;
use common::disk::{self, lock::Lock};
use common::problem::{CommonCode, Problem};
use common::program::Context;
use common::report::Report;
use k8s_openapi::api::core::v1::Node;

use crate::boots::history::History;
use crate::cli::Settings;
use crate::decide::{Clock, Inputs, boot_pass, deletions};
use crate::ledger::store::Store;
use crate::look::cluster::Cluster;
use crate::look::runtime::Sandboxes;
use crate::look::{self, Pod, ThisNode, disk_pressure};
use crate::report::problems;
use crate::report::rows::{Overview, PodRow, PodState};
use crate::{dismiss, reconcile, rules};

pub async fn report(context: &Context, settings: Settings) -> anyhow::Result<Report<PodRow>> {
    let rules = &rules::sources::load(context, &settings)?;
    let (kubeconfig, mut found) = (&settings.api.kubeconfig, rules.warnings.clone());
    if !kubeconfig.try_exists()? {
        found.push(problems::api_error(&api::Error::NoCredential(kubeconfig.clone()), &settings));
        let summary = format!("No pods are watched: {} does not exist.", kubeconfig.display());
        return Ok(Report { summary, items: Vec::new(), problems: found });
    }
    // No pod has an empty UID, so this only checks that the runtime answers.
    let endpoints = settings.runtime.candidates();
    if let Err(error) = Sandboxes::of("", &endpoints).await {
        let socket = endpoints.first().cloned().unwrap_or_default();
        found.push(Problem::runtime_unreachable(socket.display(), format!("{error:#}")));
    }
    let node = &ThisNode::new(context, settings)?;
    let ThisNode { name, boot, settings, .. } = node;
    let folder = disk::state_folder();
    let history = History::read(&folder).unwrap_or_default();
    let mut ledger = Store::open(&settings.run_dir, &folder, boot, history.last_boot_id())?.ledger;
    dismiss::apply(&settings.run_dir, &mut ledger);

    let overview = match as_of_this_boot(node).await {
        Ok((object, pods)) => {
            let has_disk_pressure = disk_pressure::is_on(&object);
            found.extend(has_disk_pressure.then(|| problems::disk_pressure(name)));
            let (pods, clock) = (&Vec::from_iter(&pods), Clock::at(boot.uptime));
            if ledger.wants_boot_pass && ledger.pass.is_none() {
                let dead = look::dead_containers(pods);
                ledger.pass = Some(boot_pass::begin(&ledger, pods, dead, clock.now));
            }
            let mut cluster = Cluster::new(settings.other_nodes);
            cluster.refresh(node, &deletions::owners_to_look_up(&ledger, pods)).await;
            let inputs =
                Inputs { rules, pods, deadline: settings.deadline, clock, has_disk_pressure };
            let (decisions, _) = reconcile::evaluate(&mut ledger, inputs, &cluster);
            Overview::new(name, &ledger, pods, &decisions)
        }
        Err(problem) => {
            found.push(*problem);
            Overview::new(name, &ledger, &[], &[])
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

async fn as_of_this_boot(node: &ThisNode) -> Result<(Node, Vec<Pod>), Box<Problem>> {
    let problem = |error: api::Error| match error.code() {
        Some(404) => Box::new(api::node_not_found(&node.name)),
        _ => Box::new(problems::api_error(&error, &node.settings)),
    };
    let object = node.get().await.map_err(problem)?;
    if !node.is_boot_reported(&object) {
        return Err(Box::new(problems::boot_not_reported(&node.name)));
    }
    Ok((object, node.pods().await.map_err(problem)?))
}
