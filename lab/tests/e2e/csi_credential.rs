//! `csi-plugin setup`, and what a node's credential can do.

use anyhow::{Result, ensure};
use relight_lab::manifests::{claim, mounting, pod, with};
use relight_lab::{NODE, Namespace, wait};
use serde_json::{Value, json};

use crate::claims::POOL;

crate::runner::tests! {
    OnNode: setup_can_be_repeated_printed_and_run_for_another_node,
        a_node_can_touch_only_its_own_volumes,
        a_node_can_set_only_its_own_condition_and_write_only_its_own_events,
        a_credential_from_before_the_condition_still_serves_volumes,
        a_revoked_credential_stays_revoked;
}

const KUBECTL: &str = "/opt/kubernetes/kubectl";
const CONDITION: &str = "RelightCsiPluginProblem";

fn setup_can_be_repeated_printed_and_run_for_another_node(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    let credential =
        || lab.sh("cd /etc/relight; stat -c %a csi-plugin.kubeconfig; cat csi-plugin.kubeconfig");
    let before = credential()?;
    let said = lab.sh("csi-plugin setup")?;
    ensure!(!said.contains("created") && !said.contains("configured"), "{said}");
    ensure!(
        credential()? == before && before.starts_with("600\n") && !before.contains("client-key")
    );

    let manifests =
        lab.sh("csi-plugin setup --dry-run --kubeconfig /nowhere --node-name edge-2")?;
    ensure!(
        lab.kubectl("get serviceaccount -n relight-system csi-node-edge-2").is_err(),
        "a dry run made something"
    );
    lab.kubectl_with(
        &["apply", "--server-side", "--dry-run=server", "-f", "-"],
        manifests.as_bytes(),
    )?;

    lab.try_sh("csi-plugin setup --node-name edge-2")?
        .expect(1, "is not the credential of node edge-2")?;
    lab.try_sh("csi-plugin setup --node-kubeconfig /etc/kubernetes/admin.conf")?
        .expect(1, "is not the credential")?;
    lab.try_sh("csi-plugin setup --kubeconfig /etc/kubernetes/kubelet.conf")?.expect(1, "403")?;
    ensure!(credential()? == before);
    Ok(())
}

