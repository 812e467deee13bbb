//! What becomes of a pod that was deleted.

use super::*;

const KIND: &str = "/metadata/ownerReferences/0/kind";

/// The pod is deleted, and the deadline passes with no replacement.
fn never_replaced(pod: Pod, cluster: Cluster) -> World {
    let mut world = World { cluster, ..World::new("", vec![pod]) };
    world.replace(None);
    world.verdict(0);
    world.verdict(120);
    world
}

#[test]
fn a_pod_that_is_never_replaced_needs_attention_unless_its_replacement_may_be_elsewhere() {
    let of = |kind, reason| {
        pod("a", &[(KIND, json!(kind)), ("/status", json!({"phase": "Failed", "reason": reason}))])
    };
    let seen_everywhere = Cluster { pods: [("owner".into(), vec![])].into(), ..Cluster::new(true) };
    for (pod, cluster, expected) in [
        (pod("a", &[]), Cluster::new(false), Progress::Failed),
        (rejected("a"), Cluster::new(false), Progress::Failed),
        (pod("a", &[]), Cluster::new(true), Progress::Deleted),
        (pod("a", &[]), seen_everywhere, Progress::Failed),
        (of("DaemonSet", "Terminated"), Cluster::new(true), Progress::Failed),
        (of("DaemonSet", "NodeAffinity"), Cluster::new(false), Progress::Deleted),
        (of("Job", "NodeAffinity"), Cluster::new(false), Progress::Deleted),
    ] {
        let what = format!("{:?} {:?} {cluster:?}", pod.owner, pod.rejected);
        assert_eq!(never_replaced(pod, cluster).states(9999), [expected], "{what}");
    }
}

#[test]
fn the_alarm_gives_the_way_out_and_ends_when_a_late_replacement_comes() {
    let mut world = never_replaced(pod("a", &[]), Cluster::default());
    let attention = Findings::of(&world.ledger, &[]).attention().concat();
    for words in ["ReplicaSet web", "kubectl get events -n openstack", "dismiss openstack/a"] {
        assert!(attention.contains(words), "{attention}");
    }
    world.pods.push(pod("late", &[]));
    assert_eq!(world.states(9999), [Progress::Recovered]);
}

#[test]
fn the_alarm_ends_when_the_replacement_goes_with_its_owner_and_returns_if_another_fails() {
    for kind in ["DaemonSet", "ReplicaSet"] {
        let unready = |uid| pod(uid, &[(KIND, json!(kind)), ("/status/conditions", json!([]))]);
        let mut world = World::new("", vec![pod("a", &[(KIND, json!(kind))])]);
        world.replace(Some(unready("new")));
        assert_eq!(world.states(120), [Progress::Failed]);
        world.pods.clear();
        assert_eq!(world.states(121), [Progress::Deleted]);
        world.pods.push(unready("next"));
        assert_eq!(world.states(122), [Progress::Failed]);
        world.pods.clear();
        assert_eq!([world.states(123), world.states(9999)], [[Progress::Deleted]; 2]);
    }
}

#[test]
fn the_alarm_ends_when_the_owner_is_known_to_have_gone_or_has_a_successor() {
    let of = |uid: &str, name, created| {
        let owner = json!({"kind": "ReplicaSet", "name": name, "uid": uid, "controller": true});
        let created = ("/metadata/creationTimestamp", json!(created));
        pod(uid, &[("/metadata/ownerReferences/0", owner), created])
    };
    for (next, expected) in [
        (of("b", "web-5d4f", "2"), Progress::Deleted),
        (of("b", "web-5d4f", "0"), Progress::Failed),
        (of("b", "db-5d4f", "2"), Progress::Failed),
    ] {
        let mut world = never_replaced(of("a", "web-7c9b", "1"), Cluster::default());
        world.pods.push(next);
        assert_eq!(world.states(121), [expected]);
        world.cluster.deleted_owners.insert("a".into());
        assert_eq!(world.states(122), [Progress::Deleted]);
    }
}
