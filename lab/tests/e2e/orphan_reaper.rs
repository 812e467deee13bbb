//! Tests of orphan-reaper. Each shows the harm first, so that it cannot pass because there was none.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use relight_lab::damage::{self, CNI_LEASES, CNI_RESULTS};
use relight_lab::{NODE, Namespace, manifests, wait};
use serde_json::{Value, json};

crate::runner::tests! {
    OnStockNodeWithContainerd1: empty_cni_files_strand_a_pod_and_an_address_until_they_are_removed;
    OnNode: a_stale_lease_leaks_until_it_is_removed_and_no_other_lease_is,
        emptied_kubelet_files_do_not_keep_it_down_and_repairs_and_problems_show_on_the_node,
        the_kubelet_meets_no_volume_without_a_record_at_boot,
        each_torn_file_crashes_the_kubelet_until_it_is_set_aside,
        orphans_that_the_kubelet_cannot_clear_go_and_their_files_are_kept,
        a_valid_record_waits_for_its_driver_and_a_volume_in_use_for_the_kubelet,
        no_folder_goes_unless_the_runtime_and_the_api_server_both_lack_its_pod,
        a_dead_mount_hangs_nothing_and_is_detached_only_on_request,
        a_mount_in_another_namespace_blocks_its_pod,
        random_trees_lose_nothing_to_random_kills,
        the_kubelets_state_is_only_reported_while_pods_run;
}

const PODS: &str = "/var/lib/kubelet/pods";
/// A kubelet root that no kubelet clears, so that whatever happens there is the reaper's doing.
const TEST_ROOT: &str = "/var/lib/test-root";

fn on_test_root(arguments: &str) -> String {
    format!(
        "orphan-reaper {arguments} --grace 0s --kubelet-root {TEST_ROOT} --cni-root {TEST_ROOT}/cni"
    )
}

/// containerd 2 gets past an empty result by itself, and leaks only the address. The demo shows that.
fn empty_cni_files_strand_a_pod_and_an_address_until_they_are_removed(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    lab.install()?;
    namespace.apply(&[manifests::pod("app")])?;
    namespace.await_ready(1)?;
    lab.sh("sync -f /")?;
    lab.cut()?;
    let torn = damage::empty(lab, &[CNI_RESULTS, CNI_LEASES])?;
    lab.boot_without(&["orphan-reaper"])?;
    lab.await_log("kubelet", "cached result")?;
    ensure!(namespace.ready_pods(1).is_err(), "the pod is well without the reaper");

    lab.cut()?;
    lab.boot()?;
    namespace.await_ready(1)?;
    for file in torn {
        lab.sh(&format!("test ! -e {file}"))?;
    }
    // This is the only node with containerd 1, and making another would take a minute.
    namespace.kubectl("delete pod app")?;
    crate::runtime_recovery::dead_namesakes_that_stop_containerd_are_removed_and_the_pod_runs_on(
        namespace,
    )
}

fn a_stale_lease_leaks_until_it_is_removed_and_no_other_lease_is(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&[manifests::pod("app")])?;
    namespace.await_ready(1)?;
    let lease = |path: &str, digit: &str| {
        format!(r"printf '{}\r\neth0' >/var/lib/cni/networks/{path}", digit.repeat(64))
    };
    let flannel = format!("/var/lib/cni/flannel/{}", "a".repeat(64));
    lab.sh(&format!(
        "mkdir -p /var/lib/cni/networks/podman /var/lib/cni/flannel; echo {{}} >{flannel}; {}; {}; sync -f /",
        lease("lab/10.88.9.1", "a"),
        lease("podman/10.89.0.2", "b")
    ))?;
    lab.cut()?;
    lab.boot_without(&["orphan-reaper"])?;
    let address =
        namespace.await_ready(1)?[0]["status"]["podIP"].as_str().unwrap_or_default().to_owned();
    lab.sh(&format!(
        "cd /var/lib/cni/networks; test -e lab/10.88.9.1; {}",
        lease("lab/10.88.9.2", "c")
    ))?;

    // The new one may belong to a sandbox that is still starting.
    lab.unmask_and_start("orphan-reaper")?;
    wait::until("the old files have gone", || {
        lab.sh(&format!("test ! -e /var/lib/cni/networks/lab/10.88.9.1; test ! -e {flannel}"))
    })?;
    lab.try_sh("orphan-reaper status | grep 10.88.9.2")?.expect(0, "wait")?;
    lab.sh(&format!(
        "orphan-reaper run --once --cni-grace 1s; cd /var/lib/cni/networks
         test ! -e lab/10.88.9.2; test -s lab/{address}; rm podman/10.89.0.2"
    ))
    .map(drop)
}

