//! pod-recovery on a real node: its rules, its guards, and what it reports on the Node.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use relight_lab::manifests::{
    self, KVM, asking_for, choosy, daemon_set, job, labelled, pod, with, workload,
};
use relight_lab::{Lab, NODE, Namespace, wait};
use serde_json::{Value, json};

crate::runner::tests! {
    OnNode: labelled_pods_are_restarted_once_in_each_boot_unless_a_guard_spares_them,
        pods_that_stay_unknown_or_unready_are_restarted_and_followed,
        rejected_pods_go_and_a_bare_one_only_if_a_rule_says_so,
        a_typo_holds_deletions_and_an_owner_whose_pods_keep_failing_is_given_up,
        a_deleted_pod_that_is_never_replaced_needs_attention,
        the_gate_holds_through_a_kill_and_an_outage_and_can_time_out,
        a_pod_that_waits_for_its_driver_is_only_reported,
        on_a_cordoned_node_pods_stay_until_it_is_uncordoned,
        a_credential_that_is_missing_and_then_rotated_is_picked_up,
        a_forced_pass_keeps_to_a_disruption_budget,
        the_old_verbs_work_and_a_bad_rule_stops_everything;
}

const RULES: &str = "/etc/relight/pod-recovery.d";
const RESET: &str =
    "rm -rf /etc/relight/pod-recovery.* /etc/k8s-post-recovery.d; systemctl restart pod-recovery";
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

/// The apps whose container is not the one that it was.
fn restarted(before: &[Value], after: &[Value]) -> Vec<String> {
    let by_container = |pods: &[Value]| -> Vec<Value> {
        let id = |pod: &Value| pod["status"]["containerStatuses"][0]["containerID"].clone();
        pods.iter().map(|pod| with(pod.clone(), "metadata.uid", id(pod))).collect()
    };
    replaced(&by_container(before), &by_container(after))
}

/// Has the API server refuse every new pod.
fn forbid_new_pods(namespace: &Namespace<'_>) -> Result<()> {
    namespace.kubectl("create quota none --hard=pods=0")?;
    namespace.kubectl("wait quota/none --for=jsonpath={.status.hard.pods}=0").map(drop)
}

/// A rule that deletes the namespace's pods once they have not been ready for `grace`.
fn deleting_rule(namespace: &Namespace<'_>, grace: &str) -> String {
    format!(
        "[rules.mine]\nnamespaces = ['{}']\nstate = 'not-ready'\nwhen = 'always'\ngrace = '{grace}'\naction = 'delete'",
        namespace.name
    )
}

/// `pod`, which records each start, `preStop` hook and SIGTERM in /probe/log, on an emptyDir.
fn keeping_a_log(pod: Value) -> Value {
    let script =
        "trap 'echo term >>/probe/log; exit' TERM; echo start >>/probe/log; sleep 9999 & wait";
    let hook = json!({"preStop": {"exec": {"command": ["sh", "-c", "echo hook >>/probe/log"]}}});
    let pod = ready_if(pod, "true", json!({"emptyDir": {}}));
    let pod = with(pod, "spec.containers.0.command", json!(["sh", "-c", script]));
    let pod = with(pod, "spec.containers.0.lifecycle", hook);
    with(pod, "spec.terminationGracePeriodSeconds", json!(30))
}

/// `pod`, with an `httpGet` hook on a named port. It records each request in /probe/log, on an emptyDir.
fn with_http_hook(pod: Value) -> Value {
    let script = "trap exit TERM; httpd -f -vv -p 8099 2>>/probe/log & wait";
    let hook = json!({"preStop": {"httpGet": {"path": "/drain", "port": "web"}}});
    let pod = ready_if(pod, "true", json!({"emptyDir": {}}));
    let pod = with(pod, "spec.containers.0.command", json!(["sh", "-c", script]));
    let pod = with(pod, "spec.containers.0.ports", json!([{"name": "web", "containerPort": 8099}]));
    let pod = with(pod, "spec.containers.0.lifecycle", hook);
    // The lab's node has no route to its pod network.
    let pod = with(pod, "spec.hostNetwork", json!(true));
    with(pod, "spec.terminationGracePeriodSeconds", json!(30))
}

