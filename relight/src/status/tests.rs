//! `relight status`, with scripts in the place of the daemons.

use std::time::Duration;

use common::problem::CommonCode::*;

use super::*;
use crate::testing::{FakeNode, codes};

fn error(code: impl common::problem::Code, object: &str, message: &str) -> Problem {
    Problem::error(code, object, message, "Correct it.")
}

fn states(report: &Report<Verdict>) -> Vec<State> {
    report.items.iter().map(|verdict| verdict.state).collect()
}

#[test]
fn a_stopped_runtime_is_one_problem_and_hides_only_what_it_can_explain() {
    let node = FakeNode::with_daemons_enabled();
    let api = |effect| error(ApiServerUnreachable, "api-server", effect);
    let runtime = |effect| error(RuntimeUnreachable, "/run/a.sock", effect);
    let mut damage = api("It is damaged.");
    damage.code = "VolumeNeedsRepair".into();
    node.reports("orphan-reaper", &[api("No folder goes."), runtime("No lease goes.")]);
    node.reports("plugin-watcher", &[error(KubeletUnreachable, "/kubelet", "It is down.")]);
    node.reports("csi-plugin", &[damage, api("No claim is served.")]);
    node.reports("pod-recovery", &[runtime("No pod restarts."), api("No pod is seen.")]);

    let (report, effects) = report(&node.host);
    assert_eq!(codes(&report.problems), ["RuntimeUnreachable", "VolumeNeedsRepair"]);
    assert_eq!(codes(&effects), ["KubeletUnreachable", "ApiServerUnreachable"]);
    assert_eq!(
        report.summary,
        "The node has 2 problems. Left out as likely effects: KubeletUnreachable, ApiServerUnreachable."
    );
}

#[test]
fn a_damaged_database_comes_before_the_runtime_that_it_keeps_down() {
    let node = FakeNode::with_daemons_enabled();
    let runtime = error(RuntimeUnreachable, "/run/a.sock", "It is down.");
    let mut damage = runtime.clone();
    damage.code = "DatabaseDamaged".into();
    node.reports("orphan-reaper", &[runtime]);
    node.reports("runtime-recovery", &[damage]);
    assert_eq!(codes(&report(&node.host).0.problems), ["DatabaseDamaged", "RuntimeUnreachable"]);
}

#[test]
fn a_shared_credential_is_one_problem_and_another_credential_is_a_second() {
    let node = FakeNode::with_daemons_enabled();
    node.reports("orphan-reaper", &[error(CredentialMissing, "/kubelet.conf", "No folder goes.")]);
    node.reports("csi-plugin", &[error(CredentialMissing, "/csi.conf", "No claim is served.")]);
    node.reports("pod-recovery", &[error(CredentialMissing, "/kubelet.conf", "No pod is seen.")]);
    let objects: Vec<_> = report(&node.host).0.problems.into_iter().map(|it| it.object).collect();
    assert_eq!(objects, ["/kubelet.conf", "/csi.conf"]);
}

#[test]
fn a_warning_neither_hides_nor_replaces_an_error() {
    let node = FakeNode::with_daemons_enabled();
    let warning = |code| Problem::warning(code, "a", "It is slow.", "Wait.");
    node.reports("orphan-reaper", &[warning(RuntimeUnreachable), warning(ApiServerUnreachable)]);
    node.reports("csi-plugin", &[error(ApiServerUnreachable, "a", "It is down.")]);
    let problems = report(&node.host).0.problems;
    assert_eq!(codes(&problems), ["ApiServerUnreachable", "RuntimeUnreachable"]);
    assert!(problems[0].needs_attention());
}

#[test]
fn a_disabled_daemon_is_no_problem_unless_all_are_disabled() {
    let node = FakeNode::with_daemons();
    node.reports("kvm-device-plugin", &[error(PluginNotRegistered, "kvm", "There is no KVM.")]);
    assert_eq!(codes(&report(&node.host).0.problems), ["NodeNotProtected"]);

    node.host.run("systemctl", &["enable", "--now", "orphan-reaper"]).unwrap();
    let (report, _) = report(&node.host);
    assert_eq!(states(&report)[1..3], [State::Ok, State::Disabled]);
    assert_eq!(report.problems, []);

    let has_volume = serde_json::json!({"summary": "", "items": [{}], "problems": []});
    node.answers("csi-plugin", "status", &has_volume);
    assert_eq!(codes(&super::report(&node.host).0.problems), ["VolumesNotServed"]);
}

#[test]
fn a_node_without_daemons_is_not_protected() {
    let problems = report(&FakeNode::new().host).0.problems;
    assert!(problems[0].message.starts_with("No daemon is installed"), "{problems:?}");
}

#[test]
fn a_daemon_that_hangs_fails_or_prints_nonsense_is_one_problem_each() {
    let mut node = FakeNode::with_daemons_enabled();
    node.host.timeout = Duration::from_secs(5);
    node.program("orphan-reaper", "exec tail -f /dev/null");
    node.program("plugin-watcher", "echo 'plugin-watcher: the disk is gone' >&2; exit 1");
    node.program("csi-plugin", r#"echo '{"summary": "", "items": []}'; exit 3"#);

    let (report, _) = report(&node.host);
    assert_eq!(states(&report)[5..7], [State::Unknown, State::Ok]);
    assert_eq!(codes(&report.problems), ["CommandTimedOut", "CommandFailed", "CommandFailed"]);
    assert_eq!(
        report.problems[1].message,
        "`plugin-watcher status -o json` failed (the disk is gone), so its state is unknown."
    );
    assert!(report.problems[2].message.contains("install the same release"));
}

#[test]
fn a_mistake_in_the_shared_settings_is_said_once() {
    let node = FakeNode::with_daemons_enabled();
    for name in daemon::ALL {
        node.program(name, &format!("echo '{name}: relight.env:3: no value' >&2; exit 2"));
    }
    let problems = report(&node.host).0.problems;
    assert_eq!(codes(&problems), ["InvalidSettings"]);
    assert!(problems[0].message.contains("relight.env:3"));
}
