//! Tests of whole steps. Most of them use a simulated [`Node`], with no API server and no runtime.

mod awaited;
mod holds;
mod pods;
mod replacements;
mod restarts;
mod rules;

use std::time::Duration;

use serde_json::{Value, json};

use crate::decide::{Clock, Decision, Inputs, Verdict, boot_pass, owners};
use crate::ledger::{Deletion, Ledger};
use crate::look::Pod;
use crate::look::cluster::Cluster;
use crate::reconcile;
use crate::report::rows::{Overview, PodState};
use crate::rules::{Rules, file};
use crate::testing::pod;

const GRACE: u64 = 180;
const DEADLINE: Duration = Duration::from_secs(120);
const DELETING: &str = "rules.restart-on-reboot.action = 'delete'";
const KIND: &str = "/metadata/ownerReferences/0/kind";

struct Node {
    rules: Rules,
    ledger: Ledger,
    pods: Vec<Pod>,
    cluster: Cluster,
    has_disk_pressure: bool,
}

fn rejected(uid: &str) -> Pod {
    pod(uid, &[("/status", json!({"phase": "Failed", "reason": "NodeAffinity"}))])
}

fn clock(seconds: u64) -> Clock {
    Clock::at(Duration::from_secs(seconds))
}

impl Node {
    /// Just after a boot, when the containers that `pods` show as running are dead.
    fn new(toml: &str, pods: Vec<Pod>) -> Self {
        let rules = file::parse(&[("a.toml", toml)], Duration::from_secs(GRACE));
        let mut ledger = Ledger { wants_boot_pass: true, ..Ledger::default() };
        let dead = pods.iter().flat_map(|pod| pod.containers.clone()).collect();
        ledger.pass = Some(boot_pass::begin(&ledger, &Vec::from_iter(&pods), dead, Duration::ZERO));
        let (cluster, has_disk_pressure) = (Cluster::new(true), false);
        Self { rules: rules.unwrap(), ledger, pods, cluster, has_disk_pressure }
    }

    /// As [`Self::new`], once those pods have started again.
    fn started(toml: &str, pods: Vec<Pod>) -> Self {
        let mut node = Self::new(toml, pods);
        node.ledger.pass.as_mut().unwrap().dead_containers.clear();
        node
    }

    fn step<T>(&mut self, clock: Clock, inspect: impl Fn(&Ledger, &[Decision<'_>]) -> T) -> T {
        let Self { rules, ledger, pods, cluster, has_disk_pressure } = self;
        let (pods, has_disk_pressure) = (&Vec::from_iter(&*pods), *has_disk_pressure);
        let inputs = Inputs { rules, pods, deadline: DEADLINE, clock, has_disk_pressure };
        let (decisions, _) = reconcile::evaluate(ledger, inputs, cluster);
        inspect(ledger, &decisions)
    }

    fn decide<T>(&mut self, clock: Clock, part: impl Fn(&Decision<'_>) -> T) -> Vec<T> {
        self.step(clock, |_, decisions| decisions.iter().map(&part).collect())
    }

    fn at(&mut self, clock: Clock) -> Vec<(String, Verdict)> {
        self.decide(clock, |it| (it.pod.uid.clone(), it.verdict))
    }

    fn overview(&mut self, seconds: u64) -> Overview {
        let pods = self.pods.clone();
        let pods = Vec::from_iter(&pods);
        self.step(clock(seconds), |ledger, decisions| Overview::new("n", ledger, &pods, decisions))
    }

    /// The states that `status` would show.
    fn states(&mut self, seconds: u64) -> Vec<PodState> {
        self.overview(seconds).rows.iter().map(|it| it.state).collect()
    }

    fn verdict(&mut self, seconds: u64) -> Option<Verdict> {
        self.at(clock(seconds)).first().map(|(_, verdict)| *verdict)
    }

    /// Deletes the first pod, and has its owner make `next`.
    fn replace(&mut self, next: Option<Pod>) {
        let pods = &Vec::from_iter(&self.pods);
        let (rules, has_disk_pressure) = (&self.rules, self.has_disk_pressure);
        let inputs = Inputs { rules, pods, deadline: DEADLINE, clock: clock(0), has_disk_pressure };
        self.ledger.owners.extend(owners::after_deletion(&self.ledger, inputs, pods[0]));
        let old = self.pods.remove(0);
        let deletion = Deletion { confirmed: true, ..Deletion::new(&old, "", "", Duration::ZERO) };
        self.ledger.deletions.insert(old.uid, deletion);
        self.pods.extend(next);
    }
}