/// Waits until the Node's annotation is about this boot and says that the pods are Ready, and returns it.
fn await_last_boot(lab: &Lab) -> Result<Value> {
    let boot_id = lab.sh("cat /proc/sys/kernel/random/boot_id")?;
    wait::until("the Node has this boot's annotation", || {
        let node = lab.get(&format!("node/{NODE}"))?;
        let annotation = node["metadata"]["annotations"]["relight.dev/last-boot"].as_str();
        let boot: Value = serde_json::from_str(annotation.context("it has none")?)?;
        ensure!(boot["boot_id"] == *boot_id && boot["seconds_to_ready"].is_u64(), "{boot}");
        Ok(boot)
    })
}

/// Begins a real shutdown, and ends the node once systemd has stopped pod-recovery.
///
/// A unit that never stops keeps systemd from the last steps, which a node in namespaces must not take.
fn shut_down(lab: &Lab) -> Result<()> {
    lab.sh(
        "systemd-run -u last -p TimeoutStopSec=infinity -p 'ExecStop=sleep infinity' sleep infinity
            sync -f /; systemctl start --no-block --job-mode=replace-irreversibly poweroff.target",
    )?;
    wait::until("systemd has stopped pod-recovery", || {
        lab.sh("test $(systemctl show pod-recovery -P ActiveState) = inactive")
    })?;
    lab.cut()
}

fn add_rules(lab: &Lab, toml: &str) -> Result<()> {
    lab.sh_with(&format!("mkdir -p {RULES}; cat >{RULES}/test.toml"), toml).map(drop)
}

/// Waits until `status` has a pod of `app` in `state`, for a reason with `words`.
fn await_state(lab: &Lab, app: &str, state: &str, words: &str) -> Result<Value> {
    wait::until(&format!("{app} is {state}"), || {
        let status: Value =
            serde_json::from_str(&lab.try_sh("pod-recovery status -o json")?.stdout)?;
        let is_it = |item: &&Value| {
            item["name"].as_str().is_some_and(|name| name.starts_with(app))
                && item["state"] == state
                && item["reason"].to_string().contains(words)
        };
        let item = status["items"].as_array().and_then(|items| items.iter().find(is_it));
        item.cloned().with_context(|| format!("{status:#}"))
    })
}

/// Whether the app's only pod is still `uid`, and is not being deleted.
fn is_untouched(namespace: &Namespace<'_>, app: &str, uid: &Value) -> Result<bool> {
    let is_it = |pod: &Value| {
        pod["metadata"]["uid"] == *uid && pod["metadata"]["deletionTimestamp"].is_null()
    };
    Ok(matches!(namespace.app(app)?.as_slice(), [pod] if is_it(pod)))
}

/// `pod`, which is Ready while `test` succeeds, with `volume` on /probe.
fn ready_if(pod: Value, test: &str, volume: Value) -> Value {
    let probe = json!({"exec": {"command": ["sh", "-c", test]}, "periodSeconds": 1});
    let pod = with(pod, "spec.containers.0.readinessProbe", probe);
    let pod = with(
        pod,
        "spec.containers.0.volumeMounts",
        json!([{"name": "probe", "mountPath": "/probe"}]),
    );
    with(pod, "spec.volumes", json!([with(volume, "name", json!("probe"))]))
}