fn emptied_kubelet_files_do_not_keep_it_down_and_repairs_and_problems_show_on_the_node(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    lab.sh("sync -f /")?;
    lab.cut()?;
    damage::empty(
        lab,
        &[
            "var/lib/kubelet/*_state",
            "var/lib/kubelet/pki/kubelet.crt",
            "var/lib/kubelet/pki/kubelet.key",
        ],
    )?;
    // The repairs are made while the API server is down, so their events have to be sent later.
    lab.set_api(false)?;
    lab.boot()?;
    lab.await_log("orphan-reaper", "cpu_manager_state to quarantine")?;
    lab.set_api(true)?;
    lab.await_node()?;
    lab.sh("test $(systemctl show kubelet -P NRestarts) = 0")?;
    lab.try_sh("orphan-reaper quarantine list")?.expect(0, "/var/lib/kubelet/pki/kubelet.key")?;

    // The item's ID tells this repair from those of earlier tests.
    let id = lab.sh(
        "orphan-reaper quarantine list | awk '/cpu_manager_state/ { id = $1 } END { print id }'",
    )?;
    ensure!(!id.is_empty(), "the state file is not in quarantine");
    wait::until("the repair is an event on the Node", || {
        let events = lab.list("events -n default --field-selector reason=TornKubeletState")?;
        let event = events.iter().find(|event| event["message"].to_string().contains(&id));
        let object = &event.context("there is no such event")?["involvedObject"];
        ensure!(object["kind"] == "Node" && object["name"] == NODE, "{object}");
        Ok(())
    })?;
    lab.await_condition("orphan-reaper", "False", "NoProblem", "TornKubeletState")?;

    // A torn lease cannot be removed while another process holds the allocator's lock.
    lab.sh("mkdir -p /var/lib/cni/networks/lab; cd /var/lib/cni/networks/lab
         systemd-run --collect -u holder flock $PWD/lock sh -c \": >$PWD/10.88.9.9; echo locked; sleep 600\"")?;
    lab.await_log("holder", "locked")?;
    lab.sh("systemctl restart orphan-reaper")?;
    lab.await_condition("orphan-reaper", "True", "CleanupFailed", "10.88.9.9")?;
    lab.try_sh("orphan-reaper status")?.expect(3, "Needs attention: CleanupFailed")?;
    lab.sh("systemctl stop holder")?;
    lab.await_condition("orphan-reaper", "False", "NoProblem", "TornCniFile")?;
    lab.sh("orphan-reaper quarantine purge --all").map(drop)
}

/// The pod that never ends needs a race inside the kubelet, so this looks for the step before it.
fn the_kubelet_meets_no_volume_without_a_record_at_boot(namespace: &Namespace<'_>) -> Result<()> {
    const HARM: &str = "Could not construct volume information";
    let lab = namespace.lab;
    for name in ["deleted", "kept"] {
        let pod = manifests::mounting(manifests::pod(name), name);
        namespace.apply(&[manifests::claim(name, "16Mi"), pod])?;
    }
    let cut_and_tear = || {
        namespace.await_ready(2)?;
        lab.sh("sync -f /")?;
        lab.cut()?;
        lab.on_disk("set -- var/lib/kubelet/pods/*/volumes/*~csi/*/vol_data.json; : >$1; rm $2")
    };
    cut_and_tear()?;
    lab.boot_without(&["orphan-reaper"])?;
    lab.await_log("kubelet", HARM)?;

    cut_and_tear()?;
    namespace.kubectl("delete pod/deleted --wait=false")?;
    lab.boot()?;
    namespace.await_ready(1)?;
    ensure!(!lab.journal("kubelet")?.contains(HARM), "the kubelet has met one");
    Ok(())
}

