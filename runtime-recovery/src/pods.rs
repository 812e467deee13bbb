//! The calls to containerd's CRI service, which knows of pods.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::try_join_all;
use proto::cri::runtime_service_client::RuntimeServiceClient;
use proto::cri::{
    Container, ContainerState, ContainerStatus, ContainerStatusRequest, ListContainersRequest,
    ListPodSandboxRequest, PodSandbox, PodSandboxState, RemoveContainerRequest,
    RemovePodSandboxRequest, StopContainerRequest, StopPodSandboxRequest,
};
use tonic::transport::Channel;

use crate::containerd::{Containerd, MESSAGE_SIZE_LIMIT, Result, call, ignoring, within};

/// A container that fails sooner than this has failed to start.
pub const START_TIME: Duration = Duration::from_secs(10);
/// The kubelet puts the pod's grace period on each container, in seconds.
const GRACE_ANNOTATION: &str = "io.kubernetes.pod.terminationGracePeriod";
const DEFAULT_GRACE_SECONDS: u32 = 30;
/// How long the runtime may take to stop a container, beyond its grace period.
const KILL_TIMEOUT: Duration = Duration::from_secs(120);

/// A pod whose sandbox runs.
#[derive(Debug)]
pub struct Pod {
    /// `NAMESPACE/NAME`.
    pub name: String,
    sandbox: String,
}

pub struct Cri(RuntimeServiceClient<Channel>);

impl Cri {
    pub fn new(containerd: &Containerd) -> Self {
        Self(
            RuntimeServiceClient::new(containerd.channel.clone())
                .max_decoding_message_size(MESSAGE_SIZE_LIMIT),
        )
    }

    /// The containers that have failed to start, but for those in `seen`, which this keeps up to date.
    pub async fn failed_starts(&self, seen: &mut BTreeSet<String>) -> Result<Vec<String>> {
        let containers = self.containers().await?.into_iter();
        let exited = containers.filter(|it| it.state() == ContainerState::ContainerExited);
        let exited: Vec<_> = exited.collect();
        let mut failed = Vec::new();
        for Container { id, metadata, .. } in exited.iter().filter(|it| !seen.contains(&it.id)) {
            let attempt = metadata.as_ref().map_or(0, |it| it.attempt);
            if self.status(id).await?.is_some_and(|status| failed_to_start(&status, attempt)) {
                failed.push(id.clone());
            }
        }
        *seen = exited.into_iter().map(|container| container.id).collect();
        Ok(failed)
    }

    /// The running pods that have one of these containers.
    ///
    /// One that has failed does not count, since the kubelet's next try gets the mended layer. One that
    /// has the exit code 0 does. It still runs, or has succeeded, and an init container may have run an empty script.
    pub async fn pods_with(&self, ids: &BTreeSet<String>) -> Result<Vec<Pod>> {
        let mut affected = BTreeSet::new();
        for container in self.containers().await?.into_iter().filter(|it| ids.contains(&it.id)) {
            if self.status(&container.id).await?.is_some_and(|status| status.exit_code == 0) {
                affected.insert(container.pod_sandbox_id);
            }
        }
        if affected.is_empty() {
            return Ok(Vec::new());
        }
        let mut sandboxes = self.sandboxes().await?;
        sandboxes
            .retain(|it| affected.contains(&it.id) && it.state() == PodSandboxState::SandboxReady);
        let pods = sandboxes.into_iter().map(|sandbox| {
            let pod = sandbox.metadata.unwrap_or_default();
            Pod { name: format!("{}/{}", pod.namespace, pod.name), sandbox: sandbox.id }
        });
        Ok(pods.collect())
    }

    /// Stops the pod's sandbox, so that the kubelet makes a new one and runs all its containers again.
    pub async fn restart(&self, pod: &Pod) -> Result<()> {
        // Stopping the sandbox would kill them with no grace period. There is a second round, because
        // the kubelet may start one container again while another is still stopping.
        for _ in 0..2 {
            let mut running = self.containers().await?;
            running.retain(|it| {
                it.pod_sandbox_id == pod.sandbox && it.state() == ContainerState::ContainerRunning
            });
            try_join_all(running.iter().map(|container| self.stop(container))).await?;
        }
        self.stop_sandbox(&pod.sandbox).await
    }

