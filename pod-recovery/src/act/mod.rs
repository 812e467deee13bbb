//! The only changes that we make: a pod's deletion, the removal of its [`sandbox`], and events.

pub mod sandbox;
#[cfg(test)]
mod tests;

use common::api::{self, Credential, Event};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::{DeleteParams, EvictParams, PostParams, Preconditions};
use kube::core::Request;
use kube::{Resource, ResourceExt};
use serde::de::IgnoredAny;

use crate::look::pod::{Pod, PodName};

/// Asks for the pod's end, with its own grace period.
///
/// A pod that may be serving is evicted, so that its disruption budget holds. Any other is deleted,
/// on the condition that nothing about it has changed since we judged it.
pub async fn delete(credential: &Credential, pod: &Pod) -> Result<(), api::Error> {
    request_deletion(credential, pod, false).await
}

/// Asks whether the disruption budget of a Ready pod would allow its eviction. It changes nothing.
pub async fn try_eviction(credential: &Credential, pod: &Pod) -> Result<(), api::Error> {
    request_deletion(credential, pod, true).await
}

async fn request_deletion(
    credential: &Credential,
    pod: &Pod,
    dry_run: bool,
) -> Result<(), api::Error> {
    let client = credential.client().await?;
    let pods = Request::new(Pod::url_path(&(), Some(&pod.name.namespace)));
    // A StatefulSet's replacement has the same name.
    let this_pod = Preconditions {
        uid: Some(pod.uid.clone()),
        resource_version: pod.resource_version().filter(|_| !pod.ready),
    };
    let options = DeleteParams { dry_run, ..DeleteParams::default() }.preconditions(this_pod);
    let request = if pod.ready {
        let post_options = PostParams { dry_run, ..PostParams::default() };
        pods.evict(&pod.name.name, &EvictParams { delete_options: Some(options), post_options })
    } else {
        pods.delete(&pod.name.name, &options)
    };
    let request = request.map_err(kube::Error::BuildRequest)?;
    api::request(client.request::<IgnoredAny>(request)).await.map(drop)
}

/// Writes an event on a pod, which may have gone. `kind` is `Normal` or `Warning`.
pub async fn announce(
    credential: &Credential,
    node: &str,
    (pod, uid): (&PodName, &str),
    (kind, reason): (&str, &str),
    message: &str,
) -> Result<(), api::Error> {
    let object = &ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Pod".into()),
        namespace: Some(pod.namespace.clone()),
        name: Some(pod.name.clone()),
        uid: Some(uid.into()),
        ..ObjectReference::default()
    };
    Event { component: "pod-recovery", node, object, kind, reason, message, first_seen: None }
        .write(credential)
        .await
        .map(drop)
}
