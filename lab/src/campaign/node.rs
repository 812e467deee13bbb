//! Runs rounds on one node: it injects each fault, waits for the recovery, and checks the result.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::checks::{self, Check, Expected, Findings, Standard};
use super::exits::{self, DaemonExits};
use super::harm;
use super::inject::{InjectedFault, inject};
use super::load::{Load, PLUGINS, VENDOR_UNIT};
use super::plan::{Fault, Plan};
use super::state::{self, State, name, text};
use crate::audit::Audit;
use crate::command::Output;
use crate::pods::has_condition;
use crate::{Namespace, NodeKind, database, wait};

/// The result of one round. Its field names are those in `rounds.jsonl`.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Outcome {
    pub cuts: usize,
    pub missed_its_moment: bool,
    pub needed_fsck: bool,
    /// How many pieces a disk that lies has undone.
    pub undone: Option<u64>,
    /// How many writes were acknowledged in this round.
    pub writes: u64,
    /// How many more of this node's writes are missing than before the round, or `None` if they could not be read.
    pub lost_writes: Option<u64>,
    /// This and the next three are the same counts for PostgreSQL's rows and for objects in etcd.
    pub rows: u64,
    pub lost_rows: Option<u64>,
    pub etcd_writes: u64,
    pub lost_etcd_writes: Option<u64>,
    /// Seconds from the end of the fault until every pod was Ready, and stayed so.
    pub ready_after: Option<f64>,
    /// Seconds from the end of the fault until every check passed.
    pub clean_after: Option<f64>,
    /// The checks that still failed at the last look but one, which were the slowest to pass.
    pub slowest: Findings,
    pub findings: Findings,
    /// The failed checks that the round's [`Standard`] does not require.
    pub excused: Findings,
    /// If a pod stayed down: the problems that `relight status` then named.
    pub causes: Vec<String>,
}

pub struct Node<'a> {
    pub load: Load<'a>,
    audit: Audit,
    pub exits: DaemonExits,
    /// The records and the rows that earlier rounds have lost.
    lost_before: [u64; 2],
    /// That of the last round.
    pub standard: Standard,
}

impl<'a> Node<'a> {
    pub fn start(namespace: &'a Namespace<'a>, has_relight: bool) -> Result<Self> {
        let exits = DaemonExits::start_recording(namespace.lab)?;
        // An earlier test may have used this node, and deleted pods of the same names.
        let audit = Audit::from_now()?;
        let load = Load::start(namespace, has_relight)?;
        let mut this = Self { load, audit, exits, lost_before: [0; 2], standard: Standard::Full };
        let Outcome { findings, .. } = this.evaluate(&InjectedFault::no_fault(), wait::TIMEOUT)?;
        ensure!(findings.0.is_empty(), "before any fault: {findings:?}");
        if has_relight && namespace.lab.kind == NodeKind::Machine {
            // This saves waiting four minutes for the daemon to take one.
            namespace.lab.sh("etcd-recovery snapshot")?;
        }
        Ok(this)
    }

    pub fn round(&mut self, plan: &Plan, timeout: Duration) -> Outcome {
        self.load.writers.uses_folder = plan.writes_to_folder;
        self.standard = match plan.lie {
            Some(_) => Standard::LyingDisk,
            None if self.load.has_relight => Standard::Full,
            None => Standard::Stock,
        };
        let (writers, database) = (self.load.writers.clone(), self.load.database.clone());
        let (writes, rows) = (writers.acknowledged(), database.committed());
        let injected = database.during(5, || writers.during(5, || inject(&mut self.load, plan)));
        let outcome = injected.and_then(|injected| self.evaluate(&injected, timeout));
        let mut outcome = outcome.unwrap_or_else(|error| Outcome {
            findings: Findings::from_error(error),
            ..Outcome::default()
        });
        let (lab, found) = (self.load.namespace.lab, &mut outcome.findings);
        if found.0.is_empty() && plan.fault == Fault::CutAtSnapshot && plan.lie.is_none() {
            found.add_error(Check::Snapshots, self.load.check_snapshot());
        }
        outcome.excused.0 = found.0.extract_if(.., |it, _| !self.standard.requires(*it)).collect();
        if !found.is_down() {
            found.add_error(Check::Round, harm::remove_set_aside(lab));
        }
        self.ask_status_if_down(&mut outcome);
        Outcome {
            writes: writers.acknowledged() - writes,
            rows: database.committed() - rows,
            ..outcome
        }
    }

