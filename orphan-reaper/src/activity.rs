//! Whether anything may be using the files that we would remove.

use std::path::Path;
use std::time::Duration;

use common::{durable, grpc, mountinfo, socket, text};
use proto::cri::runtime_service_client::RuntimeServiceClient;
use proto::cri::{ListPodSandboxRequest, PodSandboxState};

use crate::cli::Settings;

/// Well inside the unit's start time-out.
const RUNTIME_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Activity {
    /// No kubelet and no pod runs.
    AtRest,
    /// Something runs, or that could not be ruled out. The text says which.
    Busy(String),
}

pub async fn observe(settings: &Settings) -> Activity {
    match find_activity(settings).await {
        Ok(None) => Activity::AtRest,
        Ok(Some(what)) => Activity::Busy(what),
        Err(error) => Activity::Busy(format!("it is unknown whether pods run ({error:#})")),
    }
}

async fn find_activity(settings: &Settings) -> anyhow::Result<Option<String>> {
    if settings.kubelet.is_running()? {
        return Ok(Some("the kubelet runs".into()));
    }
    let endpoints = settings.runtime_endpoints();
    for endpoint in &endpoints {
        if socket::is_served(endpoint)? {
            let running = running_pods(endpoint).await?;
            return Ok((running > 0)
                .then(|| format!("the runtime has {}", text::count(running, "running pod"))));
        }
    }
    // Containers outlive a stopped runtime, and so do their mounts, of which a fresh boot has none.
    let runtime_folders = endpoints.iter().map(|endpoint| durable::parent(endpoint).to_owned());
    let folders: Vec<_> = runtime_folders
        .filter(|folder| !matches!(folder.to_str(), Some("/" | "/run" | "/var/run")))
        .chain([settings.kubelet.pods()])
        .filter_map(|folder| folder.canonicalize().ok())
        .collect();
    let is_inside =
        |point: &Path| folders.iter().any(|folder| point.starts_with(folder) && point != folder);
    let mount = mountinfo::read()?.into_iter().find(|mount| is_inside(&mount.point));
    Ok(mount.map(|mount| format!("pods may be running, as {} is mounted", mount.point.display())))
}

async fn running_pods(endpoint: &Path) -> anyhow::Result<usize> {
    let mut runtime = RuntimeServiceClient::new(grpc::channel(endpoint));
    let call = runtime.list_pod_sandbox(ListPodSandboxRequest {});
    let sandboxes = grpc::within(RUNTIME_PATIENCE, call).await?.items;
    Ok(sandboxes
        .iter()
        .filter(|sandbox| sandbox.state() != PodSandboxState::SandboxNotready)
        .count())
}
