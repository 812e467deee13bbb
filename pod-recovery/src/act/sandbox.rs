//! Restarting a pod in place: remove its sandboxes through CRI, and the kubelet makes a new one.
//!
//! Stopping a sandbox kills its containers outright. So they are first stopped as the kubelet would
//! stop them: the `preStop` hook, then the stop signal, within the pod's grace period, sidecars last.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Context;
use common::grpc;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::LifecycleHandler;
use proto::cri::{
    Container, ExecSyncRequest, RemovePodSandboxRequest, StopContainerRequest,
    StopPodSandboxRequest,
};

use crate::look::pod::Shutdown;
use crate::look::runtime::{self, Client, Sandboxes};

/// The kubelet's own limit for a call to the runtime.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// What the kubelet leaves a container even after a hook has used up the grace period.
const LEAST_GRACE: Duration = Duration::from_secs(2);
/// The kubelet copies a container's hook into this annotation, as JSON.
const PRE_STOP: &str = "io.kubernetes.container.preStopHandler";

/// Returns the IDs of the containers that went with the sandboxes. It can be repeated after a failure.
pub async fn remove(sandboxes: Sandboxes, shutdown: Shutdown) -> anyhow::Result<BTreeSet<String>> {
    let mut client = runtime::client(&sandboxes.endpoint);
    let began = Instant::now();
    let grace_left = || shutdown.grace.saturating_sub(began.elapsed());
    // While one container stops, the kubelet may start another again in the same sandbox. So there
    // is one more round even after the grace period is used up.
    let mut is_last_round = false;
    loop {
        let (sidecars, main): (Vec<_>, Vec<_>) =
            sandboxes.running_containers().await?.into_iter().partition(|container| {
                container.metadata.as_ref().is_some_and(|it| shutdown.sidecars.contains(&it.name))
            });
        for group in [&main, &sidecars] {
            try_join_all(group.iter().map(|it| stop(client.clone(), it, grace_left))).await?;
        }
        if main.is_empty() && sidecars.is_empty() || is_last_round {
            break;
        }
        is_last_round = grace_left().is_zero();
    }
    for id in &sandboxes.ids {
        let call = client.stop_pod_sandbox(StopPodSandboxRequest { pod_sandbox_id: id.clone() });
        unless_gone(CALL_TIMEOUT, call).await.context("cannot stop its sandbox")?;
    }
    let containers = sandboxes.containers().await?;
    for id in &sandboxes.ids {
        let call =
            client.remove_pod_sandbox(RemovePodSandboxRequest { pod_sandbox_id: id.clone() });
        unless_gone(CALL_TIMEOUT, call).await.context("cannot remove its sandbox")?;
    }
    Ok(containers.into_iter().map(|container| container.id).collect())
}

async fn stop(
    mut client: Client,
    container: &Container,
    grace_left: impl Fn() -> Duration,
) -> anyhow::Result<()> {
    run_pre_stop_hook(&mut client, container, grace_left()).await;
    let grace = grace_left().max(LEAST_GRACE);
    let request =
        StopContainerRequest { container_id: container.id.clone(), timeout: seconds(grace) };
    let call = client.stop_container(request);
    unless_gone(grace.saturating_add(CALL_TIMEOUT), call).await.context("cannot stop a container")
}

/// As with the kubelet, a hook that fails does not keep the container from being stopped.
async fn run_pre_stop_hook(client: &mut Client, container: &Container, limit: Duration) {
    let hook = container.annotations.get(PRE_STOP).filter(|_| !limit.is_zero());
    let Some(hook) = hook.and_then(|json| serde_json::from_str::<LifecycleHandler>(json).ok())
    else {
        return;
    };
    if let Some(cmd) = hook.exec.and_then(|exec| exec.command) {
        let request =
            ExecSyncRequest { container_id: container.id.clone(), cmd, timeout: seconds(limit) };
        if let Err(error) = grpc::within(limit, client.exec_sync(request)).await {
            tracing::warn!("the preStop hook of the container {} failed: {error}", container.id);
        }
    } else if let Some(sleep) = hook.sleep {
        let length = Duration::from_secs(sleep.seconds.try_into().unwrap_or_default());
        tokio::time::sleep(length.min(limit)).await;
    }
}

/// Rounded up, since CRI takes whole seconds.
fn seconds(period: Duration) -> i64 {
    i64::try_from(period.as_millis().div_ceil(1000)).unwrap_or(i64::MAX)
}

/// The kubelet's garbage collection removes dead containers and sandboxes too.
async fn unless_gone<T: Default>(
    limit: Duration,
    call: impl Future<Output = tonic::Result<tonic::Response<T>>>,
) -> anyhow::Result<()> {
    let call = async {
        match call.await {
            Err(status) if status.code() == tonic::Code::NotFound => Ok(T::default().into()),
            result => result,
        }
    };
    grpc::within(limit, call).await.map(drop)
}