    /// Records the problems that `relight status` names on a node with a pod down.
    fn ask_status_if_down(&self, outcome: &mut Outcome) {
        if !outcome.findings.is_down() || !self.load.has_relight {
            return;
        }
        let (code, stdout) = match self.load.namespace.lab.try_sh("relight status -o json") {
            Ok(Output { code, stdout, .. }) => (code, stdout),
            Err(_) => (None, String::new()),
        };
        let report: Value = serde_json::from_str(&stdout).unwrap_or_default();
        // A node without KVM always has that problem, so it would hide the lack of any other.
        let is_cause =
            |it: &&Value| it["severity"] == "error" && it["code"] != "VirtualizationUnavailable";
        let problems = report["problems"].as_array().into_iter().flatten().filter(is_cause);
        let describe = |it: &Value| format!("{}: {}", text(&it["code"]), text(&it["message"]));
        outcome.causes = problems.map(describe).collect();
        if code != Some(3) || outcome.causes.is_empty() {
            outcome.findings.add(Check::Status, [format!("it exits {code:?}, and names no cause")]);
        }
    }

    /// Leaves the node alone after a round, so that grace periods run out, and checks it again.
    pub fn rest(&mut self, time: Duration, outcome: &mut Outcome) {
        std::thread::sleep(time);
        let later = self.evaluate(&InjectedFault::no_fault(), Duration::ZERO);
        outcome.findings = later.map_or_else(Findings::from_error, |it| it.findings);
        outcome.ready_after = outcome.ready_after.filter(|_| !outcome.findings.is_down());
        self.ask_status_if_down(outcome);
    }

    /// Waits for the recovery, and then runs the checks that are made only once in a round.
    fn evaluate(&mut self, injected: &InjectedFault, timeout: Duration) -> Result<Outcome> {
        let mut outcome = self.wait_for_recovery(injected, timeout);
        let found = &mut outcome.findings;
        let (audit, apps) = (self.audit.take()?, self.load.apps());
        found.add(Check::Deletions, checks::deleted_without_cause(&audit, &apps));

        let exits = self.exits.take(self.load.namespace.lab)?;
        found.add(Check::Daemons, exits::unexplained(exits, injected));

        // What is in a volume can be read only through a pod that runs.
        let has_api = !found.has(Check::Round);
        let unready = found.0.get(&Check::Ready).cloned().unwrap_or_default();
        let runs = |app: &str| has_api && !unready.iter().any(|other| other == app);
        let mut count = |what: &str, before: &mut u64, lost: Result<u64>| match lost {
            Ok(lost) => {
                let new = lost.saturating_sub(std::mem::replace(before, lost));
                found.add(Check::Writes, (new > 0).then(|| format!("{new} {what} are missing")));
                Some(new)
            }
            // A pod that cannot give its data is not back, whatever its probe says.
            Err(error) => {
                found.add(Check::Ready, [format!("the {what} cannot be read: {error:#}")]);
                None
            }
        };
        let [records_before, rows_before] = &mut self.lost_before;
        outcome.etcd_writes = injected.etcd_writes.count();
        if has_api {
            outcome.lost_etcd_writes =
                count("objects", &mut 0, injected.etcd_writes.take_lost(self.load.namespace));
        }
        if runs(database::APP) {
            outcome.lost_rows = count("rows", rows_before, self.load.database.lost());
        }
        if runs("db") {
            let lost = wait::until("the writers' files are read", || self.load.writers.lost());
            outcome.lost_writes = count("records", records_before, lost);
            found.add_error(Check::Growth, self.load.check_sizes());
        }
        let refused = self.load.writers.refused();
        found.add(Check::Writes, (refused > 0).then(|| format!("{refused} writes have failed")));
        outcome.ready_after = outcome.ready_after.filter(|_| !found.is_down());
        if outcome.ready_after.is_some() {
            found.add_error(Check::Images, self.load.check_images());
            found.add_error(Check::Writes, self.load.check_guests());
        }
        Ok(outcome)
    }

