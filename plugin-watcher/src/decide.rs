//! Decides what to do about a socket, from its state and how long it has had that state.

use std::time::Duration;

use common::kubelet::is_our_registration_socket;
use common::problem::Problem;
use tokio::time::Instant;

use crate::assess::{Assessment, State};
use crate::cli::Delays;
use crate::code::Code;
use crate::kubelet_view::KubeletView;
use crate::look::Socket;
use crate::repair_counts::Repairs;

/// A device may really be unhealthy, and each repair costs the kubelet the plugin for a second.
pub const MAX_REPAIRS: u32 = 3;
/// The time that the kubelet gets to act on a change, however short the grace period is.
pub const SETTLE_TIME: Duration = Duration::from_secs(5);
/// The count of repairs starts again once a plugin has been registered for this long.
const RESET_AFTER: Duration = Duration::from_secs(10 * 60);
/// The kubelet registers a plugin within this time, so an API outage matters only that long.
const REGISTRATION_WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Nothing,
    /// An action is due after this time, if the state stays the same.
    Wait(Duration),
    Remove,
    Repair,
}

/// What the daemon remembers of one socket under one kubelet.
#[derive(Clone, Debug)]
pub struct SocketHistory {
    state: State,
    since: Instant,
    /// When the socket or the kubelet appeared. It is cleared as soon as the API server answers.
    appeared_in_outage: Option<Instant>,
    /// It was registered, and was lost for a known reason that waiting does not fix.
    was_dropped: bool,
    /// The kubelet's log has been searched for a refusal that the CSINode does not show.
    is_log_checked: bool,
    pub repairs: Repairs,
    /// Why the last repair failed. It is cleared when the state changes.
    pub repair_failure: Option<Problem>,
    /// Whether it appeared after the first pass.
    pub is_new: bool,
    /// When `--once` or `--dry-run` acted on it. They do that only one time.
    pub acted_at: Option<Instant>,
}

impl SocketHistory {
    /// `is_new` is false if the socket and the kubelet may both be older than this process.
    pub fn new(repairs: Repairs, is_new: bool, now: Instant) -> Self {
        Self {
            state: State::Unknown,
            since: now,
            appeared_in_outage: is_new.then_some(now),
            was_dropped: false,
            is_log_checked: false,
            repairs,
            repair_failure: None,
            is_new,
            acted_at: None,
        }
    }

    /// Records a new assessment, and returns it as [`apply_repairs`] corrects it.
    ///
    /// `after_removal` says that a dead socket of an unknown plugin has just been removed. The kubelet
    /// deregisters by name, so that may have cost this plugin its registration.
    pub fn update(
        &mut self,
        socket: &Socket,
        assessment: Assessment,
        view: &KubeletView,
        after_removal: bool,
        now: Instant,
    ) -> Assessment {
        match &view.drivers {
            // Only a CSI driver's registration needs the API server. Relight's own driver retries by
            // itself when it is refused, and a repair on top of that would undo its success.
            _ if socket.plugin().is_some_and(|info| info.kind != "CSIPlugin")
                || is_our_registration_socket(&socket.file.path) =>
            {
                (self.appeared_in_outage, self.repairs.known_failed) = (None, false)
            }
            Some(Ok(_)) => self.appeared_in_outage = None,
            // The kubelet can give up in a third of a second, so no outage is too short to count.
            Some(Err(error)) if error.is_api_down => {
                self.repairs.known_failed |= self.appeared_in_outage.is_some()
            }
            _ => {}
        }
        let assessment = apply_repairs(socket, assessment, self.repairs);
        if assessment.state != self.state {
            let lacks_csinode =
                socket.is_of_type("CSIPlugin") && matches!(view.drivers, Some(Ok(None)));
            self.was_dropped = self.state == State::Registered && (lacks_csinode || after_removal);
            (self.state, self.since, self.repair_failure) = (assessment.state, now, None);
        } else if self.state == State::Registered && now - self.since > RESET_AFTER {
            self.repairs = Repairs::default();
        }
        assessment
    }

    pub fn decide(
        &self,
        socket: &Socket,
        kubelet_runs: bool,
        delays: Delays,
        now: Instant,
    ) -> Action {
        let after = |wait: Duration, action| match wait.saturating_sub(now - self.since) {
            Duration::ZERO => action,
            left => Action::Wait(left),
        };
        match self.state {
            State::Dead if socket.file.is_link => Action::Nothing,
            // Its plugin may be about to bind the same path, and other vendors take no lock.
            State::Dead if kubelet_runs => after(delays.dead_after, Action::Remove),
            State::Dead => Action::Remove,
            State::Waiting if kubelet_runs => match self.repairs.done {
                // The registration is known to have failed, so there is nothing to wait for.
                _ if self.repairs.known_failed || self.was_dropped => Action::Repair,
                0 => after(delays.grace, Action::Repair),
                done if done < MAX_REPAIRS => {
                    let backoff = delays.grace.saturating_mul(3_u32.pow(done));
                    after(backoff.max(SETTLE_TIME), Action::Repair)
                }
                _ => Action::Nothing,
            },
            _ => Action::Nothing,
        }
    }