    /// Removes its containers too. The stop gives its address back.
    pub async fn remove_sandbox(&self, id: &str) -> Result<()> {
        self.stop_sandbox(id).await?;
        let request = RemovePodSandboxRequest { pod_sandbox_id: id.into() };
        call(self.0.clone().remove_pod_sandbox(request)).await.map(drop)
    }

    pub async fn remove_container(&self, id: &str) -> Result<()> {
        let request = RemoveContainerRequest { container_id: id.into() };
        call(self.0.clone().remove_container(request)).await.map(drop)
    }

    async fn stop_sandbox(&self, id: &str) -> Result<()> {
        let request = StopPodSandboxRequest { pod_sandbox_id: id.into() };
        ignoring(tonic::Code::NotFound, call(self.0.clone().stop_pod_sandbox(request)).await)
    }

    async fn stop(&self, container: &Container) -> Result<()> {
        let grace = container.annotations.get(GRACE_ANNOTATION).and_then(|it| it.parse().ok());
        let grace = grace.unwrap_or(DEFAULT_GRACE_SECONDS);
        let request =
            StopContainerRequest { container_id: container.id.clone(), timeout: grace.into() };
        let limit = Duration::from_secs(grace.into()) + KILL_TIMEOUT;
        ignoring(tonic::Code::NotFound, within(limit, self.0.clone().stop_container(request)).await)
    }

    async fn status(&self, id: &str) -> Result<Option<ContainerStatus>> {
        let request = ContainerStatusRequest { container_id: id.into() };
        match call(self.0.clone().container_status(request)).await {
            Err(error) if error.code == tonic::Code::NotFound => Ok(None),
            answer => Ok(answer?.status),
        }
    }

    pub async fn sandboxes(&self) -> Result<Vec<PodSandbox>> {
        match call(self.0.clone().list_pod_sandbox(ListPodSandboxRequest {})).await {
            Err(error) if error.code == tonic::Code::Unimplemented => Ok(Vec::new()),
            answer => Ok(answer?.items),
        }
    }

    pub async fn containers(&self) -> Result<Vec<Container>> {
        match call(self.0.clone().list_containers(ListContainersRequest { filter: None })).await {
            // A containerd whose CRI service is off has no pods.
            Err(error) if error.code == tonic::Code::Unimplemented => Ok(Vec::new()),
            answer => Ok(answer?.containers),
        }
    }
}

fn failed_to_start(status: &ContainerStatus, attempt: u32) -> bool {
    // containerd can record a quick exit before it records the start.
    let ran_for = u64::try_from(status.finished_at.saturating_sub(status.started_at)).unwrap_or(0);
    let was_brief = Duration::from_nanos(ran_for) < START_TIME;
    // 137 and 143 mean SIGKILL and SIGTERM. Once, that is a pod that is deleted. The kubelet also stops
    // a container whose postStart hook fails, and then tries again.
    let was_stopped = matches!(status.exit_code, 137 | 143) && attempt == 0;
    // After a reboot, every container that ran before it has the reason "Unknown".
    let has_failed = status.exit_code != 0 && !was_stopped && status.reason != "Unknown";
    has_failed && (status.started_at == 0 || was_brief)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_early_failure_is_a_failed_start() {
        let failed = |started: i64, finished: i64, exit_code, reason: &str| {
            let (started_at, finished_at) = (started * 1_000_000_000, finished * 1_000_000_000);
            failed_to_start(
                &ContainerStatus { started_at, finished_at, exit_code, reason: reason.into() },
                0,
            )
        };
        assert!(failed(0, 500, 128, "StartError"));
        assert!(failed(500, 501, 255, "Error"));
        assert!(failed(501, 500, 255, "Error"));
        assert!(!failed(500, 501, 0, "Completed"));
        assert!(!failed(500, 600, 1, "Error"));
        assert!(!failed(500, 501, 143, "Error") && !failed(500, 501, 137, "OOMKilled"));
        assert!(failed(500, 501, 139, "Error"));
        assert!(!failed(500, 501, 255, "Unknown"));
        assert!(failed_to_start(&ContainerStatus { exit_code: 143, ..Default::default() }, 1));
    }
}