fn each_torn_file_crashes_the_kubelet_until_it_is_set_aside(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    const STATE: &str = r#"printf '{"policyName":"no' >"#;
    const CONFIG: &str = "/etc/kubernetes/kubelet.yaml";
    // As a cut leaves a certificate that the kubelet has just rotated.
    let rotate = |role: &str, setting: &str| {
        format!(
            "echo '{setting}: true' >>{CONFIG}; : >pki/kubelet-{role}-2.pem
             ln -s $PWD/pki/kubelet-{role}-2.pem pki/kubelet-{role}-current.pem"
        )
    };
    lab.sh(&format!(
        r"systemctl stop orphan-reaper; cp {CONFIG} /run/kubelet.yaml
          grep -oP 'client-\w+-data: \K[^,}}]+' /etc/kubernetes/kubelet.conf |
            while read -r data; do echo $data | base64 -d; done >/var/lib/kubelet/pki/kubelet-client-1.pem"
    ))?;
    for tear in [
        format!("{STATE}cpu_manager_state"),
        format!("{STATE}memory_manager_state"),
        format!("{STATE}dra_manager_state"),
        format!("{STATE}allocated_pods_state"),
        format!("{STATE}actuated_pods_state"),
        format!("mkdir pods/5a71c; {STATE}pods/5a71c/userns"),
        ": >pki/kubelet.crt; : >pki/kubelet.key".into(),
        "rm pki/kubelet.key".into(),
        rotate("client", "rotateCertificates"),
        rotate("server", "serverTLSBootstrap"),
    ] {
        lab.sh(&format!(
            "systemctl stop kubelet; cd /var/lib/kubelet; {tear}; systemctl start kubelet"
        ))?;
        wait::until(&format!("the kubelet has crashed after {tear}"), || {
            lab.sh("test $(systemctl show kubelet -P NRestarts) -ge 1")
        })?;
        lab.try_sh("systemctl stop kubelet; orphan-reaper run --once")?
            .expect(0, "to quarantine")?;
        // A stop that comes between two restarts does not reset their count.
        lab.sh("systemctl reset-failed kubelet; systemctl start kubelet")?;
        // It serves this only once it has read all its state.
        wait::until("the kubelet is up", || {
            lab.sh("ss -xl | grep ' /var/lib/kubelet/pod-resources/'")
        })?;
        lab.sh("test $(systemctl show kubelet -P NRestarts) = 0")?;
    }
    lab.sh(&format!(
        "cd /var/lib/kubelet/pki; cmp kubelet-client-1.pem kubelet-client-current.pem
         systemctl stop kubelet; cp /run/kubelet.yaml {CONFIG}; rm kubelet-client-* kubelet-server-*
         orphan-reaper quarantine purge --all; sync -f /; systemctl start orphan-reaper kubelet"
    ))
    .map(drop)
}

