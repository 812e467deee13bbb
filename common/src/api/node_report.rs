//! Shows a daemon's problems and repairs on its Node, so that `kubectl` can see them.
//!
//! As with node-problem-detector, each daemon keeps one condition, which is False while all is well.
//! Each repair becomes an event. Repairs are read from the history on disk, so those made before the
//! API server was up, or in an earlier boot, are sent too.

use std::path::Path;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, NodeCondition, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Credential, Error, Event, request};
use crate::problem::{CommonCode, Problem};
use crate::program::Context;
use crate::report::Reporter;
use crate::report::history::{CachedHistory, History, Recorder};
use crate::time::{self, BUSY_BOOT, Backoff, Boot};
use crate::{systemd, text};

/// Each write costs etcd's disk about 70 KiB. The README's query takes a daemon for dead after 15 minutes.
const HEARTBEAT: Duration = Duration::from_secs(10 * 60);
/// Changes that come within this time of each other are written together.
const SETTLE_TIME: Duration = Duration::from_secs(2);
/// After an outage of the API server, each daemon notices within this time that it is back.
const RECONNECT_TIME: Duration = Duration::from_secs(60);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// How soon after its start a daemon checks its unit, and how often while that is not enabled.
const UNIT_CHECK_INTERVAL: Duration = Duration::from_secs(60);
/// How often it checks a unit that is enabled. Each check starts `systemctl`.
const ENABLED_UNIT_CHECK_INTERVAL: Duration = Duration::from_secs(15 * 60);
const MOST_CHARACTERS: usize = 2000;

/// Keeps the daemon's condition and events on the Node `node` up to date, in a background task.
///
/// It does nothing in a process that is not the long-running daemon.
pub fn report_on_node(context: &Context, credential: &Credential, node: &str) {
    let Some(history) = context.reporter.history().filter(|_| context.is_service) else { return };
    let writer = NodeWriter {
        reporter: context.reporter.clone(),
        credential: credential.clone(),
        node: node.into(),
        history: history.clone(),
        boot_id: Boot::now().unwrap_or_default().id,
    };
    tokio::spawn(writer.run());
    if systemd::under_unit() {
        tokio::spawn(watch_unit(context.reporter.clone()));
    }
}

/// Reports a unit that would not start at the next boot. After that boot, the daemon cannot.
async fn watch_unit(reporter: Reporter) {
    // Waiting keeps `systemctl` out of the boot, and puts the problem after those that stop work now.
    sleep(UNIT_CHECK_INTERVAL).await;
    let mut open = reporter.open_problems();
    loop {
        let daemon = reporter.program().to_owned();
        let check = tokio::task::spawn_blocking(move || systemd::check_unit(&daemon));
        let (main_pid, problem) = check.await.unwrap_or_default();
        // A copy under another unit does not speak for the daemon's own.
        let is_ours = main_pid == Some(std::process::id());
        let problem = problem.filter(|it| is_ours && it.is(CommonCode::UnitNotEnabled));
        let pause =
            if problem.is_some() { UNIT_CHECK_INTERVAL } else { ENABLED_UNIT_CHECK_INTERVAL };
        open.set(problem);
        sleep(pause).await;
    }
}

/// The type of a daemon's condition: `pod-recovery` has `RelightPodRecoveryProblem`.
pub fn condition_type(daemon: &str) -> String {
    format!("Relight{}Problem", heck::AsUpperCamelCase(daemon))
}

/// Decides whether the daemon's `ApiServerUnreachable` belongs in its condition.
///
/// When the condition can be written again, the outage is usually over, and the daemon is about to
/// notice. But its own requests may go on failing, as when a large list times out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Outage {
    #[default]
    None,
    /// The daemon has the problem, and no write has succeeded since.
    Reported,
    /// A write has succeeded. The problem counts if it is still there at this time.
    CountsFrom(Instant),
}

impl Outage {
    fn filter(&mut self, mut problems: Vec<Problem>) -> Vec<Problem> {
        let is_outage = |problem: &Problem| problem.is(CommonCode::ApiServerUnreachable);
        match *self {
            _ if !problems.iter().any(is_outage) => *self = Self::None,
            Self::None => *self = Self::Reported,
            Self::CountsFrom(time) if time <= Instant::now() => return problems,
            Self::Reported | Self::CountsFrom(_) => {}
        }
        problems.retain(|problem| !is_outage(problem));
        problems
    }

    /// Returns when the problem will start to count, if that is still to come.
    fn write_succeeded(&mut self) -> Option<Instant> {
        if *self == Self::Reported {
            *self = Self::CountsFrom(Instant::now() + RECONNECT_TIME);
        }
        match *self {
            Self::CountsFrom(time) if time > Instant::now() => Some(time),
            _ => None,
        }
    }
}