    /// Checks the node again and again, until every check passes or `timeout` has run out.
    fn wait_for_recovery(&mut self, injected: &InjectedFault, timeout: Duration) -> Outcome {
        let mut outcome = Outcome {
            cuts: injected.cuts,
            missed_its_moment: injected.missed_moment,
            needed_fsck: injected.needed_fsck,
            undone: injected.undone,
            ..Outcome::default()
        };
        loop {
            let started = Instant::now();
            outcome.slowest = std::mem::take(&mut outcome.findings);
            let is_early = injected.ended_at.elapsed() < timeout / 4;
            outcome.findings =
                self.check_state(injected, is_early).unwrap_or_else(Findings::from_error);
            let (found, elapsed) = (&outcome.findings, injected.ended_at.elapsed());
            let is_ready = !found.is_down();
            let now = Some((elapsed.as_secs_f64() * 10.0).round() / 10.0);
            outcome.ready_after = outcome.ready_after.or(now).filter(|_| is_ready);
            outcome.clean_after = now.filter(|_| found.0.is_empty());
            // A failed bare pod never recovers. Still give the other pods a minute, so that their
            // data can be read.
            let cannot_recover =
                found.has(Check::Survival) && elapsed > timeout.min(Duration::from_secs(60));
            // The checks that are not required may never pass, so the pods only have to stay Ready.
            let has_stayed =
                outcome.ready_after.is_some_and(|it| elapsed.as_secs_f64() > it + 10.0);
            let meets_standard = !found.0.keys().any(|it| self.standard.requires(*it));
            let is_back = found.0.is_empty() || meets_standard && has_stayed;
            if is_back || cannot_recover || elapsed > timeout {
                return outcome;
            }
            // Pause, because each look takes processor time from the node.
            std::thread::sleep((started.elapsed() * 2).min(Duration::from_secs(2)));
        }
    }

    fn check_state(&mut self, injected: &InjectedFault, is_early: bool) -> Result<Findings> {
        self.load.catch_up()?;
        // A look inside the machine takes seconds of its one processor, which would slow the recovery.
        if is_early && self.load.namespace.lab.kind == NodeKind::Machine {
            let pods = self.load.namespace.list("pods --request-timeout=10s")?;
            let is_up = |app: &&str| {
                pods.iter().any(|pod| state::app(name(pod)) == *app && has_condition(pod, "Ready"))
            };
            let mut found = Findings::default();
            found.add(Check::Ready, self.load.apps().into_iter().filter(|app| !is_up(app)));
            if found.is_down() {
                return Ok(found);
            }
        }
        let Load { namespace, has_relight, claims, snapshot, .. } = &self.load;
        let snapshot = snapshot.as_ref().map(|it| it.name.as_str());
        let restarts = has_relight.then_some(injected.labelled_pods.as_slice());
        let expected = Expected { apps: self.load.apps(), claims, snapshot, restarts };
        let mut found = checks::check_all(&State::take(namespace, *has_relight)?, &expected);
        if found.has(Check::Ready) {
            return Ok(found);
        }
        let calls = namespace.lab.sh(&format!("cat /run/{VENDOR_UNIT}.log"))?;
        let absent = PLUGINS.iter().filter(|id| !calls.contains(&format!("{id} registered")));
        found.add(Check::Plugins, absent);
        if found.has(Check::Growth) {
            namespace.nudge("db-0")?;
        }
        if *has_relight && found.0.is_empty() {
            found.add(Check::Alarms, namespace.lab.alarms()?);
        }
        Ok(found)
    }
}