fn orphans_that_the_kubelet_cannot_clear_go_and_their_files_are_kept(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    // It starts on this once, so that the short grace period is among the last settings that worked.
    lab.sh("echo RELIGHT_GRACE=1s >/etc/relight/orphan-reaper.env
         systemctl restart orphan-reaper; systemctl stop orphan-reaper")?;
    for (uid, file, content) in [
        ("dead-1", "volumes/kubernetes.io~csi/pv/vol_data.json", ""),
        ("dead-2", "volumes/kubernetes.io~csi/pv/mount/db", "in a volume"),
        ("dead-3", "volume-subpaths/pv/main/0/db", "in a subPath"),
    ] {
        lab.sh(&format!(
            "mkdir -p /var/lib/new/volumes $(dirname /var/lib/new/{file}); printf '{content}' >/var/lib/new/{file}
             mv /var/lib/new {PODS}/{uid}"
        ))?;
        // It names only the first of the folders that it fails on.
        let errors = format!("numErrs={}", uid.trim_start_matches("dead-"));
        wait::until("the kubelet has failed to clear it", || {
            let journal = lab.journal("kubelet")?;
            let mut counts = journal.lines().filter_map(|line| line.get(line.find("numErrs=")?..));
            ensure!(counts.any(|count| *count >= *errors), "it has not logged {errors}");
            Ok(())
        })?;
    }
    lab.sh(&format!(
        "ls -d {PODS}/dead-1 {PODS}/dead-2 {PODS}/dead-3; mkdir -p /var/log/pods/shop_db-0_dead-2
         echo RELIGHT_UNMOUNT=ture >>/etc/relight/orphan-reaper.env; systemctl start orphan-reaper"
    ))?;
    lab.await_log("orphan-reaper", "CleanupOnHold")?;
    lab.sh(&format!(
        "ls -d {PODS}/dead-1 {PODS}/dead-2 {PODS}/dead-3; sed -i /UNMOUNT/d /etc/relight/orphan-reaper.env"
    ))?;
    wait::until("they have gone", || lab.sh(&format!("! ls {PODS} | grep dead-")))?;

    let list: Value = serde_json::from_str(&lab.sh("orphan-reaper quarantine list -o json")?)?;
    let mut kept = Vec::new();
    for id in list["items"].as_array().into_iter().flatten().map(|item| &item["id"]) {
        kept.push(lab.sh(&format!(
            "orphan-reaper quarantine restore {id} --to /var/lib/back >&2; cat /var/lib/back/db; rm -r /var/lib/back"
        ))?);
    }
    kept.sort();
    ensure!(kept == ["in a subPath", "in a volume"], "{kept:?}");
    lab.sh("rm /etc/relight/orphan-reaper.env; systemctl restart orphan-reaper").map(drop)
}

fn a_valid_record_waits_for_its_driver_and_a_volume_in_use_for_the_kubelet(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    lab.sh(&format!(
        r#"volume={TEST_ROOT}/pods/dead-1/volumes/kubernetes.io~csi/pv; mkdir -p $volume/mount
           echo '{{"driverName":"absent.example","volumeHandle":"h"}}' >$volume/vol_data.json"#
    ))?;
    lab.try_sh(&on_test_root("run --once --unmount"))?
        .expect(3, "waits for the CSI driver \"absent.example\"")?;

    // The kubelet would put the list right again.
    lab.sh(&format!(
        "systemctl stop kubelet; : >{TEST_ROOT}/pods/dead-1/volumes/kubernetes.io~csi/pv/vol_data.json"
    ))?;
    let in_use = |list: &str| {
        lab.kubectl(&format!(r#"patch node {NODE} --subresource=status --type=merge -p {{"status":{{"volumesInUse":{list}}}}}"#))
    };
    in_use(r#"["kubernetes.io/csi/absent.example^h"]"#)?;
    lab.try_sh(&on_test_root("run --once"))?.expect(3, "the Node lists in use")?;
    in_use("null")?;
    lab.sh(&format!(
        "systemctl start kubelet; {}; rmdir {TEST_ROOT}/pods {TEST_ROOT}",
        on_test_root("run --once")
    ))
    .map(drop)
}

fn no_folder_goes_unless_the_runtime_and_the_api_server_both_lack_its_pod(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    let unstarted = manifests::mounting(manifests::pod("unstarted"), "absent");
    namespace.apply(&[manifests::pod("app"), manifests::pod("forced")])?;
    let pods = namespace.await_ready(2)?;
    namespace.apply(&[manifests::with(unstarted, "spec.nodeName", NODE.into())])?;
    let uids = [&pods[0], &pods[1], &namespace.get("pod/unstarted")?]
        .map(|pod| pod["metadata"]["uid"].to_string());
    let all = format!("{} 5a71c0de dead-1", uids.join(" "));
    let are_there = format!("cd {TEST_ROOT}/pods; ls -d {all}");
    lab.sh(&format!(
        "mkdir -p {TEST_ROOT}/pods; cd {TEST_ROOT}/pods; mkdir {all}; systemctl stop kubelet"
    ))?;
    namespace.kubectl("delete pod forced --force --wait=false")?;

    // With an administrator's credential, another node's list is simply empty.
    let other = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}});
    namespace.apply(&[other])?;
    for (flags, why) in [
        ("--node-name typo", "RELIGHT_NODE_NAME"),
        ("--node-name other --kubeconfig /etc/kubernetes/admin.conf", "NodeBootIdMismatch"),
        ("--runtime-endpoint /run/absent.sock", "RuntimeUnreachable"),
    ] {
        lab.try_sh(&on_test_root(&format!("run --once {flags}")))?.expect(1, why)?;
    }
    lab.kubectl("delete node other")?;
    lab.try_sh("orphan-reaper run --once --node-name typo")?.expect(1, "typo")?;
    lab.set_api(false)?;
    lab.try_sh(&on_test_root("run --once"))?.expect(1, "ApiServerUnreachable")?;
    lab.try_sh(&on_test_root("status"))?.expect(3, "unknown")?;
    lab.set_api(true)?;
    lab.try_sh(&format!("timeout 2 orphan-reaper run --once --kubelet-root {TEST_ROOT}"))?
        .expect(124, "waiting up to 2m")?;
    lab.sh(&are_there)?;

    // `status` also shows the service's problems, which can outlast the outage by a pass.
    wait::until("status is clean", || {
        lab.try_sh(&on_test_root("status"))?.expect(0, &format!("{}/forced", namespace.name))
    })?;
    wait::until("a pass has succeeded", || lab.sh(&on_test_root("run --once")))?;
    lab.sh(&format!(
        "cd {TEST_ROOT}/pods; mkdir dead-1; {are_there}; rm -r {TEST_ROOT}; systemctl start kubelet"
    ))
    .map(drop)
}

/// A FUSE mount that nobody serves hangs whoever touches it, as a dead NFS server's does.
fn a_dead_mount_hangs_nothing_and_is_detached_only_on_request(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    ensure!(lab.sh(": <>/dev/fuse").is_ok(), "this host has no FUSE");
    let (status, once) = (on_test_root("status"), on_test_root("run --once"));
    lab.try_sh(&format!(
        "point={TEST_ROOT}/pods/dead-1/volumes/kubernetes.io~nfs/v; mkdir -p $point; exec 3<>/dev/fuse
         mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 dead $point
         timeout -s KILL 0.5 stat $point 3>&- && exit 9
         timeout -s KILL 60 {status} 3>&- && exit 9 || test $? = 3
         timeout -s KILL 60 {once} 3>&- && exit 9 || test $? = 3
         grep -q $point /proc/self/mountinfo
         timeout -s KILL 60 {once} --unmount 3>&-
         rmdir {TEST_ROOT}/pods {TEST_ROOT}"
    ))?
    .expect(0, "set --unmount")
    .map(drop)
}

fn a_mount_in_another_namespace_blocks_its_pod(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    let (volume, scratch) =
        ("dead-1/volumes/kubernetes.io~nfs/v", "dead-2/volumes/kubernetes.io~empty-dir/v");
    lab.sh(&format!(
        "mkdir -p {TEST_ROOT}/pods; cd {TEST_ROOT}/pods; mkdir -p {volume} {scratch} /run/view
         systemd-run --collect -u apart -p PrivateMounts=yes -p WorkingDirectory=$PWD sh -ec \\
           'mount -t tmpfs x {volume}; mount --bind {scratch} /run/view; touch {volume}/x /run/view/x; echo mounted; sleep 600'"
    ))?;
    lab.await_log("apart", "mounted")?;
    lab.try_sh(&on_test_root("run --once --unmount"))?
        .expect(3, "1 other path")?
        .expect(3, "as process")?;
    lab.sh(&format!(
        "systemctl stop apart; {}; rmdir {TEST_ROOT}/pods {TEST_ROOT}",
        on_test_root("run --once")
    ))
    .map(drop)
}

fn random_trees_lose_nothing_to_random_kills(namespace: &Namespace<'_>) -> Result<()> {
    namespace.apply(&[manifests::pod("app")])?;
    let live = &namespace.await_ready(1)?[0]["metadata"]["uid"];
    namespace.lab.put(Path::new(env!("CARGO_BIN_EXE_reaper-trial")), "/usr/bin/reaper-trial")?;
    namespace.lab.try_sh(&format!("reaper-trial {live} 1 18"))?.expect(0, "nothing lost").map(drop)
}

fn the_kubelets_state_is_only_reported_while_pods_run(namespace: &Namespace<'_>) -> Result<()> {
    const STATE: &str = "/var/lib/kubelet/cpu_manager_state";
    let lab = namespace.lab;
    namespace.apply(&[manifests::pod("app")])?;
    namespace.await_ready(1)?;
    lab.sh(&format!("cp {STATE} /run/saved; : >{STATE}"))?;
    for (stop, code, why) in [
        ("true", 3, "the kubelet runs"),
        ("systemctl stop kubelet", 3, "1 running pod"),
        ("systemctl stop containerd", 1, "is mounted"),
    ] {
        lab.try_sh(&format!("{stop}; orphan-reaper run --once"))?.expect(code, why)?;
    }
    lab.sh(&format!("test -e {STATE}; cp /run/saved {STATE}; systemctl start containerd kubelet"))
        .map(drop)
}
