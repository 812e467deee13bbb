//! Deletes and evicts pods through the API server.

use common::api::{self, Credential};
use kube::api::{DeleteParams, EvictParams, PostParams, Preconditions};
use kube::core::Request;
use kube::{Resource, ResourceExt};
use serde::de::IgnoredAny;

use crate::look::Pod;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Real,
    /// Nothing changes. The answer tells whether a Ready pod's disruption budget allows its eviction.
    DryRun,
}

/// Deletes the pod, with its own grace period.
///
/// A pod that may be serving is evicted, so that its disruption budget holds. Any other is deleted,
/// on the condition that nothing about it has changed since the decision.
pub async fn delete(credential: &Credential, pod: &Pod, mode: Mode) -> Result<(), api::Error> {
    let dry_run = mode == Mode::DryRun;
    let client = credential.client().await?;
    let pods = Request::new(Pod::url_path(&(), Some(&pod.name.namespace)));
    // The UID is needed because a StatefulSet's replacement has the same name.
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Mode;
    use crate::testing::{ApiServer, pod};

    #[tokio::test]
    async fn a_ready_pod_is_evicted_and_another_is_deleted_only_if_it_has_not_changed() {
        let server = ApiServer::with(vec![]);
        let unready = pod("a", &[("/status/conditions", json!([]))]);
        assert!(super::delete(&server.credential, &unready, Mode::Real).await.is_err());
        let (line, body) = server.requests.recv().unwrap();
        assert!(line.starts_with("DELETE /api/v1/namespaces/openstack/pods/a"), "{line}");
        assert_eq!(body, json!({"preconditions": {"uid": "a", "resourceVersion": "7"}}));

        assert!(super::delete(&server.credential, &pod("a", &[]), Mode::Real).await.is_err());
        let (line, body) = server.requests.recv().unwrap();
        assert!(line.contains("/pods/a/eviction") && !line.contains("dryRun"), "{line}");
        assert_eq!(body["deleteOptions"], json!({"preconditions": {"uid": "a"}}));

        assert!(super::delete(&server.credential, &pod("a", &[]), Mode::DryRun).await.is_err());
        let (line, body) = server.requests.recv().unwrap();
        assert!(line.contains("/pods/a/eviction") && line.contains("dryRun=All"), "{line}");
        assert_eq!(body["deleteOptions"]["dryRun"], json!(["All"]));
    }
}