struct NodeWriter {
    reporter: Reporter,
    credential: Credential,
    node: String,
    history: Recorder,
    boot_id: String,
}

impl NodeWriter {
    async fn run(self) {
        let mut changes = self.reporter.subscribe();
        let mut refusal = self.reporter.open_problems();
        let mut backoff = Backoff::up_to(LONGEST_RETRY);
        let (mut written, mut heartbeat) = (None, Instant::now());
        let (mut outage, mut cached) = (Outage::default(), CachedHistory::default());
        loop {
            sleep(SETTLE_TIME).await;
            let has_passed = changes.borrow_and_update().has_passed;
            let history = cached.read(self.history.path());
            let repairs = self.history.summary_of(history, &self.boot_id);
            let problems = outage.filter(self.reporter.problems());
            let wanted = condition(self.reporter.program(), &problems, repairs);
            if Instant::now() >= heartbeat || outage == Outage::Reported {
                (written, heartbeat) = (None, Instant::now() + HEARTBEAT);
            }
            // Before its first pass, a daemon does not know that all is well.
            let is_known = has_passed || wanted.status == "True";
            let write = async {
                if is_known && written.as_ref() != Some(&wanted) {
                    let pause = self.write_condition(wanted.clone()).await?;
                    (written, heartbeat) = (Some(wanted), Instant::now() + pause);
                }
                self.send_events(history).await
            };
            match write.await {
                Ok(()) => {
                    refusal.clear();
                    backoff.reset();
                    let next = outage.write_succeeded().unwrap_or(heartbeat).min(heartbeat);
                    let _ = timeout_at(next, changes.changed()).await;
                }
                Err(error) => {
                    outage = Outage::None;
                    // The daemon's own requests meet the other errors too, and it reports those.
                    refusal.set((error.code() == Some(403)).then(|| self.refusal(&error)));
                    sleep(backoff.pause()).await;
                }
            }
        }
    }

    /// Returns the time until the next heartbeat.
    async fn write_condition(&self, mut condition: NodeCondition) -> Result<Duration, Error> {
        let nodes = Api::<Node>::all(self.credential.client().await?);
        let node = request(nodes.get(&self.node)).await?;
        self.reporter.node_found();
        let mut conditions = node.status.and_then(|it| it.conditions).into_iter().flatten();
        let same =
            conditions.find(|it| it.type_ == condition.type_ && it.status == condition.status);
        let uptime = time::uptime().unwrap_or(Duration::MAX);
        if let Some(pause) = delay_of_write(same.as_ref(), &condition, uptime) {
            return Ok(pause);
        }
        let now = Some(Time(Timestamp::now()));
        condition.last_transition_time =
            same.and_then(|it| it.last_transition_time).or(now.clone());
        condition.last_heartbeat_time = now;
        // A strategic patch merges conditions by their type, so the others stay as they are.
        let patch =
            Patch::Strategic(serde_json::json!({ "status": { "conditions": [condition] } }));
        request(nodes.patch_status(&self.node, &PatchParams::default(), &patch)).await?;
        Ok(HEARTBEAT)
    }

    async fn send_events(&self, history: &History) -> Result<(), Error> {
        // `kubectl describe node` finds a Node's events by its name in the place of the UID.
        let node = &ObjectReference {
            kind: Some("Node".into()),
            name: Some(self.node.clone()),
            uid: Some(self.node.clone()),
            ..ObjectReference::default()
        };
        let mut last_sent = None;
        for repair in history.repairs.iter().filter(|repair| repair.number > history.last_sent) {
            let event = Event {
                component: self.reporter.program(),
                node: &self.node,
                object: node,
                kind: "Normal",
                reason: &repair.problem.code,
                message: &text::printable(&repair.problem.to_string()),
                first_seen: repair.time.parse().ok(),
            };
            match event.write(&self.credential).await {
                // An event that the API server finds invalid would hold up all the later ones.
                Err(error) if error.code() != Some(422) => return Err(error),
                _ => last_sent = Some(repair.number),
            }
        }
        if let Some(number) = last_sent {
            mark_sent(self.history.path(), number).await;
        }
        Ok(())
    }

    fn refusal(&self, error: &Error) -> Problem {
        let daemon = self.reporter.program();
        Problem::warning(
            CommonCode::NodeReportRefused,
            &self.node,
            format!("kubectl does not show the problems and repairs of {daemon} ({error})."),
            "Check RELIGHT_NODE_NAME. For csi-plugin, run `csi-plugin setup` again.",
        )
        .expected_at_boot()
    }
}