fn a_node_can_touch_only_its_own_volumes(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&[claim("data", "16Mi"), mounting(pod("app"), "data")])?;
    namespace.await_ready(1)?;
    let id = namespace.volume_of("data")?;
    lab.sh("csi-plugin setup --node-name other --node-kubeconfig /run/other.kubeconfig")?;
    let attempt = |credential: &str, line: &str| {
        lab.try_sh(&format!("{KUBECTL} --kubeconfig {credential} -n {} {line}", namespace.name))
    };
    let (own, other) = ("/etc/relight/csi-plugin.kubeconfig", "/run/other.kubeconfig");
    let create = |object: &Value| {
        format!("create --dry-run=server --validate=false -f - <<'END'\n{object}\nEND")
    };
    let patch = |what: &str, change: Value| {
        format!("patch {what} --dry-run=server --type=merge -p '{change}'")
    };

    let mut pv = lab.get(&format!("pv/{id}"))?;
    pv["metadata"] = json!({"name": "pvc-1", "labels": pv["metadata"]["labels"]});
    let pv =
        with(with(pv, "spec.claimRef.uid", json!("1")), "spec.csi.volumeHandle", json!("pvc-1"));
    let capacity = lab.list("csistoragecapacities -A")?[0]["metadata"]["name"]
        .as_str()
        .unwrap_or_default()
        .to_owned();
    let for_the_owner_alone = [
        create(&pv),
        patch(&format!("pv {id}"), json!({"spec": {"capacity": {"storage": "1Gi"}}})),
        format!("delete pv {id} --dry-run=server --wait=false"),
        patch("pvc data --subresource=status", json!({"status": {"capacity": {"storage": "1Gi"}}})),
        format!(
            "apply --server-side --force-conflicts --dry-run=server --validate=false -n relight-system -f - <<'END'\n{}\nEND",
            json!({
                "apiVersion": "storage.k8s.io/v1", "kind": "CSIStorageCapacity", "metadata": {"name": capacity},
                "storageClassName": "relight-local", "nodeTopology": {"matchLabels": {"topology.relight.dev/node": NODE}}, "capacity": "0",
            })
        ),
    ];
    let withdraw = format!(
        "delete -n relight-system csistoragecapacity {capacity} --dry-run=server --wait=false"
    );
    for line in for_the_owner_alone.iter().chain([&withdraw]) {
        attempt(own, line)?.expect(0, "")?;
        wait::until("the other node's binding holds", || {
            attempt(other, line)?.expect(1, "ValidatingAdmissionPolicy")
        })?;
    }

    let host_path =
        with(with(pv.clone(), "spec.csi", Value::Null), "spec.hostPath", json!({"path": "/"}));
    for line in [
        create(&host_path),
        create(&with(pv.clone(), "spec.csi.driver", json!("other.example.com"))),
        create(&with(pv.clone(), "spec.nodeAffinity", Value::Null)),
        create(&with(
            pv.clone(),
            "spec.csi.nodePublishSecretRef",
            json!({"namespace": "kube-system", "name": "token"}),
        )),
        patch(&format!("pv {id}"), json!({"spec": {"claimRef": {"name": "another"}}})),
        patch("pvc data", json!({"spec": {"resources": {"requests": {"storage": "1Gi"}}}})),
        patch(
            "pvc data",
            json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": "other"}}}),
        ),
        patch("pvc data", json!({"metadata": {"finalizers": null}})),
    ] {
        attempt(own, &line)?.expect(1, "ValidatingAdmissionPolicy")?;
    }
    for line in [
        "get secrets -A",
        "get pods",
        "get node other",
        "delete pvc data --dry-run=server",
        "delete storageclass relight-local --dry-run=server",
    ] {
        attempt(own, line)?.expect(1, "Forbidden")?;
    }
    Ok(())
}

