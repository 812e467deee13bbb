//! Restarts a pod in place, by removing its sandboxes through CRI. The kubelet then makes a new one.
//!
//! Stopping a sandbox kills its containers outright. So they are first stopped as the kubelet would
//! stop them: the `preStop` hook, then the stop signal, within the pod's grace period, sidecars last.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Context;
use common::{grpc, text};
use futures::future::try_join_all;
use proto::cri::{Container, RemovePodSandboxRequest, StopContainerRequest, StopPodSandboxRequest};

use super::pre_stop::{self, whole_seconds};
use crate::look::Pod;
use crate::look::runtime::{self, Client, Sandboxes};

/// The kubelet's own limit for a call to the runtime.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// The kubelet gives a container this long to stop, even if a hook has used up the grace period.
const LEAST_GRACE: Duration = Duration::from_secs(2);

/// Returns the IDs of the containers that went with the sandboxes. It can be repeated after a failure.
pub async fn remove(sandboxes: Sandboxes, pod: Pod) -> anyhow::Result<BTreeSet<String>> {
    let mut client = runtime::client(&sandboxes.endpoint);
    let began = Instant::now();
    let grace_left = || pod.grace.saturating_sub(began.elapsed());
    // While one container stops, the kubelet may start another again in the same sandbox. So there
    // is one more round even after the grace period is used up.
    let (mut is_last_round, mut ip) = (false, None);
    loop {
        let running = sandboxes.running_containers().await?;
        // The status may be from the last boot, and its address may now be another pod's.
        if running.iter().any(|it| pod.containers.contains(&it.id)) {
            ip = Some(pod.ip.as_str());
        }
        let (sidecars, main): (Vec<_>, Vec<_>) = running.into_iter().partition(|container| {
            container.metadata.as_ref().is_some_and(|it| pod.sidecars.contains(&it.name))
        });
        for group in [&main, &sidecars] {
            try_join_all(group.iter().map(|it| stop(client.clone(), it, ip, grace_left))).await?;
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
    pod_ip: Option<&str>,
    grace_left: impl Fn() -> Duration,
) -> anyhow::Result<()> {
    // As with the kubelet, a hook that fails does not keep the container from being stopped.
    if let Err(error) = pre_stop::run(&mut client, container, pod_ip, grace_left()).await {
        let error = text::printable(&format!("{error:#}"));
        tracing::warn!("the preStop hook of the container {} failed: {error}", container.id);
    }
    let grace = grace_left().max(LEAST_GRACE);
    let request =
        StopContainerRequest { container_id: container.id.clone(), timeout: whole_seconds(grace) };
    let call = client.stop_container(request);
    unless_gone(grace.saturating_add(CALL_TIMEOUT), call).await.context("cannot stop a container")
}

/// Ignores NotFound, because the kubelet's garbage collection also removes dead containers and sandboxes.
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

#[cfg(test)]
mod tests {
    use proto::cri::ContainerState;
    use serde_json::json;
    use tonic::service::Routes;

    use super::*;
    use crate::testing::runtime::{Runtime, container, serve};
    use crate::testing::{ApiServer, pod};

    fn live_sandbox(runtime: &Runtime) -> Sandboxes {
        Sandboxes { endpoint: runtime.socket.clone(), ids: vec!["live".into()] }
    }

    #[tokio::test]
    async fn only_the_pods_own_sandboxes_go_and_only_after_each_container_has_stopped_gracefully() {
        let mut db = container("db", "live", ContainerState::ContainerRunning);
        let hook = r#"{"exec":{"command":["pg_ctl","stop"]}}"#;
        db.annotations.insert("io.kubernetes.container.preStopHandler".into(), hook.into());
        let containers = vec![
            container("proxy", "live", ContainerState::ContainerRunning),
            db,
            // The kubelet starts this one while the sidecar stops.
            container("db-again", "live", ContainerState::ContainerCreated),
            container("bystander", "namesake", ContainerState::ContainerRunning),
        ];
        let folder = tempfile::tempdir().unwrap();
        let runtime = Runtime::serve(folder.path(), 600, containers);
        let endpoints = [
            folder.path().join("absent.sock"),
            serve(folder.path().join("no-cri.sock"), Routes::default()),
            runtime.socket.clone(),
        ];

        assert!(
            Sandboxes::of("ours", &endpoints[..2]).await.is_err(),
            "no answer was taken for no sandbox"
        );
        let sandboxes = Sandboxes::of("ours", &endpoints).await.unwrap();
        let mut pod = pod("ours", &[]);
        (pod.grace, pod.sidecars) = (Duration::from_secs(600), vec!["proxy".into()]);
        let removed = remove(sandboxes, pod).await.unwrap();

        assert_eq!(Vec::from_iter(removed), ["db", "db-again", "proxy"]);
        let expected = [
            "run pg_ctl stop in db",
            "stop db",
            "stop proxy",
            "stop db-again",
            "stop sandbox collected",
            "stop sandbox live",
            "remove sandbox collected",
            "remove sandbox live",
        ];
        assert_eq!(*runtime.calls.lock().unwrap(), expected);
    }

    #[tokio::test]
    async fn a_container_that_starts_again_while_another_uses_up_the_grace_period_is_still_signalled()
     {
        let containers = vec![
            container("proxy", "live", ContainerState::ContainerRunning),
            container("db-again", "live", ContainerState::ContainerCreated),
        ];
        let folder = tempfile::tempdir().unwrap();
        let runtime = Runtime::serve(folder.path(), 2, containers);

        let pod = pod("ours", &[("/spec", json!({"terminationGracePeriodSeconds": 0}))]);
        remove(live_sandbox(&runtime), pod).await.unwrap();

        let expected = ["stop proxy", "stop db-again", "stop sandbox live", "remove sandbox live"];
        assert_eq!(*runtime.calls.lock().unwrap(), expected);
    }

    #[tokio::test]
    async fn an_http_hook_is_called_unless_the_pods_address_may_be_the_last_boots() {
        let server = ApiServer::with(vec![]);
        for (id, port, expected) in [
            ("ours", json!(server.port), vec!["GET /drain?now=1 HTTP/1.1"]),
            ("ours", json!("web"), vec!["GET /drain?now=1 HTTP/1.1"]),
            ("not in the status", json!(server.port), vec![]),
        ] {
            let mut web = container(id, "live", ContainerState::ContainerRunning);
            let hook = json!({"httpGet": {"path": "drain?now=1", "port": port, "scheme": "HTTP"}});
            let ports = json!([{"name": "web", "containerPort": server.port}]);
            for (key, value) in [("preStopHandler", hook), ("ports", ports)] {
                web.annotations.insert(format!("io.kubernetes.container.{key}"), value.to_string());
            }
            let folder = tempfile::tempdir().unwrap();
            let runtime = Runtime::serve(folder.path(), 30, vec![web]);
            let mut pod = pod("ours", &[]);
            pod.ip = "127.0.0.1".into();
            remove(live_sandbox(&runtime), pod).await.unwrap();

            let requests: Vec<_> = server.requests.try_iter().map(|(line, _)| line).collect();
            assert_eq!(requests, expected, "{id} {port}");
            assert_eq!(runtime.calls.lock().unwrap()[0], format!("stop {id}"));
        }
    }
}
