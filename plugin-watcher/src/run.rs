//! `run`: the service's loop, and the single run of `--once`.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::api::Credential;
use common::disk::folder_watch::FolderWatch;
use common::kubelet::plugin_registry::{self, PluginSocket};
use common::problem::{CommonCode, Problem};
use common::report::{Outcome, Reporter};
use common::systemd::{self, Stop};
use tokio::time::Instant;

use crate::assess::{Assessment, State, assess, is_superseded};
use crate::cli::{Run, Settings};
use crate::code::Code;
use crate::decide::{Action, MAX_REPAIRS, SETTLE_TIME, SocketHistory};
use crate::kubelet_view::KubeletClient;
use crate::look::{self, Observation, Observer, Socket};
use crate::registry_check::RegistryCheck;
use crate::repair_counts::{RepairCounts, RepairKey};
use crate::{act, kubelet_log, status};

/// Neither a socket's death nor a lost registration makes an inotify event.
const RESCAN_INTERVAL: Duration = Duration::from_secs(30);
/// How soon to check the result of a repair.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
/// Lets a burst of events end, and a plugin that has just bound its socket start to listen.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// This is longer than a connection takes to time out, so that a down API server differs from a slow one.
const QUERY_TIMEOUT: Duration = Duration::from_secs(8);

pub async fn run(
    reporter: &Reporter,
    settings: &Settings,
    credential: &Credential,
    options: Run,
) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    let mut watcher = Watcher {
        reporter,
        settings,
        options,
        observer: Observer::new(KubeletClient::new(settings, credential, QUERY_TIMEOUT)),
        watch: FolderWatch::default(),
        registry: RegistryCheck::default(),
        histories: None,
        removed_unknown_at: None,
        counts: RepairCounts::load(&settings.run_dir),
    };
    let result = stop.or(watcher.run()).await;
    result.unwrap_or_else(|| Outcome::stopped(options.flags.once, "the pass was done"))
}

struct Watcher<'a> {
    reporter: &'a Reporter,
    settings: &'a Settings,
    options: Run,
    observer: Observer<'a>,
    watch: FolderWatch,
    registry: RegistryCheck,
    /// `None` until the first pass has ended.
    histories: Option<HashMap<(PathBuf, RepairKey), SocketHistory>>,
    /// When a dead socket whose plugin was unknown was last removed under a running kubelet.
    removed_unknown_at: Option<Instant>,
    counts: RepairCounts,
}

#[derive(Default)]
struct PassResult {
    problems: Vec<Problem>,
    /// How soon each action or its result is due. `--once` waits for these.
    pending: Vec<Duration>,
    /// How soon to look again for other reasons. `--once` does not wait for these.
    polls: Vec<Duration>,
}

