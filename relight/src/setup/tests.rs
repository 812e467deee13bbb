//! `relight setup` and its undoing, in a temporary folder with each distribution's layout.

use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use clap::Parser;
use common::problem::{CommonCode, Problem};
use common::report::Report;
use common::settings::UsageError;
use serde_json::json;

use super::steps::{Step, StepResult};
use crate::cli::{Cli, Verb};
use crate::testing::{FakeNode, codes};

const SETTINGS: &str = "/etc/relight/relight.env";
const K3S_KUBELET: &str = "/var/lib/rancher/k3s/agent/kubelet.kubeconfig";
const K3S_ADMIN: &str = "/etc/rancher/k3s/k3s.yaml";
const FORMAT_1: &str = include_str!("../../fixtures/settings-format-1.env");

fn setup(node: &FakeNode, flags: &str) -> anyhow::Result<Report<Step>> {
    let line = format!("relight setup {flags}");
    let Verb::Setup(options) = Cli::try_parse_from(line.split_whitespace())?.verb else { panic!() };
    if options.undo {
        super::undo(&node.host, &options)
    } else {
        super::apply(&node.host, &options)
    }
}

fn k3s_server() -> FakeNode {
    let node = FakeNode::with_daemons();
    node.write(K3S_KUBELET, "");
    node.write(K3S_ADMIN, "");
    node
}

/// A node that was set up, and has since left its cluster, so that there is no Node to clear.
fn former_k3s_server(settings: Option<&str>) -> FakeNode {
    let node = k3s_server();
    settings.inspect(|text| node.write(SETTINGS, text));
    setup(&node, "").unwrap();
    fs_err::remove_file(node.host.path(K3S_KUBELET)).unwrap();
    node.take_changes();
    node
}

fn has_volume(node: &FakeNode, mounts: &[&str]) {
    let volume = json!({"volume": "pvc-1", "namespace": "shop", "claim": "data", "mounts": mounts});
    node.answers(
        "csi-plugin",
        "status",
        &json!({"summary": "", "items": [volume], "problems": []}),
    );
}

#[test]
fn each_distribution_is_recognised_and_gets_its_settings_and_its_administrators_kubeconfig() {
    let snap = "/var/snap/microk8s/current/credentials";
    for (name, kubelet, admin) in [
        ("kubeadm", "/etc/kubernetes/kubelet.conf", "/etc/kubernetes/admin.conf"),
        ("k3s", K3S_KUBELET, K3S_ADMIN),
        ("rke2", "/var/lib/rancher/rke2/agent/kubelet.kubeconfig", "/etc/rancher/rke2/rke2.yaml"),
        ("k0s", "/var/lib/k0s/kubelet.conf", "/var/lib/k0s/pki/admin.conf"),
        ("microk8s", &format!("{snap}/kubelet.config"), &format!("{snap}/client.config")),
    ] {
        let node = FakeNode::with_daemons();
        for path in [kubelet, admin, "/dev/kvm"] {
            node.write(path, "");
        }
        let report = setup(&node, "").unwrap();
        assert_eq!(report.summary, format!("This {name} node is set up. csi-plugin is well."));
        let mut expected = vec![format!("csi-plugin setup --kubeconfig {admin}")];
        let enabled =
            crate::daemon::ALL.into_iter().filter(|it| *it != "etcd-recovery" || name == "kubeadm");
        expected.extend(enabled.map(|it| format!("systemctl enable --now {it}")));
        expected.push("sync --file-system /etc /usr".into());
        assert_eq!(node.take_changes(), expected);
        if name == "kubeadm" {
            assert!(!node.host.path(SETTINGS).exists());
        } else {
            assert!(node.read(SETTINGS).contains(&format!("\nRELIGHT_KUBECONFIG={kubelet} ")));
            assert_eq!(node.read(SETTINGS).lines().count(), 5);
        }
    }
}

#[test]
fn a_container_with_cri_o_gets_neither_clock_guard_nor_runtime_recovery() {
    let node = FakeNode::with_daemons();
    for path in [K3S_KUBELET, K3S_ADMIN, "/run/systemd/container", "/run/crio/crio.sock"] {
        node.write(path, "");
    }
    let steps = setup(&node, "").unwrap().items;
    let skipped = steps.iter().filter(|step| step.result == StepResult::Skipped);
    let skipped: Vec<_> = skipped.map(|step| step.object.as_str()).collect();
    assert_eq!(skipped, ["clock-guard", "runtime-recovery", "etcd-recovery", "kvm-device-plugin"]);
}

