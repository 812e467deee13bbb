//! Runs rounds on one node: it injects each fault, waits for the recovery, and checks the result.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::checks::{self, Check, Expected, Findings};
use super::exits::{self, DaemonExits};
use super::inject::{InjectedFault, inject};
use super::load::{Load, PLUGINS, VENDOR_UNIT};
use super::plan::Plan;
use super::snapshot::Snapshot;
use crate::audit::Audit;
use crate::wait;
use crate::{Namespace, database};

/// The result of one round. Its field names are those in `rounds.jsonl`.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Outcome {
    pub cuts: usize,
    pub missed_its_moment: bool,
    /// How many writes were acknowledged in this round.
    pub writes: u64,
    /// How many of all writes on this node so far are missing, or `None` if they could not be read.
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
    /// The checks that still failed in the last snapshot but one, which were the slowest to pass.
    pub slowest: Findings,
    pub findings: Findings,
}

pub struct Node<'a> {
    pub load: Load<'a>,
    audit: Audit,
    pub exits: DaemonExits,
}

impl<'a> Node<'a> {
    pub fn start(namespace: &'a Namespace<'a>, has_relight: bool) -> Result<Self> {
        let exits = DaemonExits::start_recording(namespace.lab)?;
        // An earlier test may have used this node, and deleted pods of the same names.
        let audit = Audit::from_now()?;
        let load = Load::start(namespace, has_relight)?;
        let mut this = Self { load, audit, exits };
        let Outcome { findings, .. } = this.evaluate(&InjectedFault::no_fault(), wait::TIMEOUT)?;
        ensure!(findings.0.is_empty(), "before any fault: {findings:?}");
        Ok(this)
    }

    pub fn round(&mut self, plan: &Plan, timeout: Duration) -> Outcome {
        self.load.writers.uses_folder = plan.writes_to_folder;
        let (writers, database) = (self.load.writers.clone(), self.load.database.clone());
        let (writes, rows) = (writers.acknowledged(), database.committed());
        let injected = database.during(5, || writers.during(5, || inject(&mut self.load, plan)));
        let outcome = injected.and_then(|injected| self.evaluate(&injected, timeout));
        let outcome = outcome.unwrap_or_else(|error| Outcome {
            findings: Findings::from_error(error),
            ..Outcome::default()
        });
        Outcome {
            writes: writers.acknowledged() - writes,
            rows: database.committed() - rows,
            ..outcome
        }
    }

    /// Leaves the node alone, so that grace periods run out, and checks it again.
    pub fn rest(&mut self, time: Duration) -> Findings {
        std::thread::sleep(time);
        let outcome = self.evaluate(&InjectedFault::no_fault(), Duration::ZERO);
        outcome.map_or_else(Findings::from_error, |outcome| outcome.findings)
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
        // If the pod runs and its data cannot be read, all of that data counts as lost.
        let mut count = |what: &str, all: u64, lost: Result<u64>| {
            let failure = match &lost {
                Ok(0) => None,
                Ok(lost) => Some(format!("{lost} {what} are missing")),
                Err(error) => Some(format!("the {what} cannot be read: {error:#}")),
            };
            found.add(Check::Writes, failure);
            Some(lost.unwrap_or(all))
        };
        outcome.etcd_writes = injected.etcd_writes.count();
        if has_api {
            outcome.lost_etcd_writes = count(
                "objects",
                outcome.etcd_writes,
                injected.etcd_writes.take_lost(self.load.namespace),
            );
        }
        if runs(database::APP) {
            outcome.lost_rows =
                count("rows", self.load.database.committed(), self.load.database.lost());
        }
        if runs("db") {
            let lost = wait::until("the writers' files are read", || self.load.writers.lost());
            outcome.lost_writes = count("records", self.load.writers.acknowledged(), lost);
            found.add(
                Check::Growth,
                self.load.check_sizes().err().map(|error| format!("{error:#}")),
            );
        }
        let refused = self.load.writers.refused();
        found.add(Check::Writes, (refused > 0).then(|| format!("{refused} writes have failed")));
        if outcome.ready_after.is_some() {
            found.add(
                Check::Images,
                self.load.check_images().err().map(|error| format!("{error:#}")),
            );
            found.add(
                Check::Writes,
                self.load.check_guests().err().map(|error| format!("{error:#}")),
            );
        }
        Ok(outcome)
    }

    /// Checks the node again and again, until every check passes or `timeout` has run out.
    fn wait_for_recovery(&mut self, injected: &InjectedFault, timeout: Duration) -> Outcome {
        let mut outcome = Outcome {
            cuts: injected.cuts,
            missed_its_moment: injected.missed_moment,
            ..Outcome::default()
        };
        loop {
            let started = Instant::now();
            outcome.slowest = std::mem::take(&mut outcome.findings);
            outcome.findings = self.check_snapshot(injected).unwrap_or_else(Findings::from_error);
            let (found, elapsed) = (&outcome.findings, injected.ended_at.elapsed());
            let is_ready = !found.has(Check::Round) && !found.has(Check::Ready);
            let now = Some((elapsed.as_secs_f64() * 10.0).round() / 10.0);
            outcome.ready_after = outcome.ready_after.or(now).filter(|_| is_ready);
            outcome.clean_after = now.filter(|_| found.0.is_empty());
            // A failed bare pod never recovers. Still give the other pods a minute, so that their
            // data can be read.
            let cannot_recover =
                found.has(Check::Survival) && elapsed > timeout.min(Duration::from_secs(60));
            if found.0.is_empty() || cannot_recover || elapsed > timeout {
                return outcome;
            }
            // Pause, because each snapshot takes processor time from the node.
            std::thread::sleep((started.elapsed() * 2).min(Duration::from_secs(2)));
        }
    }

    fn check_snapshot(&mut self, injected: &InjectedFault) -> Result<Findings> {
        self.load.catch_up()?;
        let Load { namespace, has_relight, claims, .. } = &self.load;
        let restarts = has_relight.then_some(injected.labelled_pods.as_slice());
        let expected = Expected { apps: self.load.apps(), claims, restarts };
        let mut found = checks::check_all(&Snapshot::take(namespace)?, &expected);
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
