//! The parts of `setup` that concern csi-plugin: its credential, its pool, and the pods that need it.

use std::path::{Path, PathBuf};

use common::problem::{CommonCode, Problem, Severity};
use common::text::{self, shell_word};
use kube::config::Kubeconfig;
use serde::Deserialize;

use super::distribution::kubelet_kubeconfig;
use super::steps::{StepResult, Steps};
use crate::cli::Distribution;
use crate::code::Code;
use crate::daemon::{self, CSI_PLUGIN, Status};
use crate::host::Host;
use crate::settings::{self, SHARED};

/// csi-plugin's defaults, which are part of its public interface.
const DEFAULT_CREDENTIAL: &str = "/etc/relight/csi-plugin.kubeconfig";
const DEFAULT_POOL: &str = "/var/lib/relight/volumes";

const CREDENTIAL_STEP: &str = "credential";

/// An item of `csi-plugin status`.
#[derive(Debug, Deserialize)]
struct Volume {
    volume: String,
    namespace: Option<String>,
    claim: Option<String>,
    mounts: Vec<String>,
}

/// Runs `csi-plugin setup`, even if the node has a credential: an upgrade may need new permissions.
pub fn make_credential(
    host: &Host,
    distribution: Distribution,
    chosen: Option<PathBuf>,
    steps: &mut Steps,
) -> anyhow::Result<()> {
    let configured = settings::value(host, &[CSI_PLUGIN, SHARED], "RELIGHT_ADMIN_KUBECONFIG")?;
    let usual = host.path(configured.as_deref().unwrap_or(distribution.admin_kubeconfig()));
    if let Some(admin) = chosen.or(usual.exists().then_some(usual)) {
        let command = [CSI_PLUGIN, "setup", "--kubeconfig", &admin.to_string_lossy()];
        steps.run(host, CREDENTIAL_STEP, &command, "claims may not be provisioned");
        return Ok(());
    }
    // In the shared file this key names the kubelet's kubeconfig, which csi-plugin does not use.
    let credential = settings::value(host, &[CSI_PLUGIN], "RELIGHT_KUBECONFIG")?;
    let credential = credential.as_deref().unwrap_or(DEFAULT_CREDENTIAL);
    if host.path(credential).exists() && !is_credential_refused(host) {
        let detail =
            format!("{credential} exists, and there is no administrator's kubeconfig here");
        steps.note(CREDENTIAL_STEP, StepResult::Unchanged, &detail);
    } else {
        steps.note(CREDENTIAL_STEP, StepResult::Skipped, "there is no administrator's kubeconfig");
        steps.problems.push(instructions_for_a_worker(host, distribution, credential)?);
    }
    Ok(())
}

/// Whether the credential has been revoked, or lacks a permission that this release needs.
fn is_credential_refused(host: &Host) -> bool {
    use CommonCode::{ApiRequestRefused, CredentialInvalid, NodeReportRefused};
    let is_refusal = |problem: &Problem| {
        [ApiRequestRefused, CredentialInvalid, NodeReportRefused].iter().any(|it| problem.is(*it))
    };
    daemon::query::<Status>(host, CSI_PLUGIN, "status")
        .is_ok_and(|status| status.problems.iter().any(is_refusal))
}

fn instructions_for_a_worker(
    host: &Host,
    distribution: Distribution,
    credential: &str,
) -> anyhow::Result<Problem> {
    // The administrator's address is often on loopback. The kubelet's is one that this node can reach.
    let kubelet =
        Kubeconfig::read_from(kubelet_kubeconfig(host, distribution)?).unwrap_or_default();
    let server = kubelet.clusters.into_iter().find_map(|named| named.cluster?.server);
    let server = shell_word(server.as_deref().unwrap_or("https://API-SERVER:6443"));
    let node = settings::node_name(host, CSI_PLUGIN)?;
    let [name, file, target] =
        [node.clone(), format!("{node}.kubeconfig"), format!("root@{node}:{credential}")]
            .map(shell_word);
    let admin = distribution.admin_kubeconfig();
    let problem = Problem::error(
        Code::AdminKubeconfigMissing,
        node,
        format!("This node has no {admin}, so csi-plugin cannot get the credential that it needs."),
        "Run this as root on a control-plane node that has csi-plugin. Nothing more is needed here.",
    );
    Ok(problem.with_command(format!(
        "csi-plugin setup --kubeconfig {admin} --node-name {name} --node-kubeconfig {file} \
         --server {server} && scp -p {file} {target} && rm {file}"
    )))
}

