//! One step of the work: decide on the pods as they are now, do what is due, and write it down.

mod delete;
mod in_place;
mod queue;

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use common::api::Credential;
use common::legacy::safe_mode;
use common::time::Backoff;

use crate::cli::Settings;
use crate::decide::{self, Case, Clock, Verdict, verify};
use crate::dismiss;
use crate::findings::{Findings, Progress};
use crate::herald::Herald;
use crate::ledger::{Fate, Hold, Ledger};
use crate::look;
use crate::look::cluster::Cluster;
use crate::look::obstacles::Obstacles;
use crate::look::pod::Pod;
use crate::rules::{Rules, When};

/// How long the boot pass bears with a held pod, beyond its rules' own waits. A restart weeks after
/// the boot would help nobody.
const PASS_LENGTH: Duration = Duration::from_secs(15 * 60);
const LOOK_ELSEWHERE: Duration = Duration::from_secs(5);

pub struct Recovery<'a> {
    pub settings: &'a Settings,
    pub rules: &'a Rules,
    pub node: &'a str,
    pub credential: &'a Credential,
    pub obstacles: Obstacles<'a>,
    pub dry_run: bool,
    pub ledger: Ledger,
    pub memory: Memory,
}

/// What may be lost with the process.
#[derive(Default)]
pub struct Memory {
    /// Whether the next step begins a boot pass even if there has been one.
    forced: bool,
    /// This process has taken no step yet.
    is_new: bool,
    saved: Option<Ledger>,
    next_action: Duration,
    /// By UID: when to try again, and whether the pod was Ready at the last try.
    retries: BTreeMap<String, (Duration, Backoff, bool)>,
    /// By the UID of their pod.
    removals: BTreeMap<String, in_place::Removal>,
    cluster: Cluster,
    looked_elsewhere: Option<Duration>,
    herald: Herald,
}

/// Where things stand after a step.
pub struct Standing {
    pub findings: Findings,
    /// Nothing is left that waiting would change soon.
    pub is_quiet: bool,
    /// When to take the next step if no pod changes.
    pub pause: Option<Duration>,
}

