//! pod-recovery.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use relight_lab::manifests::{labelled, pod, workload};
use relight_lab::{Namespace, wait};
use serde_json::{Value, json};

crate::runner::tests! {
    OnNode: labelled_pods_with_a_controller_are_restarted_once_in_each_boot,
        on_a_cordoned_node_pods_stay_until_it_is_open_again,
        a_credential_that_is_missing_and_then_rotated_is_picked_up,
        a_forced_pass_keeps_to_a_disruption_budget;
}

const DONE: &str = "restarted in this boot";

fn uids(pods: &[Value]) -> BTreeMap<String, Value> {
    let app =
        |pod: &Value| pod["metadata"]["labels"]["app"].as_str().unwrap_or_default().to_owned();
    pods.iter().map(|pod| (app(pod), pod["metadata"]["uid"].clone())).collect()
}

/// The apps whose pod is not the one that it was.
fn replaced(before: &[Value], after: &[Value]) -> Vec<String> {
    let after = uids(after);
    uids(before)
        .into_iter()
        .filter(|(app, uid)| after.get(app) != Some(uid))
        .map(|(app, _)| app)
        .collect()
}

fn labelled_pods_with_a_controller_are_restarted_once_in_each_boot(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&[
        workload("Deployment", &labelled(pod("web")), 1),
        workload("StatefulSet", &labelled(pod("db")), 1),
        workload("Deployment", &pod("bystander"), 1),
        labelled(pod("bare")),
    ])?;
    let mut pods = namespace.await_ready(4)?;
    for _ in 0..2 {
        lab.power_cycle()?;
        lab.await_log("pod-recovery", DONE)?;
        let before = std::mem::replace(&mut pods, namespace.await_ready(4)?);
        ensure!(
            replaced(&before, &pods) == ["db", "web"],
            "replaced: {:?}",
            replaced(&before, &pods)
        );
    }

    lab.sh("systemctl stop pod-recovery; systemctl restart kubelet; pod-recovery run --once; systemctl start pod-recovery")?;
    ensure!(replaced(&pods, &namespace.await_ready(4)?).is_empty(), "a restart repeated the pass");
    lab.try_sh("pod-recovery status")?.expect(0, "2 restarted, 0 pending, 1 spared").map(drop)
}

fn on_a_cordoned_node_pods_stay_until_it_is_open_again(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&[workload("Deployment", &labelled(pod("web")), 1)])?;
    let before = namespace.await_ready(1)?;
    lab.kubectl("cordon node1")?;
    lab.power_cycle()?;
    lab.await_log("pod-recovery", "cordoned")?;
    ensure!(replaced(&before, &namespace.await_ready(1)?).is_empty());
    lab.try_sh("pod-recovery status")?.expect(3, "uncordon")?;

    lab.kubectl("uncordon node1")?;
    lab.await_log("pod-recovery", DONE)?;
    ensure!(replaced(&before, &namespace.await_ready(1)?) == ["web"]);
    Ok(())
}

fn a_credential_that_is_missing_and_then_rotated_is_picked_up(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    let run =
        "pod-recovery run --kubeconfig /run/joining/kubelet.conf --run-dir /run/joining/state";
    lab.try_sh(&format!("{run} --once"))?.expect(0, "nothing to recover")?;
    lab.sh(&format!("systemd-run --collect -p Type=notify -u joining {run}"))?;
    lab.await_log("joining", "kubelet.conf does not exist")?;

    // As on a kubeadm node, the kubeconfig never changes: it names a link to the current certificate.
    lab.sh(r#"cd /run/joining
        for part in certificate key; do grep -o "client-$part-data: [^,}]*" /etc/kubernetes/kubelet.conf | cut -d' ' -f2 | base64 -d; done >valid.pem
        openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=expired -keyout - -config /dev/null -addext basicConstraints=CA:FALSE >old.pem
        ln -s old.pem current.pem
        sed -E 's/client-(certificate|key)-data: [^,}]*/client-\1: current.pem/g' /etc/kubernetes/kubelet.conf >new
        mv new kubelet.conf"#)?;
    lab.await_log("joining", "answered 401")?;
    lab.sh("ln -sf valid.pem /run/joining/current.pem")?;
    lab.await_log("joining", DONE)?;
    lab.sh("test $(systemctl show joining -P NRestarts) = 0; systemctl stop joining; rm -r /run/joining").map(drop)
}

fn a_forced_pass_keeps_to_a_disruption_budget(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    let budget = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}},
    });
    namespace.apply(&[workload("Deployment", &labelled(pod("web")), 1), budget])?;
    let before = namespace.await_ready(1)?;

    // A day of uptime, as when Relight is installed on a node that is at work.
    let run = "unshare --time --boottime 86400 pod-recovery run --run-dir /run/forced";
    lab.try_sh(&format!("{run} --once"))?.expect(0, "first started long after this boot")?;
    lab.try_sh(&format!("{run} --once --boot-pass --dry-run"))?.expect(0, "would restart")?;
    lab.sh(&format!("systemd-run --collect -u forced {run} --boot-pass"))?;
    lab.await_log("forced", "disruption budget")?;
    ensure!(replaced(&before, &namespace.ready_pods(1)?).is_empty(), "the budget was broken");

    namespace.kubectl("delete poddisruptionbudget web")?;
    wait::until("the pod is replaced", || {
        ensure!(replaced(&before, &namespace.ready_pods(1)?) == ["web"]);
        Ok(())
    })?;
    lab.sh("systemctl stop forced; rm -r /run/forced").map(drop)
}
