//! How a deleted pod's replacement is found, and when its absence is a problem.

use common::time::Boot;

use super::*;
use crate::ledger::store::Store;

fn unready(uid: &str) -> Pod {
    pod(uid, &[("/status/conditions", json!([]))])
}

/// `pod` as it would be if it was made at the time `created`, and rejected at `rejected_at`.
fn dated(mut pod: Pod, created: &str, rejected_at: Option<&str>) -> Pod {
    (pod.created, pod.rejected_at) = (created.into(), rejected_at.map(String::from));
    pod
}

impl Node {
    /// The codes of the problems that need attention.
    fn errors(&mut self, seconds: u64) -> Vec<String> {
        let overview = self.overview(seconds);
        overview.problems().filter(|it| it.needs_attention()).map(|it| it.code).collect()
    }

    /// A one-node cluster on which the first `count` of `pods` have been deleted, one in each step.
    fn after_deleting(count: usize, pods: Vec<Pod>) -> Self {
        let mut node = Self { cluster: Cluster::new(false), ..Self::started("", pods) };
        for _ in 0..count {
            node.replace(None);
            node.verdict(0);
        }
        node
    }
}

/// The pod is deleted, and the deadline passes with no replacement.
fn never_replaced(pod: Pod, cluster: Cluster) -> Node {
    let mut node = Node { cluster, ..Node::new("", vec![pod]) };
    node.replace(None);
    node.verdict(0);
    node.verdict(120);
    node
}

#[test]
fn a_pod_that_is_never_replaced_needs_attention_unless_its_replacement_may_be_elsewhere() {
    let of = |kind, reason| {
        pod("a", &[(KIND, json!(kind)), ("/status", json!({"phase": "Failed", "reason": reason}))])
    };
    let seen_everywhere = Cluster { pods: [("owner".into(), vec![])].into(), ..Cluster::new(true) };
    for (pod, cluster, expected) in [
        (pod("a", &[]), Cluster::new(false), PodState::Failed),
        (rejected("a"), Cluster::new(false), PodState::Failed),
        (pod("a", &[]), Cluster::new(true), PodState::Deleted),
        (pod("a", &[]), seen_everywhere, PodState::Failed),
        (of("DaemonSet", "Terminated"), Cluster::new(true), PodState::Failed),
        (of("DaemonSet", "NodeAffinity"), Cluster::new(false), PodState::Deleted),
        (of("Job", "NodeAffinity"), Cluster::new(false), PodState::Deleted),
    ] {
        let what = format!("{:?} {:?} {cluster:?}", pod.owner, pod.rejected);
        assert_eq!(never_replaced(pod, cluster).states(9999), [expected], "{what}");
    }
}

#[test]
fn the_problem_ends_when_the_owner_is_known_to_have_gone_or_has_a_newer_version() {
    let of = |uid: &str, name, created| {
        let owner = json!({"kind": "ReplicaSet", "name": name, "uid": uid, "controller": true});
        let created = ("/metadata/creationTimestamp", json!(created));
        pod(uid, &[("/metadata/ownerReferences/0", owner), created])
    };
    for (next, expected) in [
        (of("b", "web-5d4f", "2"), PodState::Deleted),
        (of("b", "web-5d4f", "0"), PodState::Failed),
        (of("b", "db-5d4f", "2"), PodState::Failed),
    ] {
        let mut node = never_replaced(of("a", "web-7c9b", "1"), Cluster::default());
        node.pods.push(next);
        assert_eq!(node.states(121), [expected]);
        node.cluster.deleted_owners.insert("a".into());
        assert_eq!(node.states(122), [PodState::Deleted]);
    }
}

#[test]
fn the_problem_says_what_to_do_and_ends_when_a_late_replacement_comes() {
    let mut node = never_replaced(pod("a", &[]), Cluster::default());
    let problem = Overview::new("n", &node.ledger, &[], &[]).problems().next().unwrap().to_string();
    for words in ["ReplicaSet web", "kubectl get events -n openstack", "dismiss openstack/a"] {
        assert!(problem.contains(words), "{problem}");
    }
    node.pods.push(pod("late", &[]));
    assert_eq!(node.states(9999), [PodState::Recovered]);
}

#[test]
fn each_deleted_pod_needs_a_ready_replacement_of_its_own() {
    let mut node =
        Node::after_deleting(3, ["a", "b", "c", "sibling"].map(|it| pod(it, &[])).into());
    node.pods.extend([pod("new", &[]), unready("slow")]);
    assert_eq!(node.errors(120), ["ReplacementNotReady", "ReplacementMissing"]);
    node.pods[2] = pod("slow", &[]);
    assert_eq!(node.errors(121), ["ReplacementMissing"]);
}