#[test]
fn with_no_distribution_or_two_it_changes_nothing_until_one_is_named() {
    let node = FakeNode::with_daemons();
    assert!(setup(&node, "").unwrap_err().is::<UsageError>());
    node.write(K3S_KUBELET, "");
    node.write("/etc/kubernetes/kubelet.conf", "");
    assert!(setup(&node, "").unwrap_err().to_string().contains("kubeadm and k3s"));
    assert!(setup(&node, "--distribution k3s --kubeconfig /no/such/file").is_err());
    assert!(node.take_changes().is_empty() && !node.host.path(SETTINGS).exists());

    setup(&node, "--distribution k3s").unwrap();
    assert!(node.read(SETTINGS).contains(K3S_KUBELET));
}

#[test]
fn a_dry_run_changes_nothing_and_says_where_volumes_would_lie() {
    let node = k3s_server();
    node.write("/etc/relight/csi-plugin.env", "RELIGHT_POOL=/data/volumes\n");
    let report = setup(&node, "--dry-run").unwrap();
    assert!(report.summary.contains("would lie in /data/volumes, which has"), "{report:?}");
    assert_eq!(report.items.iter().filter(|step| step.result == StepResult::Planned).count(), 8);
    assert!(node.take_changes().is_empty() && !node.host.path(SETTINGS).exists());

    setup(&node, "").unwrap();
    node.take_changes();
    assert_eq!(setup(&node, "--undo --dry-run").unwrap().problems, []);
    assert!(node.take_changes().is_empty() && node.host.path(SETTINGS).exists());
}

#[test]
fn a_second_run_neither_edits_the_settings_nor_restarts_a_daemon() {
    let node = k3s_server();
    setup(&node, "").unwrap();
    let settings = node.read(SETTINGS);
    node.take_changes();
    setup(&node, "").unwrap();
    assert_eq!(node.read(SETTINGS), settings);
    assert!(!node.take_changes().iter().any(|command| command.starts_with("systemctl")));
}

#[test]
fn a_daemon_that_runs_is_restarted_for_new_settings() {
    let node = k3s_server();
    node.host.run("systemctl", &["enable", "--now", "pod-recovery"]).unwrap();
    setup(&node, "").unwrap();
    let restarts = node.take_changes().into_iter().filter(|command| command.contains("restart"));
    assert_eq!(Vec::from_iter(restarts), ["systemctl restart pod-recovery"]);
}

#[test]
fn a_daemon_that_is_skipped_masked_or_without_its_device_is_not_enabled() {
    let node = k3s_server();
    node.write("/units/plugin-watcher.masked", "");
    setup(&node, "--skip clock-guard,csi-plugin,pod-recovery,runtime-recovery").unwrap();
    assert_eq!(
        node.take_changes(),
        ["systemctl enable --now orphan-reaper", "sync --file-system /etc /usr"]
    );
    let all = crate::daemon::ALL.join(",");
    assert_eq!(setup(&node, &format!("--skip {all}")).unwrap().problems, []);
    let report = setup(&FakeNode::new(), "--distribution k3s").unwrap();
    assert_eq!(codes(&report.problems), ["NodeNotProtected"]);
}

#[test]
fn a_step_that_fails_is_reported_and_the_others_go_on() {
    let node = k3s_server();
    node.write("/answers/csi-plugin.setup.error", "csi-plugin: the API server is down");
    let report = setup(&node, "").unwrap();
    assert_eq!(codes(&report.problems), ["CommandFailed"]);
    assert!(report.summary.starts_with("This k3s node is only partly set up."));
    assert!(node.take_changes().contains(&"systemctl enable --now pod-recovery".into()));
}

#[test]
fn a_worker_is_told_what_to_run_until_it_has_its_credential() {
    let node = FakeNode::with_daemons();
    let kubelet = "clusters: [{name: c, cluster: {server: 'https://api.example.com:6443'}}]";
    node.write("/etc/kubernetes/kubelet.conf", kubelet);
    let problems = setup(&node, "").unwrap().problems;
    assert_eq!(codes(&problems), ["AdminKubeconfigMissing"]);
    assert_eq!(
        problems[0].command.as_deref().unwrap(),
        "csi-plugin setup --kubeconfig /etc/kubernetes/admin.conf --node-name edge-1 \
         --node-kubeconfig edge-1.kubeconfig --server https://api.example.com:6443 && \
         scp -p edge-1.kubeconfig root@edge-1:/etc/relight/csi-plugin.kubeconfig && rm edge-1.kubeconfig"
    );
    assert!(node.take_changes().contains(&"systemctl enable --now csi-plugin".into()));

    node.write("/etc/relight/csi-plugin.kubeconfig", "");
    assert_eq!(setup(&node, "").unwrap().problems, []);

    node.reports("csi-plugin", &[Problem::warning(CommonCode::NodeReportRefused, "", "", "")]);
    assert_eq!(codes(&setup(&node, "").unwrap().problems), ["AdminKubeconfigMissing"]);
}

