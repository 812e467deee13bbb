//! When a pod is restarted in place, and when it is deleted.

use super::*;
use crate::decide::in_place::waits_for_neighbour;
use crate::ledger::Phase;

const IN_PLACE: Option<(Verdict, Method)> = Some((Verdict::Restart, Method::InPlace));
const DELETE: Option<(Verdict, Method)> = Some((Verdict::Restart, Method::Delete));
const KIND: &str = "/metadata/ownerReferences/0/kind";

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

impl World {
    fn plan(&mut self, seconds: u64) -> Option<(Verdict, Method)> {
        self.judge(clock(seconds), |case| (case.verdict, case.method)).first().copied()
    }

    /// Removes the first pod's sandboxes.
    fn restart_in_place(&mut self, seconds: u64) {
        let (pod, now) = (&self.pods[0], Duration::from_secs(seconds));
        let in_a_row =
            1 + crate::decide::in_place::in_a_row(self.ledger.in_place.get(&pod.uid), now);
        let restart =
            InPlace { phase: Phase::Starting, in_a_row, ..InPlace::new(pod, "", "", now) };
        self.ledger.in_place.insert(pod.uid.clone(), restart);
    }
}

#[test]
fn a_labelled_pod_is_restarted_in_place_once_after_its_first_start_and_never_deleted() {
    let mut world = World::new("", vec![pod("a", &[])]);
    assert!(matches!(world.verdict(0), Some(Verdict::Wait(_))), "its container is the last boot's");
    world.pods = vec![with_container("first", &[])];
    assert_eq!(world.plan(1), IN_PLACE);

    world.restart_in_place(1);
    assert_eq!((world.plan(2), world.states(2)), (None, vec![Progress::Restarting]));
    assert_eq!((world.plan(121), world.states(121)), (None, vec![Progress::Failed]));
    world.pods = vec![with_container("second", &[])];
    assert_eq!((world.plan(122), world.states(122)), (None, vec![Progress::Recovered]));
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
        let mut world = World::new(rule, vec![unknown("shop", std::slice::from_ref(&change))]);
        world.verdict(0);
        assert_eq!(world.verdict(GRACE), Some(Verdict::Stuck), "{change:?}");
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
        let mut world = World::new("", vec![unknown("shop", std::slice::from_ref(&change))]);
        world.verdict(0);
        assert_eq!(world.plan(GRACE), Some((expected, Method::InPlace)), "{change:?}");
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
        let mut world = World::new(toml, vec![pod]);
        world.verdict(0);
        assert_eq!(world.plan(GRACE), IN_PLACE, "{toml}");
        world.restart_in_place(GRACE);
        assert_eq!(world.plan(GRACE + 119), None, "{toml}");
        assert_eq!(world.plan(GRACE + 120), expected, "{toml}");
        let state = if expected.is_some() { Progress::Pending } else { Progress::Failed };
        assert_eq!(world.states(GRACE + 120), [state], "{toml}");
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
        let mut world = World::started(toml, pods);
        assert_eq!(world.plan(0), expected, "{toml} {:?}", world.pods);
    }
}

#[test]
fn a_pod_is_unknown_however_the_runtime_reports_its_lost_containers() {
    let is_unknown = |has_sandbox: &str, container: Value| {
        let conditions = json!([{"type": "PodReadyToStartContainers", "status": has_sandbox}]);
        let status =
            json!({"phase": "Running", "conditions": conditions, "containerStatuses": [container]});
        pod("a", &[("/status", status)]).unknown
    };
    let creating = json!({"waiting": {"reason": "ContainerCreating"}});
    let ended = |reason| json!({"terminated": {"reason": reason}});
    // CRI-O, with its containers wiped at the boot, and with them kept.
    assert!(is_unknown(
        "False",
        json!({"state": creating, "lastState": ended("ContainerStatusUnknown")})
    ));
    assert!(is_unknown("False", json!({"state": ended("Error")})));
    assert!(!is_unknown("False", json!({"state": creating})), "it has never run");
    assert!(!is_unknown("True", json!({"state": ended("Error")})), "it merely crashes");
}

#[test]
fn a_pod_whose_init_container_is_at_work_is_not_unknown() {
    let status = json!({
        "phase": "Running",
        "initContainerStatuses": [{"state": {"running": {}}}],
        "containerStatuses": [{"state": {"terminated": {"reason": "Unknown"}}}],
    });
    assert!(!pod("a", &[("/status", status)]).unknown);
}

