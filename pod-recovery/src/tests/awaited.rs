//! Pods from before the boot that no rule matches, and that do not come back.

use super::*;

fn unlabelled(is_ready: bool, changes: &[(&str, Value)]) -> Pod {
    let ready = json!(if is_ready { "True" } else { "False" });
    let base = [("/metadata/labels", json!({})), ("/status/conditions/0/status", ready)];
    pod("a", &[&base, changes].concat())
}

impl Node {
    fn codes(&mut self, seconds: u64) -> Vec<String> {
        self.overview(seconds).problems().map(|it| it.code.to_string()).collect()
    }

    fn codes_if(&mut self, is_ready: bool, seconds: u64) -> Vec<String> {
        self.pods = vec![unlabelled(is_ready, &[])];
        self.codes(seconds)
    }
}

#[test]
fn a_pod_that_crashes_since_the_boot_is_reported_until_it_stays_ready() {
    let mut node = Node::started("", vec![unlabelled(false, &[])]);
    assert!(node.codes_if(false, 299).is_empty());
    assert_eq!(node.codes_if(false, 300), ["PodNotBack"]);
    for (is_ready, seconds) in [(true, 400), (false, 401), (true, 500), (true, 559)] {
        assert_eq!(node.codes_if(is_ready, seconds), ["PodNotBack"]);
    }
    assert!(node.codes_if(true, 560).is_empty());
    // It has come back, so this failure is not the boot's.
    assert!(node.codes_if(false, 900).is_empty());
}

#[test]
fn the_problem_names_a_cause_that_stays_the_same_while_the_kubelet_tries_again() {
    let waiting = |reason| json!({"state": {"waiting": {"reason": reason}}});
    let running_after =
        |reason| json!({"state": {"running": {}}, "lastState": {"terminated": {"reason": reason}}});
    for (container, end) in [
        (waiting("ErrImagePull"), "boot (an image cannot be pulled)."),
        (waiting("ImagePullBackOff"), "boot (an image cannot be pulled)."),
        (waiting("CrashLoopBackOff"), "boot (a container has failed)."),
        (running_after("Error"), "boot (a container has failed)."),
        (json!({"state": {"terminated": {"reason": "Error"}}}), "boot (a container has failed)."),
        (waiting("CreateContainerConfigError"), "boot (CreateContainerConfigError)."),
        (waiting("PodInitializing"), "boot."),
        // The cut itself has ended this one.
        (running_after("Unknown"), "boot."),
    ] {
        let pod = unlabelled(false, &[("/status/containerStatuses", json!([container]))]);
        let problem = Node::started("", vec![pod]).overview(300).problems().next().unwrap();
        assert!(problem.message.ends_with(end), "{problem}");
    }
}

#[test]
fn a_pod_that_was_ready_before_the_watch_broke_off_is_still_awaited() {
    let mut node = Node::started("", vec![unlabelled(true, &[])]);
    assert!(node.codes(10).is_empty());
    node.pods = vec![unlabelled(false, &[])];
    node.at(Clock { watched: Duration::from_secs(1), ..clock(100) });
    assert_eq!(node.codes(300), ["PodNotBack"]);
}

#[test]
fn the_replacement_of_a_pod_that_has_ended_gets_its_own_time() {
    let mut node = Node::started("", vec![unlabelled(false, &[])]);
    node.pods.clear();
    assert!(node.codes(400).is_empty());
    node.pods.push(unlabelled(false, &[("/metadata/uid", json!("b"))]));
    assert!(node.codes(500).is_empty() && node.codes(799).is_empty());
    assert_eq!(node.codes(800), ["PodNotBack"]);
}

#[test]
fn the_status_of_the_last_boot_does_not_count_as_a_return() {
    assert_eq!(Node::new("", vec![unlabelled(true, &[])]).codes(300), ["PodNotBack"]);
}

#[test]
fn a_pod_that_need_not_run_or_came_long_after_the_boot_is_not_awaited() {
    for change in [
        ("/spec/restartPolicy", json!("Never")),
        ("/metadata/annotations", json!({"relight.dev/recover": "false"})),
        ("/metadata/deletionTimestamp", json!("1")),
    ] {
        assert!(Node::started("", vec![unlabelled(false, &[change])]).codes(300).is_empty());
    }
    let mut node = Node::started("", Vec::new());
    assert!(node.codes_if(false, 300).is_empty() && node.codes(900).is_empty());
}

#[test]
fn a_pod_that_arrives_just_after_the_boot_is_awaited() {
    let mut node = Node::started("", Vec::new());
    assert!(node.codes_if(false, 40).is_empty() && node.codes(339).is_empty());
    assert_eq!(node.codes(340), ["PodNotBack"]);
    node.codes_if(true, 400);
    assert!(node.codes(460).is_empty());
}

#[test]
fn a_pod_that_arrives_just_after_disk_pressure_is_awaited_with_or_without_a_boot_pass() {
    let message = "The pod openstack/a has not come up since the node's disk pressure.";
    for has_pass in [true, false] {
        for (arrival, expected) in [(9299, vec![message]), (9300, Vec::new())] {
            let mut node = Node::started("", Vec::new());
            node.ledger.pass.take_if(|_| !has_pass);
            for (has_disk_pressure, seconds) in [(true, 8000), (false, 9000)] {
                node.has_disk_pressure = has_disk_pressure;
                node.at(clock(seconds));
            }
            assert!(node.codes_if(false, arrival).is_empty());
            let messages =
                node.overview(arrival + 300).problems().map(|it| it.message).collect::<Vec<_>>();
            assert_eq!(messages, expected);
        }
    }
}

#[test]
fn a_pod_is_reported_once_after_a_boot_with_disk_pressure() {
    let mut node = Node::started("", Vec::new());
    node.has_disk_pressure = true;
    assert!(node.codes_if(false, 40).is_empty());
    assert_eq!(node.codes(340), ["PodNotBack"]);
}

#[test]
fn a_stateful_pod_that_hangs_in_deletion_since_the_boot_is_reported_until_it_has_gone() {
    let hanging = [
        (KIND, json!("StatefulSet")),
        ("/metadata/deletionTimestamp", json!("1")),
        ("/status", json!({"phase": "Failed"})),
    ];
    let mut node = Node::started("", vec![unlabelled(false, &hanging)]);
    assert!(node.codes(329).is_empty());
    let problem = node.overview(330).problems().next().unwrap();
    assert!(problem.message.ends_with("(it is still terminating)."), "{problem}");
    node.pods.clear();
    assert!(node.codes(331).is_empty());
}

#[test]
fn the_replacement_of_another_replica_does_not_hide_a_pod_that_hangs_in_deletion() {
    let stateful = (KIND, json!("StatefulSet"));
    let hanging = [
        stateful.clone(),
        ("/metadata/deletionTimestamp", json!("1")),
        ("/status", json!({"phase": "Failed"})),
    ];
    let mut node = Node::started("", vec![unlabelled(false, &hanging), pod("b", &hanging)]);
    node.pods[1] = unlabelled(true, &[stateful, ("/metadata/uid", json!("c"))]);
    assert_eq!(node.codes(330), ["PodNotBack"]);
}