fn labelled_pods_are_restarted_once_in_each_boot_unless_a_guard_spares_them(
    namespace: &Namespace<'_>,
) -> Result<()> {
    const STATIC: &str = "/etc/kubernetes/manifests/static.json";
    let lab = namespace.lab;
    let shy =
        with(labelled(pod("shy")), "metadata.annotations", json!({"relight.dev/recover": "false"}));
    let annotations = shy["metadata"]["annotations"].clone();
    let machine = json!({"apiVersion": "example.com/v1", "kind": "Machine", "name": "m", "uid": "m", "controller": true});
    let mirrored = with(labelled(pod("static")), "metadata.namespace", json!(namespace.name));
    lab.sh_with(&format!("cat >{STATIC}"), &mirrored.to_string())?;
    namespace.apply(&[
        workload("Deployment", &keeping_a_log(labelled(pod("web"))), 1),
        workload("StatefulSet", &with_http_hook(labelled(pod("db"))), 1),
        workload("Deployment", &pod("bystander"), 1),
        with(workload("Deployment", &shy, 1), "spec.template.metadata.annotations", annotations),
        job(labelled(pod("working")), "OnFailure", "sleep 9999"),
        job(labelled(pod("done")), "Never", "true"),
        labelled(pod("bare")),
        with(labelled(pod("vm")), "metadata.ownerReferences", json!([machine])),
    ])?;
    let settled = || {
        for app in ["web", "db", "bystander", "shy", "working", "bare", "static", "vm"] {
            namespace.await_app(app)?;
        }
        namespace.kubectl("wait job/done --for=condition=complete --timeout=100s")?;
        namespace.list("pods")
    };
    let original = settled()?;
    forbid_new_pods(namespace)?;
    let mut pods = Vec::new();
    for _ in 0..2 {
        namespace.exec("deployment/web", "echo cut >/probe/log")?;
        lab.power_cycle()?;
        let summary = lab.await_log("pod-recovery", DONE)?;
        ensure!(summary == "3 pods restarted in this boot (3 recovered, 5 spared)", "{summary}");
        pods = settled()?;
        ensure!(
            replaced(&original, &pods).is_empty(),
            "replaced: {:?}",
            replaced(&original, &pods)
        );
        let log = namespace.exec("deployment/web", "xargs </probe/log")?;
        ensure!(log.starts_with("cut start hook term") && log.ends_with("start"), "{log}");
    }
    namespace.await_event("db-0", "from before the boot (restart-on-reboot)")?;
    namespace.exec("db-0", "grep url:/drain /probe/log")?;

    let boot = await_last_boot(lab)?;
    let history: Value = serde_json::from_str(&lab.sh("pod-recovery boots -o json")?)?;
    let last = history["items"].as_array().and_then(|items| items.last());
    ensure!(boot["previous_shutdown"] == "unclean" && last == Some(&boot), "{boot} {history}");
    lab.await_condition("pod-recovery", "False", "NoProblem", "3 PodRestarted")?;
    let repair = format!("Restarted {}/db-0 in place", namespace.name);
    Namespace { lab, name: "default".into() }.await_event(NODE, &repair)?;

    lab.sh("systemctl stop pod-recovery; systemctl restart kubelet; pod-recovery run --once; pod-recovery restart --boot-pass; systemctl start pod-recovery")?;
    ensure!(restarted(&pods, &settled()?).is_empty(), "a restart repeated the pass");
    lab.try_sh("pod-recovery status")?.expect(0, "3 recovered, 5 spared")?;
    lab.sh(&format!("rm {STATIC}")).map(drop)
}

fn pods_that_stay_unknown_or_unready_are_restarted_and_followed(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    let (openstack, unlisted) =
        (Namespace::create(lab, "openstack")?, Namespace::create(lab, "unlisted")?);
    // A folder in /run does not outlast the boot, and without it these pods cannot start again.
    let needy = |name| {
        with(
            pod(name),
            "spec.volumes",
            json!([{"name": "v", "hostPath": {"path": "/run/needed", "type": "Directory"}}]),
        )
    };
    let needy = |name| {
        with(
            needy(name),
            "spec.containers.0.volumeMounts",
            json!([{"name": "v", "mountPath": "/v"}]),
        )
    };
    let libvirt = |name| {
        let pod = with(pod(name), "metadata.labels.application", json!("libvirt"));
        daemon_set(&ready_if(pod, "test ! -e /probe/broken", json!({"emptyDir": {}})))
    };
    lab.sh(&format!(
        r"mkdir /run/needed /etc/k8s-post-recovery.d; printf '# ours\r\nnamespace=other {}\r\n' >/etc/k8s-post-recovery.d/a.conf
          printf 'RELIGHT_GRACE=12s\nRELIGHT_DEADLINE=5s\n' >/etc/relight/pod-recovery.env",
        namespace.name
    ))?;
    namespace.apply(&[
        workload("Deployment", &needy("lost"), 1),
        workload("Deployment", &pod("well"), 1),
        needy("bare"),
    ])?;
    unlisted.apply(&[workload("Deployment", &needy("foreign"), 1)])?;
    openstack.apply(&[libvirt("broken"), libvirt("sound")])?;
    let apps = [
        (namespace, "well"),
        (namespace, "bare"),
        (&unlisted, "foreign"),
        (&openstack, "sound"),
        (namespace, "lost"),
        (&openstack, "broken"),
    ];
    let uids =
        apps.iter().map(|(namespace, app)| namespace.await_app(app)).collect::<Result<Vec<_>>>()?;
    openstack.exec("daemonset/broken", "touch /probe/broken")?;

    lab.power_cycle()?;
    await_state(lab, "lost", "waiting", "it is Unknown")?;
    // Only in a namespace that the rule names is a pod deleted when its restart has not helped.
    await_state(lab, "lost", "failed", "did not help; it was deleted, and its replacement")?;
    for app in ["bare", "foreign"] {
        await_state(lab, app, "failed", "is not Ready after a restart in place")?;
    }
    namespace.await_event("bare", "NotRecovered")?;
    lab.try_sh("pod-recovery status")?.expect(3, "kubectl describe")?;
    lab.sh("mkdir /run/needed")?;
    ensure!(await_state(lab, "lost", "recovered", "")?["rule"] == "unknown");
    ensure!(await_state(lab, "broken", "recovered", "")?["rule"] == "libvirt");
    for (number, ((namespace, app), uid)) in apps.iter().zip(&uids).enumerate() {
        ensure!((namespace.await_app(app)? == *uid) == (number < 4), "{app}");
    }
    lab.try_sh("pod-recovery status")?.expect(0, "4 recovered")?;
    openstack.clear()?;
    unlisted.clear()?;
    lab.sh(RESET).map(drop)
}

