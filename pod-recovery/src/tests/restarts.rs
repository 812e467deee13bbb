//! When a pod is restarted in place, and when it is deleted.

use super::*;
use crate::decide::guards::{self, waits_for_neighbour};
use crate::decide::restarts;
use crate::ledger::{Phase, Restart};
use crate::rules::Method;

const IN_PLACE: Option<(Verdict, Method)> = Some((Verdict::Restart, Method::InPlace));
const DELETE: Option<(Verdict, Method)> = Some((Verdict::Restart, Method::Delete));

/// An unlabelled pod that the boot has left Unknown.
fn unknown(namespace: &str, changes: &[(&str, Value)]) -> Pod {
    let base = [
        ("/metadata/labels", json!({})),
        ("/metadata/namespace", json!(namespace)),
        ("/status", json!({"phase": "Unknown"})),
    ];
    pod("a", &[&base, changes].concat())
}

fn with_container(id: &str, changes: &[(&str, Value)]) -> Pod {
    let container = [("/status/containerStatuses/0/containerID", json!(format!("cri-o://{id}")))];
    pod("a", &[&container, changes].concat())
}

impl Node {
    fn plan(&mut self, seconds: u64) -> Option<(Verdict, Method)> {
        self.decide(clock(seconds), |it| (it.verdict, it.method)).first().copied()
    }

    /// Removes the first pod's sandboxes.
    fn restart_in_place(&mut self, seconds: u64) {
        let (pod, now) = (&self.pods[0], Duration::from_secs(seconds));
        let in_a_row = 1 + restarts::in_a_row(self.ledger.restarts.get(&pod.uid), now);
        let restart =
            Restart { phase: Phase::Starting, in_a_row, ..Restart::new(pod, "", "", now) };
        self.ledger.restarts.insert(pod.uid.clone(), restart);
    }
}

#[test]
fn a_labelled_pod_is_restarted_in_place_once_after_its_first_start_and_never_deleted() {
    let mut node = Node::new("", vec![pod("a", &[])]);
    assert!(matches!(node.verdict(0), Some(Verdict::Wait(_))), "its container is the last boot's");
    node.pods = vec![with_container("first", &[])];
    assert_eq!(node.plan(1), IN_PLACE);

    node.restart_in_place(1);
    assert_eq!((node.plan(2), node.states(2)), (None, vec![PodState::Restarting]));
    assert_eq!((node.plan(121), node.states(121)), (None, vec![PodState::Failed]));
    node.pods = vec![with_container("second", &[])];
    assert_eq!((node.plan(122), node.states(122)), (None, vec![PodState::Recovered]));
}

#[test]
fn a_pod_that_a_restart_would_end_is_never_restarted_in_place() {
    let policy = "/spec/restartPolicy";
    let once = json!([{"name": "c", "restartPolicy": "Never"}]);
    for change in [
        (KIND, json!("Job")),
        (policy, json!("Never")),
        (policy, json!("OnFailure")),
        ("/spec/containers", once.clone()),
        ("/spec/initContainers", once),
    ] {
        let rule = "rules.unknown = { bare = true, owners = ['Job'] }";
        let mut node = Node::new(rule, vec![unknown("shop", std::slice::from_ref(&change))]);
        node.verdict(0);
        assert_eq!(node.verdict(GRACE), Some(Verdict::Stuck), "{change:?}");
    }
}

#[test]
fn the_guards_of_a_deletion_hold_for_a_restart_in_place_except_that_the_pod_may_be_bare() {
    for (change, expected) in [
        (("/metadata/ownerReferences", json!([])), Verdict::Restart),
        ((KIND, json!("VirtualMachineInstance")), Verdict::Stuck),
        (("/metadata/annotations", json!({"kubernetes.io/config.mirror": "a"})), Verdict::Stuck),
        (("/metadata/annotations", json!({"relight.dev/recover": "false"})), Verdict::Stuck),
        (("/metadata/deletionTimestamp", json!("1")), Verdict::Stuck),
    ] {
        let mut node = Node::new("", vec![unknown("shop", std::slice::from_ref(&change))]);
        node.verdict(0);
        assert_eq!(node.plan(GRACE), Some((expected, Method::InPlace)), "{change:?}");
    }
}

#[test]
fn a_pod_that_the_restart_did_not_help_is_deleted_only_in_a_namespace_that_is_named() {
    let bare = [("/metadata/ownerReferences", json!([]))];
    for (toml, pod, expected) in [
        ("", unknown("openstack", &[]), DELETE),
        ("", unknown("shop", &[]), None),
        ("", unknown("openstack", &bare), None),
        ("rules.unknown.namespaces = ['shop']", unknown("shop", &[]), DELETE),
        ("rules.unknown.escalate = ['*']", unknown("shop", &[]), DELETE),
        ("rules.unknown.escalate = []", unknown("openstack", &[]), None),
        (
            "rules.unknown.enabled = false\nrules.all = { namespaces = ['shop'], state = 'any' }",
            unknown("shop", &[]),
            None,
        ),
    ] {
        let mut node = Node::new(toml, vec![pod]);
        node.verdict(0);
        assert_eq!(node.plan(GRACE), IN_PLACE, "{toml}");
        node.restart_in_place(GRACE);
        assert_eq!(node.plan(GRACE + 119), None, "{toml}");
        assert_eq!(node.plan(GRACE + 120), expected, "{toml}");
        let state = if expected.is_some() { PodState::Pending } else { PodState::Failed };
        assert_eq!(node.states(GRACE + 120), [state], "{toml}");
    }
}