fn a_node_can_set_only_its_own_condition_and_write_only_its_own_events(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    lab.sh("csi-plugin setup --node-name other --node-kubeconfig /run/other.kubeconfig")?;
    let (own, other) = ("/etc/relight/csi-plugin.kubeconfig", "/run/other.kubeconfig");
    let attempt = |credential: &str, line: &str| {
        lab.try_sh(&format!("{KUBECTL} --kubeconfig {credential} {line}"))
    };
    // kubectl reads the status before it patches it, and the credential may only patch it.
    let patch = |credential: &str, path: &str, change: &Value| {
        let view = |field| {
            format!(
                "$({KUBECTL} --kubeconfig {credential} config view --raw -o jsonpath={{{field}}})"
            )
        };
        let (token, server) = (view(".users[0].user.token"), view(".clusters[0].cluster.server"));
        let authority = view(".clusters[0].cluster.certificate-authority-data");
        lab.sh(&format!(
            "echo {authority} | base64 -d >/run/ca.pem; server={server}
             curl -sS --cacert /run/ca.pem -X PATCH -H \"Authorization: Bearer {token}\" -d '{change}' \
               -H 'Content-Type: application/strategic-merge-patch+json' \"${{server%/}}/api/v1/nodes/{path}?dryRun=All\""
        ))
    };
    let status = format!("{NODE}/status");
    let condition = |fields: Value| json!({"status": {"conditions": [fields]}});
    let allowed = condition(json!({"type": CONDITION, "status": "True", "reason": "Test"}));
    let answer: Value = serde_json::from_str(&patch(own, &status, &allowed)?)?;
    ensure!(answer["kind"] == "Node", "{answer}");
    for (credential, path) in [(other, status.as_str()), (own, "other/status"), (own, NODE)] {
        let answer = patch(credential, path, &allowed)?;
        ensure!(answer.contains("cannot patch resource"), "{path}: {answer}");
    }
    for change in [
        condition(json!({"type": "Ready", "status": "False"})),
        condition(json!({"type": "Ready", "$patch": "delete"})),
        condition(json!({"type": "RelightPodRecoveryProblem", "status": "True", "reason": "Test"})),
        json!({"status": {"capacity": {"example.com/thing": "1"}}}),
        json!({"status": {"addresses": null}}),
        json!({"status": {"nodeInfo": {"bootID": "another"}}}),
        json!({"metadata": {"labels": {"added": "1"}}}),
        json!({"metadata": {"labels": null}}),
        json!({"metadata": {"annotations": {"added": "1"}}}),
        json!({"metadata": {"finalizers": ["example.com/added"]}}),
    ] {
        let answer = patch(own, &status, &change)?;
        ensure!(answer.contains("a node may"), "{change}: {answer}");
    }

    let event = |kind: &str, name: &str| {
        let about = json!({"kind": kind, "name": name});
        let event = json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "test"}, "involvedObject": about});
        format!("create -n default --dry-run=server --validate=false -f - <<'END'\n{event}\nEND")
    };
    attempt(own, &event("Node", NODE))?.expect(0, "")?;
    for (credential, kind, name) in
        [(own, "Node", "other"), (own, "Pod", "app"), (other, "Node", NODE)]
    {
        attempt(credential, &event(kind, name))?.expect(1, "a node may write events only")?;
    }

    // The daemon itself gets by with these rights.
    let volume = format!("{POOL}/live/damaged");
    lab.sh(&format!("mkdir {POOL}/creating/unfinished {volume}; systemctl restart csi-plugin"))?;
    lab.await_condition("csi-plugin", "True", "VolumeRecordDamaged", "")?;
    Namespace { lab, name: "default".into() }.await_event(NODE, "volume unfinished had left")?;
    lab.sh(&format!("rmdir {volume}; systemctl restart csi-plugin"))?;
    lab.await_condition("csi-plugin", "False", "NoProblem", "")
}

fn a_credential_from_before_the_condition_still_serves_volumes(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    lab.kubectl(&format!(
        r#"patch clusterrole relight-csi-own-node-{NODE} --type=json -p [{{"op":"remove","path":"/rules/1"}}]"#
    ))?;
    lab.sh("systemctl restart csi-plugin")?;
    namespace.apply(&[claim("data", "16Mi"), mounting(pod("app"), "data")])?;
    namespace.await_ready(1)?;
    lab.await_log("csi-plugin", "kubectl does not show the problems")?;
    // In the first five minutes of a boot, a refusal by the API server is only logged.
    let status = lab.try_sh("csi-plugin status")?.expect(0, "1 volume")?.stdout;
    ensure!(
        status.contains("NodeReportRefused") == status.contains("`csi-plugin setup`"),
        "{status}"
    );
    lab.sh("csi-plugin setup").map(drop)
}

fn a_revoked_credential_stays_revoked(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    let setup = |file| {
        lab.sh(&format!("csi-plugin setup --node-name stolen --node-kubeconfig /run/{file}"))
    };
    let read = |file| lab.try_sh(&format!("{KUBECTL} --kubeconfig /run/{file} get pv"));
    setup("old")?;
    lab.kubectl("delete -n relight-system --ignore-not-found secret/csi-node-stolen serviceaccount/csi-node-stolen")?;
    setup("new")?;
    wait::until("only the new one works", || {
        read("new")?.expect(0, "").and(read("old")?.expect(1, "logged in"))
    })?;
    lab.try_sh("csi-plugin status --kubeconfig /run/absent")?.expect(3, "`csi-plugin setup`")?;
    let status = lab.try_sh("csi-plugin status --kubeconfig /run/old")?;
    status.expect(3, "revoked")?.expect(3, "Run: csi-plugin setup").map(drop)
}
