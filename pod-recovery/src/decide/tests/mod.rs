mod in_place;
mod replacements;

use serde_json::{Value, json};

use super::*;
use crate::findings::{Findings, Progress};
use crate::ledger::{Action, Fate, GateState};
use crate::look::cluster::Cluster;
use crate::testing::pod;

const GRACE: u64 = 180;
const DELETING: &str = "rules.restart-on-reboot.action = 'delete'";

struct World {
    rules: Rules,
    ledger: Ledger,
    pods: Vec<Pod>,
    cluster: Cluster,
}

fn rejected(uid: &str) -> Pod {
    pod(uid, &[("/status", json!({"phase": "Failed", "reason": "NodeAffinity"}))])
}

fn clock(seconds: u64) -> Clock {
    Clock { now: Duration::from_secs(seconds), watched: Duration::MAX }
}

impl World {
    /// Just after a boot: whatever `pods` call running has died.
    fn new(toml: &str, pods: Vec<Pod>) -> Self {
        let rules = Rules::parse(&[("a".into(), toml.into())], &[], Duration::from_secs(GRACE));
        let mut ledger = Ledger::default();
        let dead = pods.iter().flat_map(|pod| pod.containers.clone()).collect();
        begin_pass(&mut ledger, &pods.iter().collect::<Vec<_>>(), dead, Duration::ZERO);
        Self { rules: rules.unwrap(), ledger, pods, cluster: Cluster::new(true) }
    }

    /// As [`Self::new`], once those pods have started again.
    fn started(toml: &str, pods: Vec<Pod>) -> Self {
        let mut world = Self::new(toml, pods);
        world.ledger.pass.as_mut().unwrap().dead_containers.clear();
        world
    }