#[test]
fn a_pod_is_deleted_at_once_for_a_rejection_for_devices_behind_a_gate_or_if_a_rule_asks() {
    let limits = |name: &str| json!([{"resources": {"limits": {name: "1"}}}]);
    let device = ("/spec/containers", limits("intel.com/sriov"));
    let plugin = || {
        let place = [
            ("/metadata/labels", json!({"app": "sriovdp"})),
            ("/metadata/namespace", json!("kube-system")),
        ];
        pod("plugin", &place)
    };
    let bare = ("/metadata/ownerReferences", json!([]));
    for (toml, pods, expected) in [
        ("", vec![rejected("a")], DELETE),
        ("rules.restart-on-reboot.action = 'delete'", vec![pod("a", &[])], DELETE),
        (
            "rules.x = { namespaces = ['openstack'], state = 'any', action = 'delete' }",
            vec![pod("a", &[])],
            DELETE,
        ),
        ("", vec![pod("a", std::slice::from_ref(&device)), plugin()], DELETE),
        ("", vec![pod("a", &[("/spec/resourceClaims", json!([{}]))]), plugin()], DELETE),
        ("", vec![pod("a", std::slice::from_ref(&device))], IN_PLACE),
        ("", vec![pod("a", &[device.clone(), bare]), plugin()], IN_PLACE),
        ("", vec![pod("a", &[("/spec/containers", limits("memory"))]), plugin()], IN_PLACE),
    ] {
        let mut node = Node::started(toml, pods);
        assert_eq!(node.plan(0), expected, "{toml} {:?}", node.pods);
    }
}

#[test]
fn a_pod_that_keeps_failing_again_is_given_up_after_three_restarts() {
    let mut node = Node::new("", vec![]);
    let well = |id: u64| with_container(&id.to_string(), &[("/metadata/labels", json!({}))]);
    let relapse = |node: &mut Node, seconds| {
        node.pods = vec![well(seconds)];
        node.verdict(seconds);
        node.pods = vec![unknown("shop", &[])];
        node.verdict(seconds);
        node.verdict(seconds + GRACE)
    };
    for seconds in [0, 200, 400] {
        assert_eq!(relapse(&mut node, seconds), Some(Verdict::Restart));
        node.restart_in_place(seconds + GRACE);
    }
    assert_eq!(relapse(&mut node, 600), Some(Verdict::Stuck));
    assert_eq!(node.verdict(9000), Some(Verdict::Stuck));
    assert_eq!(relapse(&mut node, 9000), Some(Verdict::Restart), "its last restart is long ago");
}

#[test]
fn a_restart_that_was_interrupted_is_resumed_only_within_its_deadline() {
    for (seconds, expected) in [(149, Phase::Stopping), (150, Phase::Failed)] {
        let mut node = Node::started("", vec![pod("a", &[])]);
        node.ledger
            .restarts
            .insert("a".into(), Restart::new(&node.pods[0], "", "", Duration::ZERO));
        node.at(Clock { watched: Duration::ZERO, ..clock(seconds) });
        assert_eq!(node.ledger.restarts["a"].phase, expected);
    }
}

#[test]
fn a_ready_pod_waits_until_its_restarted_neighbour_is_back() {
    let mut node = Node::started("", vec![pod("a", &[]), pod("b", &[])]);
    node.restart_in_place(0);
    let waits = |node: &Node, changes| waits_for_neighbour(&node.ledger, &pod("b", changes));
    let (elsewhere, unready) =
        ([("/metadata/namespace", json!("shop"))], [("/status/conditions", json!([]))]);
    assert!(waits(&node, &[]) && !waits(&node, &elsewhere) && !waits(&node, &unready));
    node.pods[0] = with_container("new", &[]);
    node.verdict(1);
    assert!(!waits(&node, &[]));
}

#[test]
fn a_restart_waits_if_the_runtime_contradicts_the_api_server() {
    let mut node = Node::new("", vec![unknown("shop", &[])]);
    let some = ["id".to_owned()];
    let holds = |it: &Decision<'_>| {
        [(true, &[][..], &[][..]), (false, &some, &some), (false, &some, &[]), (false, &[], &[])]
            .map(|(started, ids, running)| {
                guards::held_by_runtime(it, started, ids, running).is_some()
            })
    };
    node.verdict(0);
    assert_eq!(node.decide(clock(GRACE), holds), [[true, true, false, false]]);
}

#[test]
fn a_restarted_pod_that_is_deleted_with_its_owner_raises_no_alarm() {
    let mut node = Node::started("", vec![pod("a", &[(KIND, json!("DaemonSet"))])]);
    node.restart_in_place(0);
    assert_eq!(node.states(120), [PodState::Failed]);
    node.pods.clear();
    assert_eq!(node.states(121), []);
}

#[test]
fn the_boot_pass_stays_open_for_a_deletion_that_safe_mode_holds() {
    for (toml, mistake, expected) in
        [(DELETING, Some("a typo"), true), (DELETING, None, false), ("", Some("a typo"), false)]
    {
        let waits = |_: &Ledger, all: &[Decision<'_>]| boot_pass::waits_for_safe_mode(all, mistake);
        assert_eq!(Node::started(toml, vec![pod("a", &[])]).step(clock(9000), waits), expected);
    }
}