impl Recovery<'_> {
    pub async fn step(&mut self, pods: &[&Pod], clock: Clock) -> io::Result<Standing> {
        if self.ledger.boot_pass
            && (std::mem::take(&mut self.memory.forced) || self.ledger.pass.is_none())
        {
            decide::begin_pass(&mut self.ledger, pods, look::dead_containers(pods), clock.now);
        }
        if self.memory.is_new && self.is_pass_overdue(clock.now) {
            // An earlier process left it open, long ago.
            let clock = Clock { watched: Duration::MAX, ..clock };
            let cases = decide::assess(&mut self.ledger, self.rules, pods, clock);
            self.end_pass(&cases, false, clock);
        }
        self.memory.is_new = false;
        let mut pauses = vec![self.look_elsewhere(pods, clock).await];
        let deadline = self.settings.deadline;
        dismiss::apply(&self.settings.run_dir, &mut self.ledger);
        pauses.push(verify::follow(&mut self.ledger, pods, &self.memory.cluster, deadline, clock));
        pauses.push(decide::in_place::follow(&mut self.ledger, pods, deadline, clock));
        pauses.push(self.remove_sandboxes(pods, clock).await);
        let cases = decide::assess(&mut self.ledger, self.rules, pods, clock);
        let due: Vec<_> = cases.iter().filter(|case| case.verdict == Verdict::Restart).collect();
        self.forget_all_but(&due);
        let mistake = safe_mode::reason();
        decide::extend_pass_in_safe_mode(&mut self.ledger, &cases, mistake.as_deref(), clock.now);
        pauses.push(self.restart_next(&due, pods, clock).await?);
        pauses.extend(cases.iter().map(|case| match case.verdict {
            Verdict::Wait(left) => Some(left),
            _ => None,
        }));

        let findings = Findings::of(&self.ledger, &cases);
        self.memory.herald.log(&findings, self.dry_run);
        let mut unwritten = None;
        if !self.dry_run {
            let (herald, api) = (&mut self.memory.herald, (self.credential, self.node));
            unwritten = herald.write_events(api, &mut self.ledger, &findings, clock).await;
        }
        let news = decide::awaits_news(&self.ledger, pods, clock);
        let is_under_way =
            |state| matches!(state, Progress::Restarting | Progress::Pending | Progress::Waiting);
        let is_fresh = |hold: &Hold| clock.left(deadline, hold.since).is_some();
        let is_quiet = news.is_none()
            && !findings.pods.iter().any(|finding| is_under_way(finding.state))
            && (self.dry_run || !self.ledger.held.values().any(is_fresh));
        pauses.extend([unwritten, news, self.end_pass(&cases, is_quiet, clock)]);
        self.save()?;
        common::legacy::status(&findings.summary());
        Ok(Standing { findings, is_quiet, pause: pauses.into_iter().flatten().min() })
    }

    /// Takes `--boot-pass` into account.
    pub fn start(&mut self, boot_pass: bool, now: Duration) -> io::Result<()> {
        self.memory.is_new = true;
        self.memory.cluster = Cluster::new(self.settings.other_nodes);
        self.memory.forced =
            boot_pass && (self.ledger.open_pass().is_none() || self.is_pass_overdue(now));
        self.ledger.boot_pass |= boot_pass;
        // Now, so that the pass is still owed if the API takes hours and we are restarted meanwhile.
        self.save()
    }

    fn pass_length(&self) -> Duration {
        PASS_LENGTH.saturating_add(self.rules.longest_wait())
    }

    fn is_pass_overdue(&self, now: Duration) -> bool {
        self.ledger
            .open_pass()
            .is_some_and(|pass| now.saturating_sub(pass.counts_from()) > self.pass_length())
    }

    fn save(&mut self) -> io::Result<()> {
        if !self.dry_run && self.memory.saved.as_ref() != Some(&self.ledger) {
            self.ledger.save(&self.settings.run_dir)?;
            self.memory.saved = Some(self.ledger.clone());
        }
        Ok(())
    }

    /// Ends the boot pass when its work is done or its time is up. Returns the time that it has left.
    fn end_pass(&mut self, cases: &[Case<'_>], is_quiet: bool, clock: Clock) -> Option<Duration> {
        let left = clock.left(self.pass_length(), self.ledger.open_pass()?.counts_from());
        let pass = self.ledger.pass.as_mut()?;
        let owed =
            cases.iter().filter(|case| case.when == When::Boot && case.verdict == Verdict::Restart);
        let mut owed = owed.peekable();
        if left.is_some() && !(is_quiet && owed.peek().is_none()) {
            return left;
        }
        let why = |case: &Case<'_>| {
            self.ledger.held.get(&case.pod.uid).map_or(&case.why, |hold| &hold.why).clone()
        };
        pass.missed = owed.map(|case| (case.pod.uid.clone(), why(case))).collect();
        pass.ended = true;
        Some(Duration::ZERO)
    }

    /// Looks for replacements on other nodes, as far as the credential may. Returns when to look again.
    async fn look_elsewhere(&mut self, pods: &[&Pod], clock: Clock) -> Option<Duration> {
        let Memory { cluster, looked_elsewhere, .. } = &mut self.memory;
        let owners = verify::out_of_sight(&self.ledger, pods);
        let is_urgent = self.ledger.actions.values().any(|action| action.result == Fate::Following);
        let period = if is_urgent { LOOK_ELSEWHERE } else { LOOK_ELSEWHERE * 60 };
        let next = looked_elsewhere.map_or(clock.now, |last| last + period);
        if next > clock.now && !owners.is_empty() {
            return Some(next.saturating_sub(clock.now));
        }
        cluster.refresh(self.credential, self.node, &owners).await;
        *looked_elsewhere = (!owners.is_empty()).then_some(clock.now);
        looked_elsewhere.map(|_| period)
    }
}
