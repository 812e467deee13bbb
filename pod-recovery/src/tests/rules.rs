//! Which pods the rules, the guards and the gates restart.

use std::collections::BTreeMap;

use super::*;
use crate::decide::inputs::CATCH_UP;
use crate::ledger::GateState;

/// The pods were captured on the lab node, and are named by what kubectl showed and by their owner.
#[test]
fn real_pods_get_the_verdict_that_their_names_imply() {
    let real: BTreeMap<String, Pod> =
        serde_json::from_str(include_str!("../../tests/real-pods.json")).unwrap();
    assert_eq!(real.len(), 40);
    for (name, pod) in real {
        let is_unknown =
            ["Unknown-", "InitUnknown-", "Terminating-"].iter().any(|it| name.starts_with(it))
                || name.ends_with("-lostcontainer");
        let is_rejected =
            ["NodeAffinity", "OutOf", "Unexpected"].iter().any(|it| name.starts_with(it));
        let expected = match () {
            () if !is_unknown && !is_rejected => None,
            () if name.contains("-barenever") || name.starts_with("Terminating") => {
                Some(Verdict::Stuck)
            }
            () if is_rejected && name.contains("-bare") => Some(Verdict::Stuck),
            () if is_unknown && name.ends_with("-job") => Some(Verdict::Spare),
            () => Some(Verdict::Restart),
        };
        let mut node = Node::new("", vec![pod]);
        let at_once = node.verdict(0);
        assert_eq!(at_once == expected, !is_unknown || name.ends_with("-job"), "{name}");
        assert_eq!(node.verdict(GRACE), expected, "{name}");
    }
}

#[test]
fn the_guards_of_a_deletion_hold_and_a_rule_can_lift_two_of_them() {
    let lifted =
        "rules.restart-on-reboot = { action = 'delete', bare = true, owners = ['Cluster'] }";
    for (pointer, value, can_be_lifted) in [
        ("/metadata/ownerReferences", json!([]), true),
        ("/metadata/ownerReferences/0/controller", json!(false), true),
        (KIND, json!("Cluster"), true),
        (KIND, json!("VirtualMachineInstance"), false),
        (KIND, json!("Node"), false),
        (KIND, json!("Job"), false),
        ("/metadata/annotations", json!({"kubernetes.io/config.mirror": "abc"}), false),
        ("/metadata/annotations", json!({"relight.dev/recover": "False"}), false),
        ("/status/phase", json!("Succeeded"), false),
    ] {
        let verdict =
            |toml| Node::new(toml, vec![pod("a", &[(pointer, value.clone())])]).verdict(0);
        assert_eq!(verdict(DELETING), Some(Verdict::Spare), "{pointer} {value}");
        assert_eq!(verdict(lifted) == Some(Verdict::Restart), can_be_lifted, "{pointer} {value}");
    }
}

#[test]
fn a_grace_period_begins_again_after_a_recovery_and_never_ends_on_stale_statuses() {
    let plain = ("/metadata/labels", json!({}));
    let unknown = || pod("a", &[plain.clone(), ("/status", json!({"phase": "Unknown"}))]);
    let mut node = Node::new("", vec![unknown()]);
    node.verdict(0);
    node.pods = vec![pod("a", std::slice::from_ref(&plain))];
    assert_eq!(node.verdict(100), None);
    node.pods = vec![unknown()];
    assert_eq!(node.verdict(GRACE), Some(Verdict::Wait(Duration::from_secs(GRACE))));
    assert_eq!(
        node.at(Clock { watched: Duration::ZERO, ..clock(999) })[0].1,
        Verdict::Wait(CATCH_UP)
    );
    assert_eq!(node.verdict(999), Some(Verdict::Restart));
}

#[test]
fn the_gate_trusts_no_ready_from_the_last_boot_and_times_out() {
    let plugin = |uid| {
        pod(
            uid,
            &[
                ("/metadata/labels", json!({"app": "sriovdp"})),
                ("/metadata/namespace", json!("kube-system")),
                ("/metadata/ownerReferences/0/uid", json!("plugins")),
            ],
        )
    };
    for next in [Some(plugin("new")), None] {
        let mut node = Node::new(DELETING, vec![plugin("old"), pod("web", &[])]);
        let waiting = ("web".to_owned(), Verdict::Wait(Duration::from_secs(360)));
        assert_eq!(node.at(clock(0)), [("old".into(), Verdict::Restart), waiting]);
        let (seconds, state) =
            if next.is_some() { (1, GateState::Open) } else { (360, GateState::TimedOut) };
        node.replace(next);
        assert_eq!(node.at(clock(seconds)), [("web".into(), Verdict::Restart)]);
        assert_eq!(node.ledger.pass.unwrap().gates["sriov"], state);
    }
    assert_eq!(Node::new("", vec![plugin("nothing waits for it")]).verdict(0), None);
}

#[test]
fn an_owner_is_given_up_after_three_rounds_until_one_of_its_pods_works() {
    let mut node = Node::new("", vec![rejected("0")]);
    for next in ["1", "2", "3"] {
        assert_eq!(node.verdict(0), Some(Verdict::Restart));
        node.replace(Some(rejected(next)));
    }
    assert_eq!([node.verdict(0), node.verdict(9999)], [Some(Verdict::Stuck); 2]);
    node.pods.push(pod("well", &[]));
    assert_eq!(node.verdict(9999), Some(Verdict::Restart));
}

#[test]
fn an_owner_keeps_its_count_for_an_hour_and_nothing_of_pods_that_have_gone() {
    for (next, counts) in [(None, vec![1]), (Some(pod("well", &[])), vec![])] {
        let mut node = Node::new("", vec![rejected("a"), rejected("sibling")]);
        node.replace(next);
        node.verdict(0);
        assert_eq!(node.ledger.owners["owner"].original_pods, ["sibling".into()].into());

        node.pods.remove(0);
        for seconds in [200, 3599] {
            node.verdict(seconds);
        }
        let owners = || node.ledger.owners.values();
        assert!(owners().all(|it| it.original_pods.is_empty()));
        assert_eq!(owners().map(|it| it.rounds).collect::<Vec<_>>(), counts);
        node.verdict(3600);
        assert!(node.ledger.owners.is_empty());
    }
}

#[test]
fn a_forced_pass_leaves_our_own_replacements_out() {
    let mut node = Node::new("", vec![pod("a", &[]), pod("sibling", &[])]);
    node.ledger.pass = None;
    node.replace(Some(pod("new", &[])));
    let pods: Vec<_> = node.pods.iter().collect();
    node.ledger.pass = Some(boot_pass::begin(&node.ledger, &pods, [].into(), Duration::ZERO));
    assert_eq!(node.at(clock(0)), [("sibling".into(), Verdict::Restart)]);
}