#[test]
fn a_node_whose_pool_is_unavailable_is_not_called_set_up() {
    let node = k3s_server();
    let waiting = Problem::error(CommonCode::PluginNotRegistered, "", "", "");
    let mut pool = waiting.clone();
    pool.code = "PoolUnavailable".into();
    node.reports("csi-plugin", &[waiting, pool]);
    let report = setup(&node, "").unwrap();
    assert_eq!(codes(&report.problems), ["PoolUnavailable"]);
    assert!(report.summary.contains("only partly set up"), "{}", report.summary);
}

#[test]
fn format_1_is_what_is_written_and_undo_leaves_just_the_operators_lines() {
    let own = "# Site 7\nRELIGHT_CNI_CONFIG=/etc/cni/net.d\nRELIGHT_CNI_ROOT=/var/lib/cni\n";
    let node = former_k3s_server(Some(own.trim_end()));
    assert_eq!(node.read(SETTINGS), FORMAT_1);
    setup(&node, "--undo").unwrap();
    assert_eq!(node.read(SETTINGS), own);
}

#[test]
fn a_line_that_the_operator_has_edited_outlasts_setup_and_undo() {
    let node = former_k3s_server(None);
    node.write(SETTINGS, &node.read(SETTINGS).replace("=/var/lib/kubelet", "=/data/kubelet"));
    setup(&node, "--distribution k3s").unwrap();
    setup(&node, "--undo").unwrap();
    assert_eq!(
        node.read(SETTINGS),
        "RELIGHT_KUBELET_ROOT=/data/kubelet  # relight setup, format 1\n"
    );
}

#[test]
fn a_settings_file_keeps_its_link_its_mode_and_its_line_ends() {
    let node = k3s_server();
    node.write("/site.env", "\u{feff}RELIGHT_NODE_NAME=a\r\n");
    let target = node.host.path("/site.env");
    fs_err::set_permissions(&target, PermissionsExt::from_mode(0o640)).unwrap();
    symlink(&target, node.host.path(SETTINGS)).unwrap();
    setup(&node, "").unwrap();
    assert!(node.read("/site.env").starts_with("\u{feff}RELIGHT_NODE_NAME=a\r\nRELIGHT_KUBELET_"));
    assert_eq!(target.metadata().unwrap().mode() & 0o777, 0o640);
}

#[test]
fn a_settings_file_that_cannot_be_edited_safely_stops_setup_before_any_change() {
    for content in [&b"RELIGHT_NODE_NAME\n"[..], b"\xff\xfeA\0=\x001\0"] {
        let node = k3s_server();
        fs_err::write(node.host.path(SETTINGS), content).unwrap();
        assert!(setup(&node, "").unwrap_err().is::<UsageError>());
        assert_eq!(fs_err::read(node.host.path(SETTINGS)).unwrap(), content);
        assert!(node.take_changes().is_empty());
    }
}

#[test]
fn undo_disables_the_daemons_removes_its_own_file_and_can_be_repeated() {
    let node = former_k3s_server(None);
    has_volume(&node, &[]);
    assert_eq!(codes(&setup(&node, "--undo").unwrap().problems), ["VolumesKept"]);
    let disabled =
        ["pod-recovery", "csi-plugin", "plugin-watcher", "runtime-recovery", "orphan-reaper"];
    assert_eq!(
        node.take_changes()[..5],
        disabled.map(|it| format!("systemctl disable --now {it}"))
    );
    assert!(!node.host.path(SETTINGS).exists());
    assert!(setup(&node, "--undo").unwrap().items.iter().all(|it| it.result != StepResult::Done));
}

#[test]
fn undo_refuses_while_a_pod_uses_a_volume_and_warns_if_it_is_forced() {
    let node = former_k3s_server(None);
    has_volume(&node, &["/var/lib/kubelet/pods/1/mount"]);
    let problems = setup(&node, "--undo").unwrap().problems;
    assert_eq!((codes(&problems), &*problems[0].object), (vec!["VolumesInUse"], "shop/data"));
    assert!(problems[0].needs_attention() && node.take_changes().is_empty());

    let problems = setup(&node, "--undo --force").unwrap().problems;
    assert_eq!(codes(&problems), ["VolumesInUse", "VolumesKept"]);
    assert!(node.take_changes().contains(&"systemctl disable --now csi-plugin".into()));
}

#[test]
fn undo_refuses_if_it_cannot_tell_whether_pods_use_volumes() {
    let node = former_k3s_server(None);
    node.write("/answers/csi-plugin.status.error", "the pool is unreadable");
    assert_eq!(codes(&setup(&node, "--undo").unwrap().problems), ["CommandFailed"]);
    assert!(node.take_changes().is_empty());
}

#[test]
fn undo_keeps_the_settings_for_another_try_if_the_node_cannot_be_cleared() {
    let node = former_k3s_server(None);
    node.write(K3S_KUBELET, "this is no kubeconfig");
    assert_eq!(codes(&setup(&node, "--undo").unwrap().problems), ["NodeConditionsLeft"]);
    assert!(node.read(SETTINGS).contains(K3S_KUBELET));
}