    fn step<T>(&mut self, clock: Clock, look: impl Fn(&Ledger, &[Case<'_>]) -> T) -> T {
        let (pods, deadline): (Vec<_>, _) = (self.pods.iter().collect(), Duration::from_secs(120));
        verify::follow(&mut self.ledger, &pods, &self.cluster, deadline, clock);
        super::in_place::follow(&mut self.ledger, &pods, deadline, clock);
        let cases = assess(&mut self.ledger, &self.rules, &pods, clock);
        look(&self.ledger, &cases)
    }

    fn judge<T>(&mut self, clock: Clock, part: impl Fn(&Case<'_>) -> T) -> Vec<T> {
        self.step(clock, |_, cases| cases.iter().map(&part).collect())
    }

    fn at(&mut self, clock: Clock) -> Vec<(String, Verdict)> {
        self.judge(clock, |case| (case.pod.uid.clone(), case.verdict))
    }

    /// What `status` would show.
    fn states(&mut self, seconds: u64) -> Vec<Progress> {
        self.step(clock(seconds), Findings::of).pods.iter().map(|it| it.state).collect()
    }

    fn verdict(&mut self, seconds: u64) -> Option<Verdict> {
        self.at(clock(seconds)).first().map(|(_, verdict)| *verdict)
    }

    /// Deletes the first pod, and has its owner make `next`.
    fn replace(&mut self, next: Option<Pod>) {
        let pods: Vec<_> = self.pods.iter().collect();
        owners::count(&mut self.ledger, pods[0], &pods, Duration::ZERO);
        let old = self.pods.remove(0);
        self.ledger.actions.insert(old.uid.clone(), Action::new(&old, "", "", Duration::ZERO));
        self.pods.extend(next);
    }
}

/// The pods were captured on the lab node, and are named by what kubectl showed and by their owner.
#[test]
fn real_pods_get_the_verdict_that_their_names_imply() {
    let real: BTreeMap<String, Pod> =
        serde_json::from_str(include_str!("../../../tests/real-pods.json")).unwrap();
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
        let mut world = World::new("", vec![pod]);
        let at_once = world.verdict(0);
        assert_eq!(at_once == expected, !is_unknown || name.ends_with("-job"), "{name}");
        assert_eq!(world.verdict(GRACE), expected, "{name}");
    }
}

#[test]
fn the_guards_of_a_deletion_hold_and_a_rule_can_lift_two_of_them() {
    let lifted =
        "rules.restart-on-reboot = { action = 'delete', bare = true, owners = ['Cluster'] }";
    let kind = "/metadata/ownerReferences/0/kind";
    for (pointer, value, can_be_lifted) in [
        ("/metadata/ownerReferences", json!([]), true),
        ("/metadata/ownerReferences/0/controller", json!(false), true),
        (kind, json!("Cluster"), true),
        (kind, json!("VirtualMachineInstance"), false),
        (kind, json!("Node"), false),
        (kind, json!("Job"), false),
        ("/metadata/annotations", json!({"kubernetes.io/config.mirror": "abc"}), false),
        ("/metadata/annotations", json!({"relight.dev/recover": "False"}), false),
        ("/status/phase", json!("Succeeded"), false),
    ] {
        let verdict =
            |toml| World::new(toml, vec![pod("a", &[(pointer, value.clone())])]).verdict(0);
        assert_eq!(verdict(DELETING), Some(Verdict::Spare), "{pointer} {value}");
        assert_eq!(verdict(lifted) == Some(Verdict::Restart), can_be_lifted, "{pointer} {value}");
    }
}

#[test]
fn a_shutdown_is_a_rejection_unless_the_pod_may_have_done_its_work() {
    for (phase, policy, expected) in
        [("Failed", "Never", true), ("Succeeded", "Always", true), ("Succeeded", "Never", false)]
    {
        let status = json!({"phase": phase, "reason": "Terminated"});
        let pod = pod("a", &[("/status", status), ("/spec/restartPolicy", json!(policy))]);
        assert_eq!(
            (pod.rejected.is_some(), pod.finished),
            (expected, !expected),
            "{phase} {policy}"
        );
    }
}

#[test]
fn a_grace_period_starts_anew_after_a_break_and_never_ends_on_stale_news() {
    let plain = ("/metadata/labels", json!({}));
    let unknown = || pod("a", &[plain.clone(), ("/status", json!({"phase": "Unknown"}))]);
    let mut world = World::new("", vec![unknown()]);
    world.verdict(0);
    world.pods = vec![pod("a", std::slice::from_ref(&plain))];
    assert_eq!(world.verdict(100), None);
    world.pods = vec![unknown()];
    assert_eq!(world.verdict(GRACE), Some(Verdict::Wait(Duration::from_secs(GRACE))));
    assert_eq!(
        world.at(Clock { watched: Duration::ZERO, ..clock(999) })[0].1,
        Verdict::Wait(CATCH_UP)
    );
    assert_eq!(world.verdict(999), Some(Verdict::Restart));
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
        let mut world = World::new(DELETING, vec![plugin("old"), pod("web", &[])]);
        let waiting = ("web".to_owned(), Verdict::Wait(Duration::from_secs(360)));
        assert_eq!(world.at(clock(0)), [("old".into(), Verdict::Restart), waiting]);
        let (seconds, state) =
            if next.is_some() { (1, GateState::Open) } else { (360, GateState::TimedOut) };
        world.replace(next);
        assert_eq!(world.at(clock(seconds)), [("web".into(), Verdict::Restart)]);
        assert_eq!(world.ledger.pass.unwrap().gates["sriov"], state);
    }
    assert_eq!(World::new("", vec![plugin("nothing waits for it")]).verdict(0), None);
}

#[test]
fn an_owner_is_given_up_after_three_rounds_until_one_of_its_pods_works() {
    let mut world = World::new("", vec![rejected("0")]);
    for next in ["1", "2", "3"] {
        assert_eq!(world.verdict(0), Some(Verdict::Restart));
        world.replace(Some(rejected(next)));
    }
    assert_eq!([world.verdict(0), world.verdict(9999)], [Some(Verdict::Stuck); 2]);
    world.pods.push(pod("well", &[]));
    assert_eq!(world.verdict(9999), Some(Verdict::Restart));
}

#[test]
fn an_owner_keeps_its_count_for_an_hour_and_nothing_of_pods_that_have_gone() {
    for (next, counts) in [(None, vec![1]), (Some(pod("well", &[])), vec![])] {
        let mut world = World::new("", vec![rejected("a"), rejected("sibling")]);
        world.replace(next);
        world.verdict(0);
        assert_eq!(world.ledger.owners["owner"].known, ["sibling".into()].into());

        world.pods.remove(0);
        for seconds in [200, 3599] {
            world.verdict(seconds);
        }
        let owners = || world.ledger.owners.values();
        assert!(owners().all(|rounds| rounds.known.is_empty()));
        assert_eq!(owners().map(|rounds| rounds.count).collect::<Vec<_>>(), counts);
        world.verdict(3600);
        assert!(world.ledger.owners.is_empty());
    }
}

#[test]
fn each_restart_needs_a_ready_replacement_of_its_own() {
    let mut world = World::new(DELETING, vec![pod("a", &[]), pod("b", &[]), pod("c", &[])]);
    world.replace(Some(pod("new", &[])));
    world.replace(Some(pod("slow", &[("/status/conditions", json!([]))])));
    world.replace(None);
    let fates = |world: &mut World, seconds| {
        assert_eq!(world.verdict(seconds), None, "a replacement is no pod from before the boot");
        ["a", "b", "c"].map(|uid| world.ledger.actions[uid].result.clone())
    };
    assert!(matches!(fates(&mut world, 1), [Fate::Recovered(_), Fate::Following, Fate::Following]));
    assert!(matches!(fates(&mut world, 120), [Fate::Recovered(_), Fate::Late(_), Fate::Late(_)]));
    world.pods[1] = pod("slow", &[]);
    assert!(matches!(
        fates(&mut world, 121),
        [Fate::Recovered(_), Fate::Recovered(_), Fate::Unseen]
    ));
}

#[test]
fn no_sibling_passes_for_a_replacement_and_a_daemon_sets_has_to_come() {
    let unready = || pod("new", &[("/status/conditions", json!([]))]);
    let younger = pod("new", &[("/metadata/creationTimestamp", json!("2"))]);
    let daemon = pod("a", &[("/metadata/ownerReferences/0/kind", json!("DaemonSet"))]);
    for (pods, next, expected) in [
        (vec![rejected("a"), pod("sibling", &[])], None, "Unseen"),
        (vec![rejected("a"), pod("sibling", &[]), younger], None, "Recovered"),
        (vec![rejected("a"), pod("sibling", &[]), unready()], None, "Late"),
        (vec![pod("a", &[]), pod("sibling", &[])], Some(unready()), "Late"),
        (vec![daemon], None, "Late"),
    ] {
        let mut world = World::new("", vec![]);
        world.pods = pods;
        world.replace(next);
        for seconds in [0, 120, 9999, 9999] {
            world.verdict(seconds);
        }
        let fate = format!("{:?}", world.ledger.actions["a"].result);
        assert!(fate.starts_with(expected), "{fate}, and not {expected}");
    }
}

#[test]
fn a_forced_pass_leaves_our_own_replacements_out() {
    let mut world = World::new("", vec![pod("a", &[]), pod("sibling", &[])]);
    world.ledger.pass = None;
    world.replace(Some(pod("new", &[])));
    let pods: Vec<_> = world.pods.iter().collect();
    begin_pass(&mut world.ledger, &pods, BTreeSet::new(), Duration::ZERO);
    assert_eq!(world.at(clock(0)), [("sibling".into(), Verdict::Restart)]);
}

#[test]
fn each_reason_for_which_the_kubelet_turns_a_pod_away_is_a_rejection() {
    let failed = |reason| pod("a", &[("/status", json!({"phase": "Failed", "reason": reason}))]);
    for reason in ["TaintToleration", "NodePorts", "InvalidNodeInfo", "OutOfcpu"] {
        assert_eq!(failed(reason).rejected.as_deref(), Some(reason));
    }
    assert_eq!(failed("DeadlineExceeded").rejected, None);
}

#[test]
fn a_condition_that_is_false_on_a_healthy_pod_does_not_make_it_unready() {
    let is_unmet = |kind| {
        let conditions = json!([{"type": kind, "status": "False"}]);
        pod("a", &[("/status/conditions", conditions)]).has_unmet_condition
    };
    assert!(is_unmet("ContainersReady") && is_unmet("example.com/readiness-gate"));
    for kind in ["AllContainersRestarting", "DisruptionTarget", "PodResizePending"] {
        assert!(!is_unmet(kind), "{kind}");
    }
}
