//! The daemon.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;
use common::disk::durable;
use common::disk::folder_watch::FolderWatch;
use common::grpc::socket;
use common::legacy::logging::{self, Lasting};
use common::legacy::metrics;
use common::report::Outcome;
use common::systemd::{self, Stop};
use tokio::time::Instant;

use crate::assess::{Finding, State, assess, is_superseded};
use crate::cli::{Run, Settings};
use crate::decide::{Action, MOST_REPAIRS, SETTLE, Track};
use crate::look::{self, Observer, Sight, Socket};
use crate::repairs::{Pair, Tally};
use crate::walk::{self, Walk};
use crate::{act, kubelet_log, status};

/// Neither a socket's death nor a lost registration makes an event.
const RESCAN: Duration = Duration::from_secs(30);
/// While something is pending.
const RECHECK: Duration = Duration::from_secs(2);
/// Lets a burst of events end, and a plugin that has just bound its socket start to listen.
const DEBOUNCE: Duration = Duration::from_millis(100);

/// Longer than a connection takes to time out, so that down can be told from slow.
const WITNESS_PATIENCE: Duration = Duration::from_secs(8);

pub async fn run(settings: &Settings, options: Run) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    let mut watcher = Watcher {
        settings,
        options,
        observer: Observer::new(settings, WITNESS_PATIENCE),
        watch: FolderWatch::default(),
        tracks: None,
        removed_unknown: None,
        tally: Tally::load(&settings.run_dir),
    };
    match stop.or(watcher.run()).await {
        Some(result) => result,
        None if options.flags.once => bail!("stopped before the pass was done"),
        None => Ok(Outcome::Fine),
    }
}

struct Watcher<'a> {
    settings: &'a Settings,
    options: Run,
    observer: Observer<'a>,
    watch: FolderWatch,
    /// `None` until the first pass has ended.
    tracks: Option<HashMap<(PathBuf, Pair), Track>>,
    /// When we last removed a dead socket whose plugin we did not know, beside a kubelet.
    removed_unknown: Option<Instant>,
    tally: Tally,
}

#[derive(Default)]
struct Pass {
    problems: Vec<String>,
    /// The sockets that are unknown or refused, as any is until the API server and the kubelet answer.
    unknown: Vec<String>,
    /// How soon to look again, if something is pending.
    pending: Option<Duration>,
    /// The same for what `--once` does not wait for.
    idle: Option<Duration>,
}

impl Pass {
    fn look_again_in(&mut self, wait: Duration) {
        self.pending = Some(self.pending.unwrap_or(RESCAN).min(wait));
    }
}

