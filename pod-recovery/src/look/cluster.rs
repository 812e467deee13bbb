//! Looks beyond this node for the replacements of deleted pods.
//!
//! The API server refuses most of these requests to the kubelet's credential. A request that fails
//! leaves its answer unknown.

use std::collections::{BTreeMap, BTreeSet};

use common::api::pods::{self, Among};
use common::{api, systemd};
use k8s_openapi::api::core::v1::{Endpoints, Node};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client};

use super::{Owner, Pod, ThisNode};

#[derive(Debug, Default)]
pub struct Cluster {
    /// True only if another node has been seen, or `--other-nodes` is set.
    pub has_other_nodes: bool,
    /// The pods on all nodes of each owner that could be looked up, by the owner's UID.
    pub pods: BTreeMap<String, Vec<Pod>>,
    /// The UIDs of owners that no longer exist.
    pub deleted_owners: BTreeSet<String>,
}

impl Cluster {
    pub fn new(has_other_nodes: bool) -> Self {
        Self { has_other_nodes, ..Self::default() }
    }

    /// Asks about `owners`, each with its namespace, and forgets all others.
    pub async fn refresh(&mut self, node: &ThisNode, owners: &[(&str, &Owner)]) {
        self.pods.retain(|uid, _| owners.iter().any(|(_, owner)| owner.uid == *uid));
        self.deleted_owners.clear();
        if owners.is_empty() {
            return;
        }
        let Ok(client) = node.credential.client().await else { return };
        self.has_other_nodes = self.has_other_nodes || sees_other_nodes(&client, &node.name).await;
        for (namespace, owner) in owners {
            systemd::alive();
            let is_own = |pod: &Pod| pod.belongs_to(&owner.uid);
            match pods::list(&client, Among::Namespace(namespace), is_own).await {
                Ok(found) => _ = self.pods.insert(owner.uid.clone(), found),
                Err(error) => tracing::debug!("cannot look for replacements elsewhere: {error}"),
            }
            if is_deleted(&client, namespace, owner).await {
                self.deleted_owners.insert(owner.uid.clone());
            }
        }
    }
}

/// Since Kubernetes 1.32 a kubelet may not list Nodes. It may still read where the cluster's DNS runs.
async fn sees_other_nodes(client: &Client, node: &str) -> bool {
    let (nodes, two) = (Api::<Node>::all(client.clone()), ListParams::default().limit(2));
    if let Ok(listed) = api::request(nodes.list_metadata(&two)).await {
        return listed.items.len() > 1;
    }
    let endpoints = Api::<Endpoints>::namespaced(client.clone(), "kube-system");
    let dns = api::request(endpoints.get("kube-dns")).await.ok();
    let subsets = dns.and_then(|dns| dns.subsets).into_iter().flatten();
    let mut addresses = subsets.flat_map(|subset| subset.addresses.into_iter().flatten());
    addresses.any(|address| address.node_name.is_some_and(|name| name != node))
}

async fn is_deleted(client: &Client, namespace: &str, owner: &Owner) -> bool {
    let group = match owner.kind.as_str() {
        "DaemonSet" | "ReplicaSet" | "StatefulSet" => "apps",
        "ReplicationController" => "",
        _ => return false,
    };
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", &owner.kind));
    let owners = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
    let found = api::request(owners.get_metadata_opt(&owner.name)).await;
    found.is_ok_and(|found| found.is_none_or(|it| it.metadata.uid.as_ref() != Some(&owner.uid)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::ApiServer;

    async fn look(objects: Vec<(&'static str, Value)>) -> Cluster {
        let owner = Owner { kind: "DaemonSet".into(), name: "agent".into(), uid: "u".into() };
        let (server, mut cluster) = (ApiServer::with(objects), Cluster::default());
        cluster.refresh(&server.node(), &[("shop", &owner)]).await;
        cluster
    }

    #[tokio::test]
    async fn other_nodes_are_known_from_the_list_of_nodes_or_from_the_dns_endpoints() {
        let nodes = |count| {
            (
                "/api/v1/nodes",
                json!({"metadata": {}, "items": vec![json!({"metadata": {}}); count]}),
            )
        };
        let dns = |node| {
            let endpoints =
                json!({"subsets": [{"addresses": [{"ip": "10.0.0.1", "nodeName": node}]}]});
            ("/api/v1/namespaces/kube-system/endpoints/kube-dns", endpoints)
        };
        for (object, expected) in
            [(nodes(1), false), (nodes(2), true), (dns("n"), false), (dns("other"), true)]
        {
            assert_eq!(look(vec![object.clone()]).await.has_other_nodes, expected, "{object:?}");
        }
    }

    #[tokio::test]
    async fn an_owner_is_deleted_only_if_the_api_server_says_so() {
        for (answer, expected) in [
            (json!({"status": "Failure", "reason": "NotFound", "code": 404}), true),
            (json!({"metadata": {"uid": "made again"}}), true),
            (json!({"metadata": {"uid": "u"}}), false),
            (json!({"status": "Failure", "reason": "Forbidden", "code": 403}), false),
        ] {
            let path = "/apis/apps/v1/namespaces/shop/daemonsets/agent";
            let cluster = look(vec![(path, answer.clone())]).await;
            assert_eq!(cluster.deleted_owners.contains("u"), expected, "{answer}");
        }
    }
}