    /// How much longer the plugin may go without answering, because a busy node can miss one call.
    pub fn silence_allowed(&self, grace: Duration, now: Instant) -> Option<Duration> {
        let left = grace.saturating_sub(now - self.since);
        (self.state == State::NotAnswering && !left.is_zero()).then_some(left)
    }

    pub fn record_repair(&mut self, now: Instant) {
        self.repairs = Repairs { done: self.repairs.done.saturating_add(1), known_failed: false };
        (self.since, self.was_dropped, self.repair_failure) = (now, false, None);
    }

    /// How soon to search the kubelet's log for a refusal of this socket. That is done once.
    ///
    /// A kubelet that refuses a driver during an API outage cannot remove the last boot's entry from the
    /// CSINode either. If the daemon did not see that outage, only the log shows the refusal.
    pub fn log_check_in(&self, socket: &Socket, now: Instant) -> Option<Duration> {
        let is_needed = !self.is_log_checked
            && self.state == State::Registered
            && socket.is_of_type("CSIPlugin")
            && !is_our_registration_socket(&socket.file.path);
        is_needed.then(|| SETTLE_TIME.saturating_sub(now - self.since))
    }

    pub fn is_log_check_due(&self, socket: &Socket, now: Instant) -> bool {
        self.log_check_in(socket, now) == Some(Duration::ZERO)
    }

    pub fn record_log_check(&mut self, was_refused: bool) {
        self.is_log_checked = true;
        self.repairs.known_failed |= was_refused;
    }

    /// How soon to ask the API server again, if an outage matters to this socket.
    pub fn api_check_in(&self, now: Instant) -> Option<Duration> {
        let is_registering =
            self.appeared_in_outage.is_some_and(|at| now - at < REGISTRATION_WINDOW);
        match self.state {
            State::Unknown if self.repairs.known_failed => Some(Duration::from_secs(10)),
            State::Unknown | State::NotAnswering if is_registering => Some(Duration::from_secs(2)),
            _ => None,
        }
    }
}

/// Corrects an assessment with what only the record of repairs shows.
pub fn apply_repairs(socket: &Socket, assessment: Assessment, repairs: Repairs) -> Assessment {
    if assessment.state == State::Registered && repairs.known_failed {
        // The CSINode's entry is from the last boot.
        Assessment::lost(socket, "its registration failed while the API server was down")
    } else if assessment.is_lost() && repairs.done >= MAX_REPAIRS {
        Assessment::failing(
            socket,
            Code::RegistrationRetriesExhausted,
            format!("{}, even after {MAX_REPAIRS} repairs", assessment.reason),
            "Fix what its log or the kubelet's shows, and restart it. If the kubelet's log never \
             names the socket, restart the kubelet.",
        )
    } else {
        assessment
    }
}

#[cfg(test)]
mod tests {
    use common::kubelet::plugin_info::Info;

    use super::*;
    use crate::kubelet_view::QueryError;

    const DELAYS: Delays =
        Delays { dead_after: Duration::from_secs(20), grace: Duration::from_secs(30) };

    /// The seconds at which the daemon acts on a CSI driver. `script` gives its state in each second.
    /// `Unknown` stands for an API server that is down.
    fn action_times(is_new: bool, script: impl Fn(u64) -> State) -> Vec<u64> {
        action_times_at("vendor.sock", is_new, script)
    }

    fn action_times_at(path: &str, is_new: bool, script: impl Fn(u64) -> State) -> Vec<u64> {
        let mut socket = Socket {
            info: Some(Ok(Info { kind: "CSIPlugin".into(), ..Info::default() })),
            ..Socket::default()
        };
        socket.file.path = path.into();
        let start = Instant::now();
        let mut history = SocketHistory::new(Repairs::default(), is_new, start);
        let acts = (0..3000).filter(|&second| {
            let (now, state) = (start + Duration::from_secs(second), script(second));
            let drivers = if state == State::Unknown {
                Err(QueryError { problem: common::api::node_not_found(""), is_api_down: true })
            } else {
                Ok(Some(Default::default()))
            };
            history.update(
                &socket,
                Assessment::fine(state, ""),
                &KubeletView { drivers: Some(drivers), devices: None },
                false,
                now,
            );
            let action = history.decide(&socket, true, DELAYS, now);
            if action == Action::Repair {
                history.record_repair(now);
            }
            matches!(action, Action::Repair | Action::Remove)
        });
        acts.collect()
    }

    #[test]
    fn repairs_wait_back_off_and_end() {
        assert_eq!(action_times(true, |_| State::Waiting), [30, 120, 390]);
    }