/// How long to put off writing `wanted`, if the boot is young and the Node already shows the same,
/// with a recent heartbeat.
fn delay_of_write(
    shown: Option<&NodeCondition>,
    wanted: &NodeCondition,
    uptime: Duration,
) -> Option<Duration> {
    let shown = shown.filter(|it| it.reason == wanted.reason && it.message == wanted.message)?;
    let age = Timestamp::now().duration_since(shown.last_heartbeat_time.as_ref()?.0);
    BUSY_BOOT.checked_sub(uptime).filter(|_| age.unsigned_abs() < HEARTBEAT)
}

/// If this fails, the events are sent again later, and the API server drops them as duplicates.
async fn mark_sent(history: &Path, number: u64) {
    let history = history.to_owned();
    let mark = move || History::update(&history, |history| history.last_sent = number);
    if let Ok(Err(error)) = tokio::task::spawn_blocking(mark).await {
        tracing::debug!("cannot record which repairs have been sent: {error}");
    }
}

/// The condition of a daemon with these problems and this summary of repairs, without its times.
fn condition(daemon: &str, problems: &[Problem], repairs: Option<String>) -> NodeCondition {
    let mut errors = problems.iter().filter(|problem| problem.needs_attention());
    let first = errors.next();
    let mut message = first.map_or_else(
        || format!("{daemon} has no problem."),
        |problem| text::shorten(&text::printable(&problem.to_string()), MOST_CHARACTERS),
    );
    // Each part has a line of its own, so that a command at the end of the first can be copied.
    if let more @ 1.. = errors.count() {
        let more = text::count(more, "more problem");
        message += &format!("\n`{daemon} status` on the node shows {more}.");
    }
    let repairs = repairs.as_deref().unwrap_or("nothing");
    message += &format!("\nRepaired by {daemon} in this boot: {repairs}.");
    NodeCondition {
        type_: condition_type(daemon),
        status: if first.is_some() { "True" } else { "False" }.into(),
        reason: Some(first.map_or("NoProblem", |problem| &problem.code).into()),
        message: Some(message),
        ..NodeCondition::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_outage_counts_only_if_it_lasts_while_the_condition_can_be_written() {
        let problems = || vec![Error::Unreachable("timed out".into()).problem("nothing works")];
        let mut outage = Outage::default();
        assert_eq!(outage.filter(problems()), []);
        tokio::time::advance(2 * RECONNECT_TIME).await;
        assert_eq!(outage.filter(problems()), []);

        let due = outage.write_succeeded().unwrap();
        assert_eq!(outage.filter(problems()), []);
        tokio::time::sleep_until(due).await;
        assert_eq!(outage.filter(problems()), problems());

        outage.filter(Vec::new());
        assert_eq!(outage.filter(problems()), []);
    }

    #[test]
    fn the_condition_is_true_with_the_code_of_the_first_error() {
        let error = |code| Problem::error(code, "a", "It is wrong.", "Fix it.").with_command("fix");
        let mut problems = vec![Problem::warning(CommonCode::IgnoredSetting, "a", "", "")];
        let well = condition("pod-recovery", &problems, None);
        assert_eq!((&*well.type_, &*well.status), ("RelightPodRecoveryProblem", "False"));

        problems.extend([CommonCode::DryRun, CommonCode::NodeNotFound].map(error));
        let unwell = condition("demo", &problems, Some("2 DeadSocket".into()));
        assert_eq!((&*unwell.status, unwell.reason.as_deref()), ("True", Some("DryRun")));
        assert_eq!(
            unwell.message.unwrap(),
            "It is wrong. Fix it. Run: fix\n\
             `demo status` on the node shows 1 more problem.\n\
             Repaired by demo in this boot: 2 DeadSocket."
        );
    }

    #[test]
    fn only_a_mere_heartbeat_waits_and_only_early_in_a_boot() {
        let (well, early) = (condition("a", &[], None), Duration::from_secs(20));
        let at = |time| NodeCondition { last_heartbeat_time: Some(Time(time)), ..well.clone() };
        let (recent, old) = (at(Timestamp::now()), at(Timestamp::now() - HEARTBEAT));
        let repaired = condition("a", &[], Some("1 TornCniFile".into()));
        assert_eq!(delay_of_write(Some(&recent), &well, early), Some(Duration::from_secs(40)));
        assert_eq!(delay_of_write(Some(&recent), &well, Duration::from_secs(61)), None);
        assert_eq!(delay_of_write(Some(&recent), &repaired, early), None);
        assert_eq!(delay_of_write(Some(&old), &well, early), None);
        assert_eq!(delay_of_write(None, &well, early), None);
    }
}
