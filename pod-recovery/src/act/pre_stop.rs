//! Runs a container's `preStop` hook. CRI has no call for that, since it is normally the kubelet's job.

use std::future::poll_fn;
use std::net::Ipv6Addr;
use std::pin::Pin;
use std::time::Duration;

use anyhow::Context;
use common::grpc;
use hyper::body::Body as _;
use k8s_openapi::api::core::v1::{ContainerPort, HTTPGetAction, LifecycleHandler};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::client::Body;
use proto::cri::{Container, ExecSyncRequest};
use serde::de::DeserializeOwned;

use crate::look::runtime::Client;

/// Runs the hook, if there is one, for at most `limit`.
pub async fn run(
    client: &mut Client,
    container: &Container,
    pod_ip: Option<&str>,
    limit: Duration,
) -> anyhow::Result<()> {
    let hook = annotation::<LifecycleHandler>(container, "preStopHandler");
    let Some(hook) = hook.filter(|_| !limit.is_zero()) else { return Ok(()) };
    if let Some(cmd) = hook.exec.and_then(|exec| exec.command) {
        let (container_id, timeout) = (container.id.clone(), whole_seconds(limit));
        grpc::within(limit, client.exec_sync(ExecSyncRequest { container_id, cmd, timeout }))
            .await?;
    } else if let Some(get) = hook.http_get {
        tokio::time::timeout(limit, http_get(get, container, pod_ip)).await??;
    } else if let Some(sleep) = hook.sleep {
        let length = Duration::from_secs(sleep.seconds.try_into().unwrap_or_default());
        tokio::time::sleep(length.min(limit)).await;
    }
    Ok(())
}

/// Like the kubelet, it checks no certificate, and takes any answer as success. It sends no credential.
async fn http_get(
    get: HTTPGetAction,
    container: &Container,
    pod_ip: Option<&str>,
) -> anyhow::Result<()> {
    let host = get.host.as_deref().or(pod_ip).filter(|host| !host.is_empty());
    let host = host.context("the pod's address is not known yet")?;
    let host = if host.parse::<Ipv6Addr>().is_ok() { format!("[{host}]") } else { host.into() };
    let port = match get.port {
        IntOrString::Int(port) => port,
        IntOrString::String(name) => {
            let ports = annotation::<Vec<ContainerPort>>(container, "ports").unwrap_or_default();
            let named = ports.iter().find(|port| port.name.as_ref() == Some(&name));
            named.with_context(|| format!("it has no port {name}"))?.container_port
        }
    };
    let scheme = if get.scheme.as_deref() == Some("HTTPS") { "https" } else { "http" };
    let mut config = kube::Config::new(format!("{scheme}://{host}:{port}").parse()?);
    config.accept_invalid_certs = true;
    config.root_cert = Some(Vec::new());
    config.default_retry = false;

    let path = format!("/{}", get.path.unwrap_or_default().trim_start_matches('/'));
    let headers = get.http_headers.into_iter().flatten();
    let request = headers.fold(hyper::Request::get(path), |all, it| all.header(it.name, it.value));
    let answer = kube::Client::try_from(config)?.send(request.body(Body::empty())?).await?;
    // A server may send its status line first, and end the body when it has drained.
    let mut body = answer.into_body();
    while let Some(Ok(_)) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await {}
    Ok(())
}

/// The kubelet copies parts of a container's spec into its annotations, as JSON.
fn annotation<T: DeserializeOwned>(container: &Container, name: &str) -> Option<T> {
    serde_json::from_str(container.annotations.get(&format!("io.kubernetes.container.{name}"))?)
        .ok()
}

/// CRI takes whole seconds, so this rounds up.
pub fn whole_seconds(period: Duration) -> i64 {
    i64::try_from(period.as_millis().div_ceil(1000)).unwrap_or(i64::MAX)
}
