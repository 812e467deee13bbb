//! Removes what the daemons wrote on the Node. A condition that stayed would look like a dead daemon's.

use std::path::Path;

use common::api::{self, Credential};
use common::problem::Problem;
use common::report::Reporter;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::distribution::kubelet_kubeconfig;
use super::steps::{StepResult, Steps};
use crate::cli::Distribution;
use crate::code::Code;
use crate::host::Host;
use crate::{daemon, settings};

const LAST_BOOT_ANNOTATION: &str = "relight.dev/last-boot";

/// It uses the kubelet's credential, which may change its own Node, so that it works on a worker too.
pub fn clear(host: &Host, steps: &mut Steps) -> anyhow::Result<()> {
    let node = settings::node_name(host, daemon::POD_RECOVERY)?;
    let object = format!("node/{node}");
    let distribution = Distribution::recognise(host).unwrap_or(Distribution::Kubeadm);
    let kubeconfig = kubelet_kubeconfig(host, distribution)?;
    if !kubeconfig.exists() {
        let detail = format!("there is no {} to reach a cluster with", kubeconfig.display());
        steps.note(&object, StepResult::Skipped, &detail);
        return Ok(());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let detail = "remove Relight's conditions and annotation";
    if let Err(error) =
        steps.change(&object, detail, || runtime.block_on(patch(&kubeconfig, &node)))
    {
        let problem = Problem::error(
            Code::NodeConditionsLeft,
            object,
            format!("Relight's conditions are still on the Node ({error}), and will look stale."),
            "Try again when the API server answers.",
        );
        steps.problems.push(problem.with_command("relight setup --undo"));
    }
    Ok(())
}

async fn patch(kubeconfig: &Path, node: &str) -> Result<(), api::Error> {
    let client = Credential::new(&Reporter::default(), kubeconfig).client().await?;
    // It names every daemon, since one whose package has gone already may have left a condition.
    let conditions =
        daemon::ALL.map(|name| json!({"type": api::condition_type(name), "$patch": "delete"}));
    let patch = Patch::Strategic(json!({
        "metadata": {"annotations": {LAST_BOOT_ANNOTATION: null}},
        "status": {"conditions": conditions},
    }));
    let nodes = Api::<Node>::all(client);
    match api::request(nodes.patch_status(node, &PatchParams::default(), &patch)).await {
        // A Node that has been deleted has no conditions.
        Err(error) if error.code() != Some(404) => Err(error),
        _ => Ok(()),
    }
}