/// Where the volumes lie and how much room they have, in the words of the running csi-plugin.
pub fn describe_pool(host: &Host, steps: &mut Steps) -> String {
    match daemon::query::<Status>(host, CSI_PLUGIN, "status") {
        Ok(status) => {
            // Its other problems may only mean that it has just started.
            let is_lasting =
                |it: &Problem| it.code.starts_with("Pool") || it.is(CommonCode::DryRun);
            steps.problems.extend(status.problems.into_iter().filter(is_lasting));
            status.summary
        }
        Err(failure) => {
            steps.problems.push(failure.problem(CSI_PLUGIN, "the room for volumes is unknown"));
            String::new()
        }
    }
}

/// The same before csi-plugin has started, when there may be no pool to ask it about.
pub fn describe_planned_pool(host: &Host) -> anyhow::Result<String> {
    let pool = settings::value(host, &[CSI_PLUGIN, SHARED], "RELIGHT_POOL")?;
    let pool = pool.as_deref().unwrap_or(DEFAULT_POOL);
    let disk = Path::new(pool).ancestors().find_map(|it| rustix::fs::statvfs(host.path(it)).ok());
    let free = text::size(disk.map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize)));
    Ok(format!(
        "Volumes would lie in {pool}, which has {free} free before csi-plugin takes off its reserve."
    ))
}

/// What stopping csi-plugin would do to this node's volumes. An error means that it must not stop.
pub fn effects_of_stopping(host: &Host, is_forced: bool) -> Vec<Problem> {
    const FORCE: &str = "To stop csi-plugin all the same, add --force.";
    let mut problems = Vec::new();
    match daemon::query::<Status<Volume>>(host, CSI_PLUGIN, "status") {
        Ok(Status { items, .. }) => {
            for volume in items.iter().filter(|volume| !volume.mounts.is_empty()) {
                let claim = volume.namespace.as_ref().zip(volume.claim.as_ref());
                problems.push(Problem::error(
                    Code::VolumesInUse,
                    claim.map_or(volume.volume.clone(), |(space, name)| format!("{space}/{name}")),
                    "A pod uses this volume. Without csi-plugin it keeps running, but it can neither \
                     end nor start again.",
                    if is_forced {
                        "Run `relight setup` before the pod has to do either.".into()
                    } else {
                        format!("Delete the pod, or scale its owner to 0. {FORCE}")
                    },
                ));
            }
            if !items.is_empty() && (is_forced || problems.is_empty()) {
                problems.push(volumes_kept(items.len()));
            }
        }
        Err(failure) => {
            let mut problem = failure.problem(CSI_PLUGIN, "pods may still use its volumes");
            problem.remedy += &format!(" {FORCE}");
            problems.push(problem);
        }
    }
    if is_forced {
        problems.iter_mut().for_each(|problem| problem.severity = Severity::Warning);
    }
    problems
}

fn volumes_kept(count: usize) -> Problem {
    Problem::warning(
        Code::VolumesKept,
        CSI_PLUGIN,
        format!(
            "The pool keeps {}. While csi-plugin is off, no pod can mount one, and a PV with policy \
             Delete cannot be deleted.",
            text::count(count, "volume")
        ),
        "To use or delete them, run `relight setup` again.",
    )
}
