//! Writes Kubernetes events, which `kubectl describe` and `kubectl get events` show.

use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::core::v1::{self as core, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::PostParams;

use super::{Credential, Error, request};

/// A core/v1 event. The kubelet's credential may not use `events.k8s.io`.
#[derive(Clone, Copy, Debug)]
pub struct Event<'a> {
    pub component: &'a str,
    pub node: &'a str,
    pub object: &'a ObjectReference,
    /// `Normal` or `Warning`.
    pub kind: &'a str,
    pub reason: &'a str,
    pub message: &'a str,
    /// When it happened, for an event that is sent late. The same words at another time are another event.
    pub first_seen: Option<Timestamp>,
}

impl Event<'_> {
    /// Creates the event, and returns false if it already exists.
    ///
    /// Its name is a hash of its content, so neither a retry nor another node adds a duplicate.
    pub async fn write(self, credential: &Credential) -> Result<bool, Error> {
        let mut hasher = DefaultHasher::new();
        (&self.object.uid, self.reason, self.message, self.first_seen).hash(&mut hasher);
        let name = format!("{}.{:016x}", self.component, hasher.finish());
        let time = Some(Time(self.first_seen.unwrap_or_else(Timestamp::now)));
        let event = core::Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            involved_object: self.object.clone(),
            type_: Some(self.kind.into()),
            reason: Some(self.reason.into()),
            message: Some(self.message.into()),
            source: Some(EventSource {
                component: Some(self.component.into()),
                host: Some(self.node.into()),
            }),
            count: Some(1),
            first_timestamp: time.clone(),
            last_timestamp: time,
            ..core::Event::default()
        };
        let namespace = self.object.namespace.as_deref().unwrap_or("default");
        let events = Api::namespaced(credential.client().await?, namespace);
        match request(events.create(&PostParams::default(), &event)).await {
            Err(error) if error.code() == Some(409) => Ok(false),
            result => result.map(|_| true),
        }
    }
}