impl Watcher<'_> {
    async fn run(&mut self) -> anyhow::Result<Outcome> {
        let mut lasting = Lasting::default();
        loop {
            let pass = match self.pass().await {
                Err(error) if self.options.flags.once => return Err(error),
                Err(error) => Pass { problems: vec![format!("{error:#}")], ..Pass::default() },
                Ok(pass) => pass,
            };
            systemd::ready();
            let outcome =
                Outcome::attention_if(!pass.problems.is_empty() || !pass.unknown.is_empty());
            lasting.set_with_waits(
                pass.problems.into_iter().chain(self.watch.failure().map(|it| it.to_string())),
                pass.unknown,
            );
            if self.options.flags.once && pass.pending.is_none() {
                return Ok(outcome);
            }
            let idle = pass.idle.unwrap_or(RESCAN);
            systemd::idle(self.watch.changed(pass.pending.unwrap_or(idle).min(idle))).await;
            tokio::time::sleep(DEBOUNCE).await;
        }
    }

    async fn pass(&mut self) -> anyhow::Result<Pass> {
        let kubelet = &self.settings.kubelet;
        self.watch.add(durable::parent(&kubelet.pod_resources_socket()));
        let Walk { sockets, parked, errors } = walk::walk(kubelet, Some(&mut self.watch))?;
        let mut pass = Pass { problems: errors, ..Pass::default() };
        if self.unpark(&parked, &mut pass) {
            return Box::pin(self.pass()).await;
        }

        let running = look::kubelet_identity(kubelet)?;
        let sight = if running.is_some() || self.options.flags.once {
            // The kubelet has started, so there is nothing to hold it back for.
            systemd::ready();
            self.observer.look(sockets, running).await
        } else {
            // This is the pass that the kubelet waits for, so it asks nobody anything.
            let sockets = sockets
                .into_iter()
                .filter(|found| !found.deprecated)
                .map(|found| Socket { found, ..Socket::default() });
            Sight { sockets: sockets.collect(), ..Sight::default() }
        };

        let (now, earlier) = (Instant::now(), self.tracks.take());
        let after_removal = self.removed_unknown.is_some_and(|removed| now - removed < SETTLE);
        let mut judged = Vec::new();
        for (socket, finding) in sight.sockets.iter().zip(assess(&sight)) {
            let key = (socket.found.path.clone(), (socket.found.identity, running));
            let known = earlier.as_ref().and_then(|tracks| tracks.get(&key).copied());
            let mut track =
                known.unwrap_or_else(|| Track::new(self.tally.of(key.1), earlier.is_some(), now));
            let finding = track.observe(socket, finding, &sight.account, after_removal, now);
            pass.idle = pass.idle.into_iter().chain(track.asks_api_in(now)).min();
            let action = track.decide(socket, running.is_some(), self.options.patience, now);
            judged.push((socket, key, track, finding, action));
        }

        // Not for a plugin in its grace period: every boot has those, and is busy enough.
        let in_question = judged.iter().filter(|(socket, _, track, finding, action)| {
            finding.is_unexplained() && !matches!(action, Action::Wait(_))
                || track.wants_log(socket, now)
        });
        let refusals =
            kubelet_log::refusals(kubelet, in_question.map(|it| &it.0.found).collect()).await;

        let (mut tracks, mut states) = (HashMap::new(), Vec::new());
        for (socket, key, mut track, finding, action) in judged {
            let refusal = refusals.get(&socket.found.path);
            if track.wants_log(socket, now) {
                track.note_log(refusal.is_some());
                refusal.inspect(|_| pass.look_again_in(Duration::ZERO));
            }
            pass.idle = pass.idle.into_iter().chain(track.reads_log_in(socket, now)).min();
            let finding = finding.with_refusal(refusal);
            if !self.carry_out(action, (socket, &sight), &finding, &mut track, &mut pass) {
                states.push(finding.state);
                tracks.insert(key, track);
            } else if running.is_some() && !matches!(socket.info, Some(Ok(_))) {
                self.removed_unknown = Some(Instant::now());
            }
        }
        if self.removed_unknown.is_some_and(|removed| removed.elapsed() < SETTLE) {
            pass.idle = Some(RECHECK / 2);
        }
        if !self.options.flags.dry_run {
            let saved = self.tally.replace(
                &self.settings.run_dir,
                tracks.iter().map(|((_, pair), track)| (*pair, track.repairs)),
            );
            pass.problems
                .extend(saved.err().map(|error| format!("cannot keep count of repairs: {error}")));
        }
        self.tracks = Some(tracks);
        metrics::pass_succeeded();
        common::legacy::status(&status::summary(&states, running.is_some()));
        Ok(pass)
    }

    /// Returns whether any socket moved, which outdates the walk.
    fn unpark(&self, parked: &[PathBuf], pass: &mut Pass) -> bool {
        let mut moved = false;
        for path in parked {
            match (!self.options.flags.dry_run).then(|| act::unpark(path)) {
                None => pass
                    .problems
                    .push(format!("would put {} back: a repair was interrupted", path.display())),
                Some(Ok(true)) => {
                    let path = path.display();
                    logging::change(
                        "restore",
                        "interrupted-repair",
                        &path,
                        format!("put {path} back: a repair was interrupted"),
                    );
                    moved = true;
                }
                Some(Ok(false)) => {}
                Some(Err(error)) => {
                    pass.problems.push(format!("cannot put {} back: {error}", path.display()))
                }
            }
        }
        moved
    }

    /// Returns whether the socket has gone.
    fn carry_out(
        &self,
        action: Action,
        (socket, sight): (&Socket, &Sight),
        finding: &Finding,
        track: &mut Track,
        pass: &mut Pass,
    ) -> bool {
        let (path, reason, flags) =
            (socket.found.path.display(), &finding.reason, self.options.flags);
        // A plugin that crashes in a loop would otherwise keep `--once` waiting for ever.
        let action = if flags.once && track.is_newcomer && matches!(action, Action::Wait(_)) {
            Action::Nothing
        } else {
            action
        };
        match (action, track.handled) {
            (_, Some(_)) if flags.dry_run => {}
            (_, Some(repaired))
                if finding.state == State::Waiting && repaired.elapsed() < SETTLE =>
            {
                pass.look_again_in(RECHECK / 4)
            }
            (Action::Nothing, _) | (_, Some(_))
                if matches!(finding.state, State::Unknown | State::Refused) =>
            {
                pass.unknown.extend(finding.advice(socket))
            }
            (Action::Nothing, _) | (_, Some(_)) => pass.problems.extend(finding.advice(socket)),
            (Action::Wait(left), _) => {
                pass.look_again_in(if flags.once { left.min(RECHECK) } else { left })
            }
            (Action::Remove | Action::Repair, _) if flags.dry_run => {
                let verb = if action == Action::Remove {
                    "remove"
                } else {
                    "have the kubelet register again"
                };
                tracing::info!("would {verb} {path}: {reason}");
                track.handled = Some(Instant::now());
            }
            (Action::Remove, _) => match remove(socket, sight) {
                Ok(true) => {
                    logging::change(
                        "remove",
                        "dead-socket",
                        &path,
                        format!("removed {path}: it is dead"),
                    );
                    return true;
                }
                Ok(false) => {}
                Err(error) => pass.problems.push(format!("cannot remove {path}: {error}")),
            },
            (Action::Repair, _) => {
                // Counted even if it fails, so that failures back off and end too.
                track.note_repair(Instant::now());
                match act::register_again(&socket.found) {
                    Ok(true) => {
                        let count = format!("{} of {MOST_REPAIRS}", track.repairs.done);
                        let message =
                            format!("had the kubelet register {path} again ({count}): {reason}");
                        logging::change("register", "lost-registration", &path, message);
                    }
                    Ok(false) => {}
                    Err(error) => {
                        tracing::warn!("cannot have the kubelet register {path} again: {error}")
                    }
                }
                if flags.once {
                    track.handled = Some(Instant::now());
                }
                pass.look_again_in(RECHECK);
            }
        }
        false
    }
}

fn remove(socket: &Socket, sight: &Sight) -> std::io::Result<bool> {
    if is_superseded(socket, sight) {
        act::remove_unseen(&socket.found)
    } else {
        Ok(socket::remove_if_dead(&socket.found.path)? == socket::State::Dead)
    }
}