#[test]
fn a_pod_that_keeps_falling_back_is_given_up_after_three_restarts() {
    let mut world = World::new("", vec![]);
    let well = |id: u64| with_container(&id.to_string(), &[("/metadata/labels", json!({}))]);
    let relapse = |world: &mut World, seconds| {
        world.pods = vec![well(seconds)];
        world.verdict(seconds);
        world.pods = vec![unknown("shop", &[])];
        world.verdict(seconds);
        world.verdict(seconds + GRACE)
    };
    for seconds in [0, 200, 400] {
        assert_eq!(relapse(&mut world, seconds), Some(Verdict::Restart));
        world.restart_in_place(seconds + GRACE);
    }
    assert_eq!(relapse(&mut world, 600), Some(Verdict::Stuck));
    assert_eq!(world.verdict(9000), Some(Verdict::Stuck));
    assert_eq!(relapse(&mut world, 9000), Some(Verdict::Restart), "its last restart is long ago");
}

#[test]
fn a_restart_that_was_cut_short_is_resumed_only_within_its_deadline() {
    for (seconds, expected) in [(149, Phase::Stopping), (150, Phase::Failed)] {
        let mut world = World::started("", vec![pod("a", &[])]);
        world
            .ledger
            .in_place
            .insert("a".into(), InPlace::new(&world.pods[0], "", "", Duration::ZERO));
        world.at(Clock { watched: Duration::ZERO, ..clock(seconds) });
        assert_eq!(world.ledger.in_place["a"].phase, expected);
    }
}

#[test]
fn a_ready_pod_waits_until_its_restarted_neighbour_is_back() {
    let mut world = World::started("", vec![pod("a", &[]), pod("b", &[])]);
    world.restart_in_place(0);
    let waits = |world: &World, changes| waits_for_neighbour(&world.ledger, &pod("b", changes));
    let (elsewhere, unready) =
        ([("/metadata/namespace", json!("shop"))], [("/status/conditions", json!([]))]);
    assert!(waits(&world, &[]) && !waits(&world, &elsewhere) && !waits(&world, &unready));
    world.pods[0] = with_container("new", &[]);
    world.verdict(1);
    assert!(!waits(&world, &[]));
}

#[test]
fn safe_mode_holds_every_deletion_and_no_restart_in_place() {
    let mut world = World::started("", vec![pod("a", &[]), rejected("b")]);
    for (mistake, expected) in [(Some("a typo"), [false, true]), (None, [false, false])] {
        let is_held = |case: &Case<'_>| guards::held_by_safe_mode(case, mistake).is_some();
        assert_eq!(world.judge(clock(0), is_held), expected);
    }
}

#[test]
fn the_boot_pass_stays_open_for_a_deletion_that_safe_mode_holds() {
    for (toml, mistake, expected) in
        [(DELETING, Some("a typo"), 9000), (DELETING, None, 0), ("", Some("a typo"), 0)]
    {
        let World { mut ledger, rules, pods, .. } = World::started(toml, vec![pod("a", &[])]);
        let cases = assess(&mut ledger, &rules, &[&pods[0]], clock(9000));
        extend_pass_in_safe_mode(&mut ledger, &cases, mistake, clock(9000).now);
        assert_eq!(ledger.pass.unwrap().counts_from().as_secs(), expected, "{toml} {mistake:?}");
    }
}

#[test]
fn a_restart_waits_if_the_runtime_contradicts_the_api_server() {
    let mut world = World::new("", vec![unknown("shop", &[])]);
    let some = ["id".to_owned()];
    let holds = |case: &Case<'_>| {
        [(true, &[][..], &[][..]), (false, &some, &some), (false, &some, &[]), (false, &[], &[])]
            .map(|(started, ids, running)| {
                guards::held_by_runtime(case, started, ids, running).is_some()
            })
    };
    world.verdict(0);
    assert_eq!(world.judge(clock(GRACE), holds), [[true, true, false, false]]);
}

#[test]
fn a_restarted_pod_that_is_deleted_with_its_owner_raises_no_alarm() {
    let mut world = World::started("", vec![pod("a", &[(KIND, json!("DaemonSet"))])]);
    world.restart_in_place(0);
    assert_eq!(world.states(120), [Progress::Failed]);
    world.pods.clear();
    assert_eq!(world.states(121), []);
}
