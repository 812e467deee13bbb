//! Restarting one pod.

use common::api::{self, Credential};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DeleteParams, EvictParams, Preconditions};

use crate::decide::Method;
use crate::look::PodFacts;

/// Asks for the pod's end, with its own grace period. Returns false if it had already gone.
pub async fn restart(
    credential: &Credential,
    pod: &PodFacts,
    method: Method,
) -> Result<bool, api::Error> {
    let pods = Api::<Pod>::namespaced(credential.client().await?, &pod.name.namespace);
    // A StatefulSet's replacement has the same name.
    let this_pod = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
    let options = DeleteParams::default().preconditions(this_pod);
    let result = match method {
        Method::Delete => api::request(pods.delete(&pod.name.name, &options)).await.map(drop),
        Method::Evict => {
            let eviction = EvictParams { delete_options: Some(options), ..EvictParams::default() };
            api::request(pods.evict(&pod.name.name, &eviction)).await.map(drop)
        }
    };
    match result {
        Err(error) if matches!(error.code(), Some(404 | 409)) => Ok(false),
        result => result.map(|()| true),
    }
}
