//! One node under its load, for as many rounds as it passes.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::checks::{self, Check, Findings, Wanted};
use super::ends::{self, Ends};
use super::inflict::{Aftermath, inflict};
use super::load::{Load, PLUGINS, VENDOR_UNIT};
use super::plan::Plan;
use super::scene::Scene;
use crate::audit::Audit;
use crate::wait::{self, PATIENCE};
use crate::{Namespace, database};

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Outcome {
    pub cuts: usize,
    pub missed_its_moment: bool,
    pub writes: u64,
    /// Of all writes on this node so far, unless they could not be read.
    pub lost_writes: Option<u64>,
    /// The same two for PostgreSQL's rows, and for the objects of a round that puts etcd under load.
    pub rows: u64,
    pub lost_rows: Option<u64>,
    pub etcd_writes: u64,
    pub lost_etcd_writes: Option<u64>,
    /// Seconds from the end of the fault until every pod was Ready, and stayed so.
    pub ready_after: Option<f64>,
    /// The same, until nothing at all was wrong.
    pub clean_after: Option<f64>,
    /// What was wrong at the last look but one.
    pub slowest: Findings,
    pub findings: Findings,
}

pub struct Node<'a> {
    pub load: Load<'a>,
    audit: Audit,
    pub ends: Ends,
}

impl<'a> Node<'a> {
    pub fn start(namespace: &'a Namespace<'a>, has_relight: bool) -> Result<Self> {
        let ends = Ends::keep(namespace.lab)?;
        let load = Load::start(namespace, has_relight)?;
        let mut this = Self { load, audit: Audit::default(), ends };
        let Outcome { findings, .. } = this.judge(&Aftermath::of_nothing(), PATIENCE)?;
        ensure!(findings.0.is_empty(), "before any fault: {findings:?}");
        Ok(this)
    }

    pub fn round(&mut self, plan: &Plan, patience: Duration) -> Outcome {
        self.load.writers.uses_folder = plan.forces_log;
        let (writers, database) = (self.load.writers.clone(), self.load.database.clone());
        let (writes, rows) = (writers.acknowledged(), database.committed());
        let aftermath = database.during(5, || writers.during(5, || inflict(&mut self.load, plan)));
        let outcome = aftermath.and_then(|aftermath| self.judge(&aftermath, patience));
        let outcome = outcome.unwrap_or_else(|error| Outcome {
            findings: Findings::of_error(error),
            ..Outcome::default()
        });
        Outcome {
            writes: writers.acknowledged() - writes,
            rows: database.committed() - rows,
            ..outcome
        }
    }

    /// Leaves the node alone, so that grace periods run out, and judges it again.
    pub fn rest(&mut self, time: Duration) -> Findings {
        std::thread::sleep(time);
        let outcome = self.judge(&Aftermath::of_nothing(), Duration::ZERO);
        outcome.map_or_else(Findings::of_error, |outcome| outcome.findings)
    }

    fn judge(&mut self, aftermath: &Aftermath, patience: Duration) -> Result<Outcome> {
        let mut outcome = self.settle(aftermath, patience);
        let found = &mut outcome.findings;
        let (audit, apps) = (self.audit.take()?, self.load.apps());
        found.add(Check::Deletions, checks::deleted_without_cause(&audit, &apps));

        let ends = self.ends.take(self.load.namespace.lab)?;
        found.add(Check::Daemons, ends::unexplained(ends, aftermath));

        // What is in a volume can be read only through a pod that runs.
        let has_api = !found.has(Check::Round);
        let unready = found.0.get(&Check::Ready).cloned().unwrap_or_default();
        let runs = |app: &str| has_api && !unready.iter().any(|other| other == app);
        // What cannot be read although its pod runs is lost, all of it.
        let mut count = |what: &str, all: u64, lost: Result<u64>| {
            let wrong = match &lost {
                Ok(0) => None,
                Ok(lost) => Some(format!("{lost} {what} are missing")),
                Err(error) => Some(format!("the {what} cannot be read: {error:#}")),
            };
            found.add(Check::Writes, wrong);
            Some(lost.unwrap_or(all))
        };
        outcome.etcd_writes = aftermath.etcd_writes.count();
        if has_api {
            outcome.lost_etcd_writes = count(
                "objects",
                outcome.etcd_writes,
                aftermath.etcd_writes.take_lost(self.load.namespace),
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

    /// Looks until nothing is wrong, or `patience` has run out.
    fn settle(&mut self, aftermath: &Aftermath, patience: Duration) -> Outcome {
        let mut outcome = Outcome {
            cuts: aftermath.cuts,
            missed_its_moment: aftermath.missed,
            ..Outcome::default()
        };
        loop {
            let started = Instant::now();
            outcome.slowest = std::mem::take(&mut outcome.findings);
            outcome.findings = self.look(aftermath).unwrap_or_else(Findings::of_error);
            let (found, elapsed) = (&outcome.findings, aftermath.relief.elapsed());
            let is_ready = !found.has(Check::Round) && !found.has(Check::Ready);
            let now = Some((elapsed.as_secs_f64() * 10.0).round() / 10.0);
            outcome.ready_after = outcome.ready_after.or(now).filter(|_| is_ready);
            outcome.clean_after = now.filter(|_| found.0.is_empty());
            // The other pods are given their time first, so that their data is read.
            let is_over =
                found.has(Check::Survival) && elapsed > patience.min(Duration::from_secs(60));
            if found.0.is_empty() || is_over || elapsed > patience {
                return outcome;
            }
            // Looking takes processor time from the node.
            std::thread::sleep((started.elapsed() * 2).min(Duration::from_secs(2)));
        }
    }

    fn look(&mut self, aftermath: &Aftermath) -> Result<Findings> {
        self.load.catch_up()?;
        let Load { namespace, has_relight, claims, .. } = &self.load;
        let restarts = has_relight.then_some(aftermath.due.as_slice());
        let wanted = Wanted { apps: self.load.apps(), claims, restarts };
        let mut found = checks::judge(&Scene::take(namespace)?, &wanted);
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
