//! The `setup` verb, which applies the cluster's objects and writes a credential that is confined to
//! one node.

mod kubeconfig;

use std::time::Duration;

use anyhow::{Context as _, bail};
use common::api::{self, Credential};
use common::program::Context;
use common::report::{self, Outcome};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::runtime::wait::await_condition;
use kube::{Api, Client, ResourceExt};

use crate::cli::Setup;
use crate::names::NAMESPACE;

const TOKEN_TIMEOUT: Duration = Duration::from_secs(30);

/// The order matters: the credential must not exist before the policies that confine it.
fn manifests(node: &str) -> String {
    // A node name is letters, digits, dots and dashes, so it stays text in YAML.
    let own = include_str!("node.yaml").replace("NODE", node);
    [include_str!("cluster.yaml"), include_str!("policies.yaml"), &own].join("---\n")
}

pub async fn setup(context: &Context, node: &str, options: &Setup) -> anyhow::Result<Outcome> {
    if options.dry_run {
        report::print(&manifests(node))?;
        return Ok(Outcome::Fine);
    }
    kubeconfig::check_replaceable(&options.node_kubeconfig, node)?;
    let admin = Credential::new(&context.reporter, &options.kubeconfig);
    let client = admin.client().await;
    let client = client.context("setup needs an administrator's kubeconfig in --kubeconfig")?;

    let mut confined = true;
    for mut object in serde_saphyr::from_multiple::<DynamicObject>(&manifests(node))? {
        let kind =
            GroupVersionKind::try_from(object.types.as_ref().context("a manifest has no kind")?)?;
        let name = format!("{}/{}", kind.kind.to_lowercase(), object.name_any());
        if !confined {
            remove_node_status_rule(&mut object);
        }
        let is_policy = kind.group == "admissionregistration.k8s.io";
        match apply(&client, &kind, &object).await {
            Err(error) if is_policy && error.code() == Some(404) => confined = false,
            result => {
                let context =
                    || format!("cannot apply {name} with {}", options.kubeconfig.display());
                report::print(&format!("{name} {}\n", result.with_context(context)?))?;
            }
        }
    }
    let (token, path) = (token(&client, node).await?, &options.node_kubeconfig);
    kubeconfig::write(path, node, &admin.config().await?, options.server.as_deref(), &token)?;
    report::print(&format!("wrote the credential of node {node} to {}\n", path.display()))?;

    if !confined {
        tracing::warn!(
            "this cluster has no admission policies, so the credential can change any PV or claim, \
             and is not allowed to set a Node condition; run setup again once it has Kubernetes 1.30"
        );
    }
    if api::request(Api::<Node>::all(client).get_opt(node)).await.is_ok_and(|found| found.is_none())
    {
        tracing::warn!(
            "there is no Node {node} yet; if it has joined under another name, set --node-name"
        );
    }
    Ok(Outcome::Fine)
}

/// Without its admission policy, that rule would let the credential change its Node's labels too.
fn remove_node_status_rule(object: &mut DynamicObject) {
    if let Some(rules) = object.data.get_mut("rules").and_then(|rules| rules.as_array_mut()) {
        rules.retain(|rule| rule.pointer("/resources/0").is_none_or(|it| it != "nodes/status"));
    }
}

async fn apply(
    client: &Client,
    kind: &GroupVersionKind,
    object: &DynamicObject,
) -> Result<&'static str, api::Error> {
    let (resource, name) = (ApiResource::from_gvk(kind), object.name_any());
    let objects: Api<DynamicObject> = match object.namespace() {
        Some(namespace) => Api::namespaced_with(client.clone(), &namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    };
    let before = api::request(objects.get_opt(&name)).await?;
    // An administrator may have recreated the class with Retain, and `setup` must not undo that.
    if before.is_some() && kind.kind == "StorageClass" {
        return Ok("unchanged");
    }
    let options = PatchParams::apply("relight-setup").force();
    let after = api::request(objects.patch(&name, &options, &Patch::Apply(object))).await?;
    let Some(before) = before else { return Ok("created") };
    let is_same = match before.data.get("spec") {
        Some(spec) => after.data.get("spec") == Some(spec),
        None => before.data == after.data,
    };
    Ok(if is_same { "unchanged" } else { "configured" })
}

async fn token(client: &Client, node: &str) -> anyhow::Result<String> {
    let token_in =
        |secret: &Secret| String::from_utf8(secret.data.as_ref()?.get("token")?.0.clone()).ok();
    let name = format!("csi-node-{node}");
    let has_token = |secret: Option<&Secret>| secret.and_then(token_in).is_some();
    let filled = await_condition(Api::namespaced(client.clone(), NAMESPACE), &name, has_token);
    let Ok(secret) = tokio::time::timeout(TOKEN_TIMEOUT, filled).await else {
        bail!(
            "the Secret {NAMESPACE}/{name} got no token; check that the controller manager runs, and try again"
        );
    };
    secret?.as_ref().and_then(token_in).context("the token has gone again")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manifests_parse_whatever_the_node_is_called() {
        for node in ["true", "1.5", "edge-1.example.com"] {
            let objects = serde_saphyr::from_multiple::<DynamicObject>(&manifests(node)).unwrap();
            assert_eq!(
                objects.last().unwrap().data["subjects"][0]["name"],
                format!("csi-node-{node}")
            );
            assert_eq!(objects[objects.len() - 2].data["rules"][0]["resourceNames"][0], node);
        }
    }

    #[test]
    fn a_cluster_without_admission_policies_grants_no_right_to_the_nodes_status() {
        let mut objects = serde_saphyr::from_multiple::<DynamicObject>(&manifests("a")).unwrap();
        let rules = |objects: &[DynamicObject]| -> String {
            objects.iter().map(|object| object.data["rules"].to_string()).collect()
        };
        assert!(rules(&objects).contains("nodes/status"));
        objects.iter_mut().for_each(remove_node_status_rule);
        assert!(!rules(&objects).contains("nodes/status") && rules(&objects).contains("nodes"));
    }
}
