//! Tests of csi-plugin when etcd is restored or the Node is deleted. They need a node of their own.

use anyhow::{Context, Result, ensure};
use relight_lab::manifests::{claim, mounting, pod, with};
use relight_lab::{Lab, NODE, Namespace, wait};
use serde_json::{Value, json};

use crate::claims::{POOL, set_policy};

crate::runner::tests! {
    OnStockNode: a_restored_etcd_deletes_no_newer_data_and_no_capacity_is_left_behind;
}

/// The claims that are made after the copy of etcd. Each is named for what happens to it or its PV.
const LATER: [&str; 3] = ["reapplied", "removed", "deleted"];

fn a_restored_etcd_deletes_no_newer_data_and_no_capacity_is_left_behind(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    lab.put_relight()?;
    // Use the kind of certificate that MicroK8s issues.
    lab.sh_with("cat >/run/v1.conf", &lab.v1_kubeconfig()?)?;
    lab.sh("csi-plugin setup --kubeconfig /run/v1.conf; systemctl enable --now csi-plugin")?;
    restore_etcd(namespace)?;
    withdraw_capacity(lab)
}

fn restore_etcd(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    // Each is named for what its claim or PV is in the copy of etcd.
    let names = ["released", "terminating", "bound", "lost"];
    namespace.apply(&names.map(|name| claim(name, "16Mi")))?;
    namespace.apply(&names.map(|name| mounting(pod(name), name)))?;
    namespace.await_ready(4)?;
    let [released, terminating, bound, lost] = names.map(|name| namespace.volume_of(name));
    let [released, terminating, bound, lost] = [released?, terminating?, bound?, lost?];

    namespace.kubectl("delete pods released lost")?;
    namespace.kubectl("delete pvc terminating --wait=false")?;
    lab.sh("systemctl stop csi-plugin")?;
    namespace.kubectl("delete pvc released")?;
    await_released(lab, &released)?;
    lab.save_etcd()?;

    let rebind = |id: &str, name: &str| {
        lab.kubectl(&format!(r#"patch pv {id} --type=merge -p {{"spec":{{"claimRef":null}}}}"#))?;
        let heir = with(claim(name, "16Mi"), "spec.volumeName", json!(id));
        namespace.apply(&[heir])?;
        lab.kubectl(&format!("wait pv/{id} --for=jsonpath={{.status.phase}}=Bound --timeout=120s"))
    };
    set_policy(lab, &format!("{released} {terminating} {bound}"), "Retain")?;
    rebind(&released, "first-heir")?;
    lab.sh("systemctl start csi-plugin")?;
    namespace.apply(&LATER.map(scheduled_claim))?;
    namespace.apply(&[mounting(pod("reapplied"), "reapplied")])?;
    namespace.kubectl("delete pod terminating")?;
    await_released(lab, &terminating)?;
    rebind(&terminating, "second-heir")?;
    namespace.apply(&["first-heir", "second-heir"].map(|name| mounting(pod(name), name)))?;
    namespace.kubectl("delete pvc lost")?;
    namespace.await_ready(4)?;
    for pod in ["first-heir", "second-heir", "bound", "reapplied"] {
        namespace.exec(pod, "echo newer | dd of=/data/file conv=fsync")?;
    }
    let later = track_later_volumes(namespace)?;
    for heir in ["first-heir", "second-heir"] {
        await_tracking(namespace, heir)?;
    }
    let finalizers = &lab.get(&format!("pv/{bound}"))?["metadata"]["finalizers"];
    ensure!(finalizers.as_array().is_some_and(|all| all.len() == 2), "a patch left {finalizers}");
    wait::until("the volume has gone", || {
        lab.sh(&format!("test ! -e {POOL}/live/{lost}; sync -f /"))
    })?;

    lab.cut()?;
    lab.restore_etcd()?;
    // This claim is there before the daemon can make its PV again.
    namespace.apply(&[scheduled_claim("reapplied")])?;
    lab.boot()?;
    lab.await_node()?;
    namespace.kubectl("delete pod/terminating pod/bound pvc/bound")?;
    namespace.apply(&[mounting(pod("reapplied"), "reapplied")])?;
    for id in [&released, &terminating, &bound] {
        lab.await_log("csi-plugin", &format!("The PV {id} is older"))?;
        let file = lab.sh(&format!(
            "cd $(mktemp -d); mkdir m; mount -o loop {POOL}/live/{id}/image m; cat m/file; umount m"
        ))?;
        ensure!(file == "newer", "{id} holds {file:?}");
        lab.try_sh("csi-plugin status")?.expect(3, &format!("PvOutdated  {id}"))?;
    }
    lab.await_log("csi-plugin", &format!("the volume {lost} is not in the pool"))?;
    let status = lab.try_sh("csi-plugin status")?;
    status.expect(3, &format!("the volume {lost} is not in the pool"))?;

    bring_back_later_volumes(namespace, &later)?;

    wait::until("the commands that `status` gives have settled every PV", || follow_status(lab))?;
    for (id, heir) in [(&released, "first-heir"), (&terminating, "second-heir")] {
        lab.kubectl(&format!(
            "wait pv/{id} --for=jsonpath={{.status.phase}}=Bound --timeout=120s"
        ))?;
        ensure!(namespace.volume_of(heir)? == *id, "{heir} has not got its volume back");
        set_policy(lab, id, "Delete")?;
    }
    namespace.clear()?;
    lab.try_sh("csi-plugin status")?.expect(0, "0 volumes").map(drop)
}

/// Runs the commands that `status` gives, and fails if there were any.
fn follow_status(lab: &Lab) -> Result<()> {
    let status = lab.try_sh("csi-plugin status")?.stdout;
    for (_, command) in status.lines().filter_map(|line| line.split_once("Run: ")) {
        match command.strip_suffix(" | kubectl apply -f -") {
            Some(recover) => {
                lab.kubectl_with(&["apply", "-f", "-"], lab.sh(recover)?.as_bytes())?
            }
            None => lab.kubectl(command.trim_start_matches("kubectl "))?,
        };
    }
    ensure!(!status.contains("Run: "), "{status}");
    Ok(())
}

/// A claim that gets its volume without a pod.
fn scheduled_claim(name: &str) -> Value {
    let selected = json!({"volume.kubernetes.io/selected-node": NODE});
    with(claim(name, "16Mi"), "metadata.annotations", selected)
}

/// Returns the claim's volume.
fn await_tracking(namespace: &Namespace<'_>, claim: &str) -> Result<String> {
    wait::until(&format!("the record of {claim} has its namespace's UID"), || {
        let id = namespace.volume_of(claim)?;
        namespace.lab.sh(&format!("grep -q namespaceUid {POOL}/live/{id}/volume.json")).map(|_| id)
    })
}

/// Returns the volumes of [`LATER`], once their records are up to date.
fn track_later_volumes(namespace: &Namespace<'_>) -> Result<[String; 3]> {
    let lab = namespace.lab;
    let [reapplied, removed, deleted] = LATER.map(|name| await_tracking(namespace, name));
    let deleted = deleted?;
    set_policy(lab, &deleted, "Retain")?;
    namespace.kubectl("delete pvc deleted")?;
    wait::until("the deletion is recorded", || {
        lab.sh(&format!(r#"grep -q '"released": true' {POOL}/live/{deleted}/volume.json"#))
    })?;
    Ok([reapplied?, removed?, deleted])
}

fn bring_back_later_volumes(namespace: &Namespace<'_>, later: &[String; 3]) -> Result<()> {
    let (lab, [reapplied, removed, deleted]) = (namespace.lab, later);
    lab.await_log("csi-plugin", &format!("had lost the PV {removed}"))?;
    let spec = &lab.get(&format!("pv/{removed}"))?["spec"];
    ensure!(
        spec["claimRef"]["name"] == "removed" && spec["persistentVolumeReclaimPolicy"] == "Retain",
        "{spec}"
    );
    let waits = format!("The PV {removed} was made again after a restore of etcd, and waits");
    lab.try_sh("csi-plugin status")?.expect(3, &waits)?;
    namespace.await_ready(1)?;
    ensure!(namespace.volume_of("reapplied")? == *reapplied, "the claim got another volume");
    ensure!(namespace.exec("reapplied", "cat /data/file")? == "newer");

    // What a person has deleted comes back only by a command.
    lab.kubectl(&format!("delete pv {removed}"))?;
    wait::until("the daemon has given up the removed PV", || {
        lab.sh(&format!("! grep -q tracking {POOL}/live/{removed}/volume.json"))
    })?;
    for (id, arguments) in [(removed, "--all"), (deleted, deleted.as_str())] {
        lab.try_sh("csi-plugin status")?.expect(3, &format!("csi-plugin recover {id}"))?;
        let list = lab.sh(&format!("csi-plugin recover {arguments} 2>/dev/null"))?;
        let items = &serde_json::from_str::<Value>(&list)?["items"];
        ensure!(items[0]["metadata"]["name"] == **id && items[2].is_null(), "{list}");
        lab.kubectl_with(&["apply", "-f", "-"], list.as_bytes())?;
    }

    // Let the data go with the claims. The daemon must have seen each PV bound before that.
    for id in later {
        wait::until(&format!("the new PV {id} is recorded"), || {
            let pv = lab.get(&format!("pv/{id}"))?;
            ensure!(pv["metadata"]["annotations"]["relight.dev/revision"].is_string(), "{pv}");
            Ok(())
        })?;
        set_policy(lab, id, "Delete")?;
    }
    Ok(())
}

fn await_released(lab: &Lab, pv: &str) -> Result<()> {
    lab.kubectl(&format!("wait pv/{pv} --for=jsonpath={{.status.phase}}=Released --timeout=120s"))
        .map(drop)
}

fn withdraw_capacity(lab: &Lab) -> Result<()> {
    let capacities = |count: usize| {
        wait::until(&format!("there are {count} capacities"), || {
            let found = lab.list("csistoragecapacities -A")?;
            (found.len() == count).then_some(()).context(format!("there are {}", found.len()))
        })
    };
    capacities(1)?;
    lab.sh("systemctl stop csi-plugin")?;
    capacities(0)?;
    lab.sh("systemctl start csi-plugin")?;
    capacities(1)?;

    lab.kubectl(&format!("delete node {NODE}"))?;
    capacities(0)?;
    lab.await_log("csi-plugin", "there is no Node")?;
    lab.sh("systemctl restart kubelet")?;
    capacities(1)
}