#[test]
fn rejected_pods_that_ran_side_by_side_each_need_a_replacement() {
    let replicas = [("c", "3"), ("a", "1"), ("b", "2")];
    let mut pods =
        Vec::from(replicas.map(|(uid, created)| dated(rejected(uid), created, Some("5"))));
    pods.push(dated(pod("new", &[]), "5", None));
    let mut node = Node::after_deleting(3, pods);
    assert_eq!(node.errors(120), ["ReplacementMissing"; 2]);
    node.pods.extend([pod("second", &[]), pod("third", &[])]);
    assert_eq!(node.errors(121), [""; 0]);
}

#[test]
fn a_replica_that_was_rejected_again_and_again_needs_only_one_replacement() {
    for times_are_known in [true, false] {
        let attempts = [("c", "5", "5"), ("a", "1", "5"), ("d", "6", "6"), ("b", "5", "6")];
        let attempts = attempts.map(|(uid, created, rejected_at)| {
            dated(rejected(uid), created, times_are_known.then_some(rejected_at))
        });
        let last = dated(unready("new"), "7", None);
        let mut node = Node::after_deleting(4, [&attempts[..], &[last]].concat());
        assert_eq!(node.errors(120), ["ReplacementNotReady"], "{times_are_known}");
        node.pods = vec![dated(pod("new", &[]), "7", None)];
        assert_eq!(node.errors(121), [""; 0], "{times_are_known}");
    }
}

#[test]
fn a_sibling_does_not_count_as_a_rejected_pods_replacement() {
    let (older, younger) = (dated(pod("b", &[]), "1", None), dated(pod("b", &[]), "3", None));
    let mut rebooted = younger.clone();
    rebooted.has_restarts = true;
    for (others, expected) in [
        (vec![older], "ReplacementMissing"),
        (vec![rebooted], "ReplacementMissing"),
        (vec![younger, dated(unready("new"), "5", None)], "ReplacementNotReady"),
    ] {
        let pods = [vec![dated(rejected("a"), "2", Some("5"))], others].concat();
        assert_eq!(Node::after_deleting(1, pods).errors(120), [expected]);
    }
}

#[test]
fn the_problem_stays_if_somebody_deletes_a_replacement_that_is_not_ready() {
    let mut node = Node::after_deleting(1, vec![pod("a", &[])]);
    node.pods.push(unready("new"));
    assert_eq!(node.errors(120), ["ReplacementNotReady"]);
    node.pods.clear();
    assert_eq!([node.errors(121), node.errors(9999)], [["ReplacementMissing"]; 2]);
    node.pods.push(pod("next", &[]));
    assert_eq!(node.states(9999), [PodState::Recovered]);
}

#[test]
fn if_we_delete_the_replacements_too_each_replica_is_still_awaited_once() {
    let mut node = Node::after_deleting(2, vec![pod("a", &[]), pod("b", &[])]);
    node.pods = vec![unready("c"), unready("d")];
    for _ in 0..2 {
        node.verdict(0);
        node.replace(None);
    }
    assert_eq!(node.errors(120), ["ReplacementMissing"; 2]);
    node.pods = vec![pod("e", &[]), pod("f", &[])];
    assert_eq!(node.errors(121), [""; 0]);
}

#[test]
fn a_missing_replacement_is_still_a_problem_after_a_reboot() {
    let folder = tempfile::tempdir().unwrap();
    let reboot = |node: &mut Node, id: &str| {
        let open = |id: &str| {
            let boot = Boot { id: id.into(), uptime: Duration::ZERO };
            Store::open(folder.path(), folder.path(), &boot, None).unwrap()
        };
        let mut store = open(&node.ledger.boot_id);
        store.ledger = node.ledger.clone();
        store.save().unwrap();
        node.ledger = open(id).ledger;
        let pods = Vec::from_iter(&node.pods);
        node.ledger.pass = Some(boot_pass::begin(&node.ledger, &pods, [].into(), Duration::ZERO));
    };
    let mut node = Node::after_deleting(2, ["a", "b", "sibling"].map(|it| pod(it, &[])).into());
    node.pods.push(pod("new", &[]));
    assert_eq!(node.errors(120), ["ReplacementMissing"]);

    for id in ["second", "third"] {
        reboot(&mut node, id);
        assert_eq!(node.errors(1), ["ReplacementMissing"], "{id}");
        assert_eq!(node.at(clock(1)).len(), 2, "both labelled pods are due in the {id} boot");
    }
    node.pods.push(pod("late", &[]));
    assert_eq!(node.errors(2), [""; 0]);
    reboot(&mut node, "fourth");
    assert!(node.ledger.deletions.is_empty());
}

#[test]
fn the_pods_are_ready_only_with_new_containers_and_with_every_replacement() {
    let all_ready = |node: &Node| boot_pass::all_ready(&node.ledger, &Vec::from_iter(&node.pods));
    assert_eq!(all_ready(&Node::new("", vec![pod("a", &[])])), Some(false));
    let mut node = Node::after_deleting(1, vec![rejected("a"), pod("b", &[]), rejected("c")]);
    node.pods.pop();
    node.verdict(1);
    assert_eq!(all_ready(&node), Some(false));
    node.pods.push(pod("new", &[]));
    node.verdict(2);
    assert_eq!(all_ready(&node), Some(true));
}