fn rejected_pods_go_and_a_bare_one_only_if_a_rule_says_so(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    lab.kubectl(&format!("label node {NODE} lab/fit=yes"))?;
    let batch = job(choosy(pod("batch")), "OnFailure", "sleep 9999");
    namespace.apply(&[
        workload("Deployment", &choosy(pod("web")), 1),
        batch,
        choosy(pod("bare")),
    ])?;
    namespace.await_ready(3)?;
    lab.sh("sync -f /")?;
    lab.cut()?;
    lab.kubectl(&format!("label node {NODE} lab/fit-"))?;
    lab.boot_without(&["pod-recovery"])?;
    // The kubelet writes the status of this one only once, as it never had containers.
    namespace.apply(&[with(choosy(pod("late")), "spec.nodeName", json!(NODE))])?;
    wait::until("the kubelet has rejected all four", || {
        ensure!(namespace.list("pods --field-selector status.phase=Failed")?.len() == 4);
        Ok(())
    })?;
    lab.kubectl(&format!("label node {NODE} lab/fit=yes"))?;

    lab.try_sh("pod-recovery start")?.expect(3, "bare is stuck: it was rejected (NodeAffinity)")?;
    namespace.await_app("web")?;
    namespace.await_app("batch")?;
    await_state(lab, "web", "recovered", "NodeAffinity")?;
    ensure!(namespace.app("bare")?.len() == 1);

    add_rules(lab, "[rules.rejected]\nbare = true")?;
    lab.unmask_and_start("pod-recovery")?;
    for app in ["bare", "late"] {
        await_state(lab, app, "deleted", "nothing recreates it")?;
    }
    // Pairing a rejected pod with its replacement relies on this time, which comes from the API server.
    lab.sh(r#"grep '"rejectedAt": "' /run/relight/pod-recovery/boot.json"#)?;
    namespace.await_ready(2)?;
    lab.kubectl(&format!("label node {NODE} lab/fit-"))?;
    lab.sh(RESET).map(drop)
}

fn a_typo_holds_deletions_and_an_owner_whose_pods_keep_failing_is_given_up(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    let rule = deleting_rule(namespace, "1s");
    add_rules(lab, &rule)?;
    lab.sh(
        "echo RELIGHT_DEADLINE=1s >/etc/relight/pod-recovery.env; systemctl restart pod-recovery",
    )?;
    add_rules(lab, &rule.replace("grace", "grase"))?;
    lab.sh("systemctl restart pod-recovery")?;
    namespace.apply(&[daemon_set(&ready_if(pod("hopeless"), "false", json!({"emptyDir": {}})))])?;
    let held = lab.await_log("pod-recovery", "is held: it is not ready, but no pod is deleted")?;
    ensure!(held.contains("test.toml:5"), "{held}");
    lab.try_sh("pod-recovery status")?.expect(2, "test.toml:5")?;
    let deletions = || {
        let deletion = format!("Deleted {}/hopeless", namespace.name);
        anyhow::Ok(lab.journal("pod-recovery")?.matches(&deletion).count())
    };
    ensure!(deletions()? == 0);

    add_rules(lab, &rule)?;
    let last = await_state(lab, "hopeless", "stuck", "have failed 3 times")?;
    ensure!(deletions()? == 3);
    ensure!(namespace.app("hopeless")?.iter().any(|pod| pod["metadata"]["uid"] == last["uid"]));

    await_state(lab, "hopeless", "failed", "is not Ready")?;

    // The kubelet's credential cannot see that the DaemonSet has gone, so the operator has to say so.
    namespace.kubectl("delete daemonset hopeless")?;
    let missing = await_state(lab, "hopeless", "failed", "no replacement has come")?;
    let name = missing["name"].as_str().context("no name")?;
    lab.sh(&format!("pod-recovery dismiss {}/{name}; {RESET}", namespace.name))?;
    lab.await_condition("pod-recovery", "False", "NoProblem", "")
}

fn a_deleted_pod_that_is_never_replaced_needs_attention(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    let unready = ready_if(pod("short"), "false", json!({"emptyDir": {}}));
    namespace.apply(&[workload("Deployment", &unready, 1)])?;
    let name = wait::until("it has a pod", || {
        let pods = namespace.app("short")?;
        pods.first()
            .and_then(|pod| pod["metadata"]["name"].as_str())
            .map(String::from)
            .context("none")
    })?;
    forbid_new_pods(namespace)?;
    add_rules(lab, &deleting_rule(namespace, "0s"))?;
    lab.sh(
        "echo RELIGHT_DEADLINE=1s >/etc/relight/pod-recovery.env; systemctl restart pod-recovery",
    )?;

    let dismiss = format!("pod-recovery dismiss {}/{name}", namespace.name);
    lab.await_log("pod-recovery", &dismiss)?;
    lab.try_sh("pod-recovery status")?.expect(3, "no replacement has come")?;
    lab.await_condition("pod-recovery", "True", "ReplacementMissing", &dismiss)?;
    lab.sh(&format!("{dismiss}; pod-recovery status; {RESET}"))?;
    lab.await_condition("pod-recovery", "False", "NoProblem", "PodDeleted")
}

fn the_gate_holds_through_a_kill_and_an_outage_and_can_time_out(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    let system = Namespace { lab, name: "kube-system".into() };
    let run = json!({"hostPath": {"path": "/run/sriov", "type": "DirectoryOrCreate"}});
    let open = "mkdir -p /run/sriov; touch /run/sriov/up";
    lab.sh(open)?;
    system.apply(&[daemon_set(&ready_if(pod("sriovdp"), "test -e /probe/up", run))])?;
    let web = if lab.has_kvm { asking_for(pod("web"), KVM) } else { pod("web") };
    namespace.apply(&[workload("Deployment", &labelled(web), 1)])?;
    let (plugin, web) = (system.await_app("sriovdp")?, namespace.await_app("web")?);

    lab.power_cycle()?;
    await_state(lab, "sriovdp", "restarting", "has not come up")?;
    lab.sh("systemctl kill -s KILL pod-recovery")?;
    lab.set_api(false)?;
    lab.await_log("pod-recovery", "The API server cannot be reached")?;
    lab.set_api(true)?;
    await_state(lab, "web", "waiting", "the gate sriov")?;
    ensure!(is_untouched(namespace, "web", &web)?, "it did not wait");
    lab.sh(open)?;
    let summary = lab.await_log("pod-recovery", DONE)?;
    ensure!(summary == "2 pods restarted in this boot (2 recovered)", "{summary}");
    ensure!(system.await_app("sriovdp")? == plugin, "the plugin's pod was deleted");
    ensure!(
        (namespace.await_app("web")? != web) == lab.has_kvm,
        "only a device calls for a new pod"
    );

    add_rules(lab, "[gates.sriov]\ntimeout = '2s'")?;
    lab.power_cycle()?;
    await_state(lab, "web", "recovered", "")?;
    lab.try_sh("pod-recovery status")?.expect(3, "GateTimedOut")?;
    lab.sh(open)?;
    wait::until("nothing needs attention", || lab.sh("pod-recovery status"))?;
    system.kubectl("delete daemonset sriovdp --cascade=foreground")?;
    lab.sh(RESET).map(drop)
}

fn a_pod_that_waits_for_its_driver_is_only_reported(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    let db = labelled(manifests::mounting(pod("db"), "data"));
    namespace.apply(&[manifests::claim("data", "16Mi"), workload("StatefulSet", &db, 1)])?;
    let uid = namespace.await_app("db")?;
    lab.sh("echo RELIGHT_GRACE=2s >/etc/relight/pod-recovery.env; systemctl stop pod-recovery; sync -f /")?;
    lab.cut()?;
    lab.boot_without(&["csi-plugin"])?;
    await_state(lab, "db", "held", "waits for the CSI driver local.csi.relight.dev")?;
    ensure!(is_untouched(namespace, "db", &uid)?);

    lab.unmask_and_start("csi-plugin")?;
    await_state(lab, "db", "recovered", "")?;
    ensure!(namespace.await_app("db")? == uid);
    ensure!(await_last_boot(lab)?["previous_shutdown"] == "unknown", "the daemon was stopped");
    lab.sh(RESET).map(drop)
}

fn on_a_cordoned_node_pods_stay_until_it_is_uncordoned(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    namespace.apply(&[workload("Deployment", &labelled(pod("web")), 1)])?;
    namespace.await_ready(1)?;
    lab.kubectl("cordon node1")?;
    shut_down(lab)?;
    lab.boot()?;
    lab.await_log("pod-recovery", "cordoned")?;
    let before = namespace.await_ready(1)?;
    lab.try_sh("pod-recovery status")?.expect(3, "NodeUnschedulable")?;
    ensure!(!lab.journal("pod-recovery")?.contains("in place"), "it did not wait");

    lab.kubectl("uncordon node1")?;
    lab.await_log("pod-recovery", DONE)?;
    ensure!(restarted(&before, &namespace.await_ready(1)?) == ["web"]);
    ensure!(await_last_boot(lab)?["previous_shutdown"] == "clean");
    Ok(())
}

fn a_credential_that_is_missing_and_then_rotated_is_picked_up(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    let run =
        "pod-recovery run --kubeconfig /run/joining/kubelet.conf --run-dir /run/joining/state";
    lab.try_sh(&format!("{run} --once"))?.expect(0, "nothing to recover")?;
    lab.sh(&format!("systemd-run --collect -p Type=notify -u joining -E RELIGHT_STATE_DIR=/run/joining/state -E RELIGHT_STATUS_DIR=/run/joining {run}"))?;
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

    // A day of uptime, as when Relight is installed on a node that is at work. The node lacks
    // CAP_SYS_TIME, and in a user namespace that covers this offset but not the clock.
    let run = "env RELIGHT_STATE_DIR=/run/forced/state RELIGHT_STATUS_DIR=/run/forced unshare --map-root-user --time --boottime 86400 pod-recovery run --run-dir /run/forced";
    lab.try_sh(&format!("{run} --once"))?.expect(0, "first started long after this boot")?;
    lab.try_sh(&format!("{run} --once --boot-pass --dry-run"))?.expect(0, "would restart")?;
    lab.sh(&format!("systemd-run --collect -u forced {run} --boot-pass"))?;
    lab.await_log("forced", "disruption budget")?;
    ensure!(restarted(&before, &namespace.ready_pods(1)?).is_empty(), "the budget was broken");

    lab.sh("systemctl stop forced")?;
    namespace.kubectl("delete poddisruptionbudget web")?;
    // A month later, that pass is over unless it is forced again.
    let later = run.replace("86400", "2600000");
    lab.try_sh(&format!("{later} --once"))?.expect(3, "the boot pass ended without its restart")?;
    ensure!(restarted(&before, &namespace.ready_pods(1)?).is_empty(), "it was restarted late");
    lab.sh(&format!("{later} --once --boot-pass"))?;
    let after = namespace.ready_pods(1)?;
    ensure!(restarted(&before, &after) == ["web"] && replaced(&before, &after).is_empty());
    lab.sh("rm -r /run/forced").map(drop)
}

fn the_old_verbs_work_and_a_bad_rule_stops_everything(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    lab.sh("mkdir /etc/k8s-post-recovery.d; ln -s gone /etc/k8s-post-recovery.d/dangling.conf")?;
    lab.sh("pod-recovery stop; pod-recovery reset; systemctl is-active pod-recovery")?;
    for verb in ["start", "restart", "reload", "force-reload"] {
        lab.try_sh(&format!("pod-recovery {verb} --run-dir /run/verbs"))?.expect(0, DONE)?;
    }
    add_rules(lab, "[rules.unknown]\n\ngrace = 3")?;
    lab.try_sh("rm -r /run/verbs; pod-recovery start --run-dir /run/verbs")?
        .expect(2, "test.toml:3")?;
    lab.sh(&format!("test ! -e /run/verbs; {RESET}")).map(drop)
}