    #[test]
    fn a_plugin_that_flaps_gets_no_more_until_it_has_been_steady() {
        let flapping = |second| if second % 400 < 10 { State::Registered } else { State::Waiting };
        assert_eq!(action_times(true, flapping), [40, 130, 680]);
        assert_eq!(
            action_times(true, |second| if (400..1100).contains(&second) {
                State::Registered
            } else {
                State::Waiting
            })
            .len(),
            6
        );
    }

    #[test]
    fn only_a_missing_plugin_or_a_dead_socket_is_touched() {
        for state in [
            State::Registered,
            State::Unknown,
            State::Invalid,
            State::Refused,
            State::Duplicate,
            State::NotAnswering,
            State::DeprecatedFolder,
        ] {
            assert!(action_times(true, |_| state).is_empty(), "{state:?}");
        }
        assert_eq!(action_times(true, |_| State::Dead)[0], 20);
    }

    #[test]
    fn a_listed_driver_is_repaired_once_only_if_it_was_seen_to_arrive_in_an_outage() {
        let outage = |range: std::ops::Range<u64>| {
            move |second| if range.contains(&second) { State::Unknown } else { State::Registered }
        };
        assert_eq!(action_times(true, outage(0..60)), [60]);
        assert_eq!(
            action_times(true, outage(0..1)),
            [1],
            "the kubelet gives up sooner than we look again"
        );
        assert!(action_times(true, outage(10..60)).is_empty(), "it was registered before");
        assert!(
            action_times(false, outage(0..60)).is_empty(),
            "it may have been registered for months"
        );
        assert!(
            action_times_at("ours@reg.sock", true, outage(0..60)).is_empty(),
            "it looks after itself"
        );
    }

    fn driver() -> Socket {
        let info = Some(Ok(Info { kind: "CSIPlugin".into(), ..Info::default() }));
        Socket { info, ..Socket::default() }
    }

    /// The history of a driver that has had each of `states`, beside a CSINode or none.
    fn history(
        states: &[State],
        has_csinode: bool,
        after_removal: bool,
        now: Instant,
    ) -> SocketHistory {
        let drivers = Some(Ok(has_csinode.then(Default::default)));
        let (view, mut history) = (
            KubeletView { drivers, devices: None },
            SocketHistory::new(Repairs::default(), true, now),
        );
        for state in states {
            history.update(&driver(), Assessment::fine(*state, ""), &view, after_removal, now);
        }
        history
    }

    #[test]
    fn a_driver_that_was_registered_gets_no_grace_if_we_know_why_it_is_lost() {
        let (now, lost) = (Instant::now(), [State::Registered, State::Waiting]);
        let is_due =
            |history: SocketHistory| history.decide(&driver(), true, DELAYS, now) == Action::Repair;
        assert!(
            is_due(history(&lost, false, false, now)) && is_due(history(&lost, true, true, now))
        );
        assert!(!is_due(history(&lost, true, false, now)));
        assert!(!is_due(history(&[State::Waiting], false, true, now)), "it may be registering");

        let mut repaired = history(&lost, false, false, now);
        repaired.record_repair(now);
        assert!(!is_due(repaired));
    }

    #[test]
    fn a_listed_driver_that_the_log_shows_refused_is_repaired() {
        let (now, view) = (Instant::now(), KubeletView::default());
        let mut history = history(&[State::Registered], true, false, now);
        assert!(
            !history.is_log_check_due(&driver(), now)
                && history.is_log_check_due(&driver(), now + SETTLE_TIME)
        );
        history.record_log_check(true);
        assert!(!history.is_log_check_due(&driver(), now + SETTLE_TIME));
        history.update(&driver(), Assessment::fine(State::Registered, ""), &view, false, now);
        assert_eq!(history.decide(&driver(), true, DELAYS, now), Action::Repair);
    }

    #[test]
    fn a_link_to_a_dead_socket_is_never_removed() {
        let (now, mut link) = (Instant::now(), driver());
        link.file.is_link = true;
        let history = history(&[State::Dead], true, false, now);
        assert_eq!(history.decide(&driver(), false, DELAYS, now), Action::Remove);
        assert_eq!(history.decide(&link, false, DELAYS, now), Action::Nothing);
    }

    #[test]
    fn a_failed_repair_stays_a_problem_until_the_state_changes() {
        let (now, view) = (Instant::now(), KubeletView::default());
        let mut history = history(&[State::Waiting], true, false, now);
        history.repair_failure = Some(Problem::error(Code::SocketRepairFailed, "", "", ""));
        for (state, stays) in [(State::Waiting, true), (State::Registered, false)] {
            history.update(&driver(), Assessment::fine(state, ""), &view, false, now);
            assert_eq!(history.repair_failure.is_some(), stays);
        }
    }
}
