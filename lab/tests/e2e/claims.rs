//! csi-plugin, as the owner of a claim meets it.

use anyhow::{Context, Result, ensure};
use relight_lab::manifests::{claim, class, mounting, pod, unprivileged, with};
use relight_lab::{NODE, Namespace, wait};
use serde_json::{Value, json};

crate::runner::tests! {
    OnNode: a_claim_gets_a_volume_with_a_real_limit_that_goes_with_it;
}

pub const POOL: &str = "/var/lib/relight/volumes";

pub fn volume_of(namespace: &Namespace<'_>, claim: &str) -> Result<String> {
    Ok(namespace.get(&format!("pvc/{claim}"))?["spec"]["volumeName"]
        .as_str()
        .context("the claim is not bound")?
        .into())
}

fn a_claim_gets_a_volume_with_a_real_limit_that_goes_with_it(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&[claim("data", "32Mi"), mounting(pod("app"), "data")])?;
    namespace.await_ready(1)?;
    let id = volume_of(namespace, "data")?;
    let rule = &lab.get(&format!("pv/{id}"))?["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
        [0]["matchExpressions"][0];
    ensure!(
        *rule == json!({"key": "topology.relight.dev/node", "operator": "In", "values": [NODE]})
    );

    let said = namespace.exec(
        "app",
        "echo kept >/data/file; ! dd if=/dev/zero of=/data/fill bs=1M count=40 2>&1",
    )?;
    ensure!(said.contains("No space left"), "{said}");
    ensure!(namespace.exec("app", "rm /data/fill; cat /data/file")? == "kept");

    let status: Value = serde_json::from_str(&lab.sh("csi-plugin status -o json")?)?;
    let item = &status["items"][0];
    let expected = json!([id, namespace.name, "data", "image", 32 << 20, true]);
    ensure!(
        json!(
            ["volume", "namespace", "claim", "backend", "sizeBytes", "hasPv"]
                .map(|field| &item[field])
        ) == expected,
        "{item}"
    );
    ensure!(item["usedBytes"].is_u64() && item["mounts"][0].is_string(), "{item}");

    namespace.clear()?;
    lab.sh(&format!("test -z \"$(find {POOL} -mindepth 2; losetup -a | grep {id})\"")).map(drop)
}