impl Watcher<'_> {
    async fn run(&mut self) -> anyhow::Result<Outcome> {
        let mut open = self.reporter.open_problems();
        loop {
            let mut result = PassResult::default();
            match self.pass(&mut result).await {
                Ok(()) => self.reporter.pass_succeeded(),
                Err(error) if self.options.flags.once => return Err(error.into()),
                Err(error) => {
                    result.problems.push(look::unreadable(self.settings.kubelet.root(), error));
                }
            }
            systemd::ready();
            let outcome = Outcome::attention_if(!result.problems.is_empty());
            open.set(result.problems.into_iter().chain(self.watch.failure()));
            if self.options.flags.once && result.pending.is_empty() {
                return Ok(outcome);
            }
            let pause =
                result.pending.into_iter().chain(result.polls).fold(RESCAN_INTERVAL, Ord::min);
            systemd::idle(self.watch.changed(pause)).await;
            tokio::time::sleep(DEBOUNCE).await;
        }
    }

    async fn pass(&mut self, result: &mut PassResult) -> io::Result<()> {
        let kubelet = &self.settings.kubelet;
        let files = self.scan(result)?;
        let running = look::running_kubelet(kubelet)?;
        result.problems.splice(..0, self.registry.check(&kubelet.plugins_registry(), running));
        let observation = if running.is_some() || self.options.flags.once {
            // The kubelet has started, so there is no reason to hold the boot back.
            systemd::ready();
            self.observer.look(files, running).await
        } else {
            // The kubelet may be waiting for this pass, so it makes no calls.
            let files = files.into_iter().filter(|file| !file.is_deprecated);
            let sockets = files.map(|file| Socket { file, ..Socket::default() }).collect();
            Observation { sockets, ..Observation::default() }
        };

        let (now, earlier) = (Instant::now(), self.histories.take());
        let after_removal = self.removed_unknown_at.is_some_and(|at| now - at < SETTLE_TIME);
        let mut decided = Vec::new();
        for (socket, assessment) in observation.sockets.iter().zip(assess(&observation)) {
            let key = (socket.file.path.clone(), (socket.file.id, running));
            let known = earlier.as_ref().and_then(|histories| histories.get(&key).cloned());
            let mut history = known.unwrap_or_else(|| {
                SocketHistory::new(self.counts.of(key.1), earlier.is_some(), now)
            });
            let assessment =
                history.update(socket, assessment, &observation.view, after_removal, now);
            result.polls.extend(history.api_check_in(now));
            let action = history.decide(socket, running.is_some(), self.options.delays, now);
            decided.push((socket, key, history, assessment, action));
        }

        // The log is not searched for a plugin in its grace period, because every boot has those.
        let to_search = decided.iter().filter(|(socket, _, history, assessment, action)| {
            (assessment.is_lost() && !matches!(action, Action::Wait(_)))
                || history.is_log_check_due(socket, now)
        });
        let to_search = to_search.map(|(socket, ..)| &socket.file).collect();
        let refusals = kubelet_log::refusals(kubelet, to_search).await;

        let (mut histories, mut states) = (HashMap::new(), Vec::new());
        for (socket, key, mut history, assessment, action) in decided {
            let refusal = refusals.get(&socket.file.path);
            if history.is_log_check_due(socket, now) {
                history.record_log_check(refusal.is_some());
                result.pending.extend(refusal.map(|_| Duration::ZERO));
            }
            result.polls.extend(history.log_check_in(socket, now));
            let (state, assessment) = (assessment.state, assessment.with_refusal(refusal));
            if !self.execute(action, socket, &observation, assessment, &mut history, result) {
                states.push(state);
                result.problems.extend(history.repair_failure.clone());
                histories.insert(key, history);
            } else if running.is_some() && socket.plugin().is_none() {
                self.removed_unknown_at = Some(Instant::now());
            }
        }
        if self.removed_unknown_at.is_some_and(|at| at.elapsed() < SETTLE_TIME) {
            result.polls.push(RECHECK_INTERVAL / 2);
        }
        if !self.options.flags.dry_run {
            let counts = histories.iter().map(|((_, key), history)| (*key, history.repairs));
            result.problems.extend(self.counts.save(&self.settings.run_dir, counts));
        }
        self.histories = Some(histories);
        self.reporter.set_status(&status::summary(&states, running.is_some()));
        Ok(())
    }

    /// Finds the sockets, after finishing any repair that was interrupted.
    fn scan(&mut self, result: &mut PassResult) -> io::Result<Vec<PluginSocket>> {
        loop {
            let scan = plugin_registry::scan_all(&self.settings.kubelet, Some(&mut self.watch))?;
            result.problems = look::scan_problems(&scan);
            let mut has_moved = false;
            for path in act::parked(&scan) {
                match (!self.options.flags.dry_run).then(|| act::unpark(path)) {
                    None => result.problems.push(act::left_renamed(path)),
                    Some(Ok(false)) => {}
                    Some(Ok(true)) => {
                        let path = path.display();
                        let message = format!("Renamed {path} back, after an interrupted repair.");
                        let repair = Problem::repaired(Code::SocketLeftRenamed, path, message);
                        self.reporter.repaired("restore", "interrupted-repair", repair);
                        has_moved = true;
                    }
                    Some(Err(error)) => result.problems.push(failure(path, "renamed back", &error)),
                }
            }
            if !has_moved {
                return Ok(scan.sockets);
            }
        }
    }

    /// Returns whether the socket has been removed.
    fn execute(
        &self,
        action: Action,
        socket: &Socket,
        observation: &Observation,
        assessment: Assessment,
        history: &mut SocketHistory,
        result: &mut PassResult,
    ) -> bool {
        let (path, flags) = (socket.file.path.display(), self.options.flags);
        let Assessment { state, reason, problem } = assessment;
        let silence_allowed = history.silence_allowed(self.options.delays.grace, Instant::now());
        match (action, history.acted_at) {
            (_, Some(_)) if flags.dry_run => {}
            (_, Some(at)) if state == State::Waiting && at.elapsed() < SETTLE_TIME => {
                result.pending.push(RECHECK_INTERVAL / 4);
            }
            _ if !flags.once && silence_allowed.is_some() => result.polls.extend(silence_allowed),
            (Action::Nothing, _) | (_, Some(_)) => result.problems.extend(problem),
            // A plugin that crashes in a loop would otherwise keep `--once` waiting for ever.
            (Action::Wait(_), _) if flags.once && history.is_new => result.problems.extend(problem),
            (Action::Wait(left), _) => {
                result.pending.push(if flags.once { left.min(RECHECK_INTERVAL) } else { left });
            }
            (Action::Remove | Action::Repair, _) if flags.dry_run => {
                let verb = if action == Action::Remove { "remove" } else { "re-register" };
                tracing::info!("would {verb} {path}, because {reason}");
                history.acted_at = Some(Instant::now());
            }
            (Action::Remove, _) => {
                match act::remove(&socket.file, is_superseded(socket, observation)) {
                    Ok(false) => {}
                    Ok(true) => {
                        let message = format!("Removed the dead socket {path}.");
                        let repair = Problem::repaired(CommonCode::DeadSocket, path, message);
                        self.reporter.repaired("remove", "dead-socket", repair);
                        return true;
                    }
                    Err(error) => {
                        result.problems.push(failure(&socket.file.path, "removed", &error))
                    }
                }
            }
            (Action::Repair, _) => {
                self.register_again(socket, &reason, history);
                history.acted_at = flags.once.then(Instant::now);
                result.pending.push(RECHECK_INTERVAL);
            }
        }
        false
    }

    fn register_again(&self, socket: &Socket, reason: &str, history: &mut SocketHistory) {
        // A repair counts even if it fails, so that failures back off and end too.
        history.record_repair(Instant::now());
        match act::register_again(&socket.file) {
            Ok(false) => {}
            Ok(true) => {
                let (path, done) = (socket.file.path.display(), history.repairs.done);
                let message = format!(
                    "Had the kubelet register {path} again ({done} of {MAX_REPAIRS}), because {reason}."
                );
                let repair = Problem::repaired(Code::RegistrationLost, path, message);
                self.reporter.repaired("register", "lost-registration", repair);
            }
            Err(error) => {
                let what = "renamed to make the kubelet register it again";
                history.repair_failure = Some(failure(&socket.file.path, what, &error));
            }
        }
    }
}

/// `what` continues "cannot be".
fn failure(socket: &Path, what: &str, error: &io::Error) -> Problem {
    let socket = socket.display();
    let message = format!("The socket {socket} cannot be {what} ({error}).");
    let remedy = "Fix that cause, and restart the plugin if it is needed.";
    Problem::error(Code::SocketRepairFailed, socket, message, remedy)
}
