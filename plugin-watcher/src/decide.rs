//! What to do about a socket, given how long it has been as it is.

use std::time::Duration;

use common::kubelet;
use tokio::time::Instant;

use crate::assess::{Finding, REPAIR_FOLLOWS, State};
use crate::cli::Patience;
use crate::look::{Account, Socket};
use crate::repairs::Repairs;

/// A device may really be unhealthy, and each repair costs the kubelet the plugin for a second.
pub const MOST_REPAIRS: u32 = 3;
/// For the kubelet to act on a repair, however short the grace period.
pub const SETTLE: Duration = Duration::from_secs(5);
/// A plugin that has been registered for this long earns its repairs back.
const STEADY: Duration = Duration::from_secs(10 * 60);
/// For this long after a plugin has met the kubelet, it matters whether the API server is up.
const MEETING: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Nothing,
    /// Something will be due, if it stays as it is.
    Wait(Duration),
    Remove,
    Repair,
}

/// One socket under one kubelet, over time.
#[derive(Clone, Copy, Debug)]
pub struct Track {
    state: State,
    since: Instant,
    /// When we saw the two meet, for as long as the API server has been down ever since.
    met_in_outage: Option<Instant>,
    /// It was registered, and has been lost for a reason that we know and that no wait mends.
    is_dropped: bool,
    /// The kubelet's log has been searched for a refusal that the CSINode does not show.
    log_is_checked: bool,
    pub repairs: Repairs,
    /// It came after the first pass.
    pub is_newcomer: bool,
    /// For `--once` and `--dry-run`, which act on a socket one time: when that was.
    pub handled: Option<Instant>,
}

impl Track {
    /// `seen_to_meet` is false for a pair that may be older than this process.
    pub fn new(repairs: Repairs, seen_to_meet: bool, now: Instant) -> Self {
        Self {
            state: State::Unknown,
            since: now,
            met_in_outage: seen_to_meet.then_some(now),
            is_dropped: false,
            log_is_checked: false,
            repairs,
            is_newcomer: seen_to_meet,
            handled: None,
        }
    }

    /// Takes in a new look, and returns the finding as the history corrects it.
    ///
    /// `after_removal`: we have just removed a dead socket whose plugin we did not know. The kubelet
    /// deregisters by name, so that may have cost this plugin its registration.
    pub fn observe(
        &mut self,
        socket: &Socket,
        finding: Finding,
        account: &Account,
        after_removal: bool,
        now: Instant,
    ) -> Finding {
        match &account.drivers {
            // Only a CSI driver's registration needs the API server. Relight's own driver offers itself
            // again when it is refused, and a repair on top of that would undo its success.
            _ if matches!(&socket.info, Some(Ok(info)) if info.kind != "CSIPlugin")
                || kubelet::is_our_registration_socket(&socket.found.path) =>
            {
                (self.met_in_outage, self.repairs.owed) = (None, false)
            }
            Some(Ok(_)) => self.met_in_outage = None,
            // The kubelet can give up in a third of a second, so no outage is too short to count.
            Some(Err(unknown)) if unknown.api_down => {
                self.repairs.owed |= self.met_in_outage.is_some()
            }
            _ => {}
        }
        let finding = correct(finding, self.repairs);
        if finding.state != self.state {
            let lacks_csinode = is_csi_driver(socket) && matches!(account.drivers, Some(Ok(None)));
            self.is_dropped = self.state == State::Registered && (lacks_csinode || after_removal);
            (self.state, self.since) = (finding.state, now);
        } else if self.state == State::Registered && now - self.since > STEADY {
            self.repairs = Repairs::default();
        }
        finding
    }

    pub fn decide(
        &self,
        socket: &Socket,
        kubelet_runs: bool,
        patience: Patience,
        now: Instant,
    ) -> Action {
        let after = |wait: Duration, action| match wait.saturating_sub(now - self.since) {
            Duration::ZERO => action,
            left => Action::Wait(left),
        };
        match self.state {
            State::Dead if socket.found.is_link => Action::Nothing,
            // Its plugin may be binding that very path, and other vendors take no lock.
            State::Dead if kubelet_runs => after(patience.dead_after, Action::Remove),
            State::Dead => Action::Remove,
            // We know that it failed, so there is nothing to wait for.
            State::Waiting if kubelet_runs && (self.repairs.owed || self.is_dropped) => {
                Action::Repair
            }
            State::Waiting if kubelet_runs => match self.repairs.done {
                0 => after(patience.grace, Action::Repair),
                done if done < MOST_REPAIRS => after(
                    patience.grace.saturating_mul(3_u32.pow(done)).max(SETTLE),
                    Action::Repair,
                ),
                _ => Action::Nothing,
            },
            _ => Action::Nothing,
        }
    }

    pub fn note_repair(&mut self, now: Instant) {
        self.repairs = Repairs { done: self.repairs.done.saturating_add(1), owed: false };
        (self.since, self.is_dropped) = (now, false);
    }

    /// How soon to search the kubelet's log for this socket, which is done once.
    ///
    /// A kubelet that refuses a driver for want of the API server cannot remove the last boot's entry
    /// from the CSINode either. If we did not see that outage ourselves, only the log tells.
    pub fn reads_log_in(&self, socket: &Socket, now: Instant) -> Option<Duration> {
        let is_in_doubt = !self.log_is_checked
            && self.state == State::Registered
            && is_csi_driver(socket)
            && !kubelet::is_our_registration_socket(&socket.found.path);
        is_in_doubt.then(|| SETTLE.saturating_sub(now - self.since))
    }

    pub fn wants_log(&self, socket: &Socket, now: Instant) -> bool {
        self.reads_log_in(socket, now) == Some(Duration::ZERO)
    }

    pub fn note_log(&mut self, was_refused: bool) {
        self.log_is_checked = true;
        self.repairs.owed |= was_refused;
    }

    /// How soon to ask the API server again, if its being down matters to this socket.
    pub fn asks_api_in(&self, now: Instant) -> Option<Duration> {
        match self.state {
            State::Unknown if self.repairs.owed => Some(Duration::from_secs(10)),
            State::Unknown | State::NotAnswering => self
                .met_in_outage
                .filter(|met| now - *met < MEETING)
                .map(|_| Duration::from_secs(2)),
            _ => None,
        }
    }
}

fn is_csi_driver(socket: &Socket) -> bool {
    matches!(&socket.info, Some(Ok(info)) if info.kind == "CSIPlugin")
}

/// Adds to a finding what only the history of repairs can tell.
pub fn correct(finding: Finding, repairs: Repairs) -> Finding {
    match finding.state {
        // The CSINode's entry is then the last boot's.
        State::Registered if repairs.owed => Finding::wrong(
            State::Waiting,
            "the kubelet met it while the API server was down, and does not try again",
            REPAIR_FOLLOWS,
        ),
        State::Waiting if repairs.done >= MOST_REPAIRS && finding.way_out.is_some() => {
            Finding::wrong(
                State::Waiting,
                format!("{}, also after {MOST_REPAIRS} repairs", finding.reason),
                "mend what its log or the kubelet's shows, and restart it; if the kubelet's never names the socket, restart the kubelet",
            )
        }
        _ => finding,
    }
}

#[cfg(test)]
mod tests {
    use common::kubelet::plugin_info::Info;

    use super::*;
    use crate::look::Unknown;

    const PATIENCE: Patience =
        Patience { dead_after: Duration::from_secs(20), grace: Duration::from_secs(30) };

    /// The seconds at which something is done to a CSI driver whose state each second is `script`'s.
    /// `Unknown` stands for an API server that is down.
    fn acts(seen_to_meet: bool, script: impl Fn(u64) -> State) -> Vec<u64> {
        acts_at("vendor.sock", seen_to_meet, script)
    }

    fn acts_at(path: &str, seen_to_meet: bool, script: impl Fn(u64) -> State) -> Vec<u64> {
        let mut socket = Socket {
            info: Some(Ok(Info { kind: "CSIPlugin".into(), ..Info::default() })),
            ..Socket::default()
        };
        socket.found.path = path.into();
        let start = Instant::now();
        let mut track = Track::new(Repairs::default(), seen_to_meet, start);
        let acts = (0..3000).filter(|&second| {
            let (now, state) = (start + Duration::from_secs(second), script(second));
            let drivers = if state == State::Unknown {
                Err(Unknown { why: String::new(), api_down: true })
            } else {
                Ok(Some(Default::default()))
            };
            track.observe(
                &socket,
                Finding::wrong(state, "", ""),
                &Account { drivers: Some(drivers), devices: None },
                false,
                now,
            );
            let action = track.decide(&socket, true, PATIENCE, now);
            if action == Action::Repair {
                track.note_repair(now);
            }
            matches!(action, Action::Repair | Action::Remove)
        });
        acts.collect()
    }

    #[test]
    fn repairs_wait_back_off_and_end() {
        assert_eq!(acts(true, |_| State::Waiting), [30, 120, 390]);
    }

    #[test]
    fn a_plugin_that_flaps_gets_no_more_until_it_has_been_steady() {
        let flapping = |second| if second % 400 < 10 { State::Registered } else { State::Waiting };
        assert_eq!(acts(true, flapping), [40, 130, 680]);
        assert_eq!(
            acts(true, |second| if (400..1100).contains(&second) {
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
            assert!(acts(true, |_| state).is_empty(), "{state:?}");
        }
        assert_eq!(acts(true, |_| State::Dead)[0], 20);
    }

    #[test]
    fn a_listed_driver_is_repaired_once_only_if_it_was_seen_to_arrive_in_an_outage() {
        let outage = |range: std::ops::Range<u64>| {
            move |second| if range.contains(&second) { State::Unknown } else { State::Registered }
        };
        assert_eq!(acts(true, outage(0..60)), [60]);
        assert_eq!(acts(true, outage(0..1)), [1], "the kubelet gives up sooner than we look again");
        assert!(acts(true, outage(10..60)).is_empty(), "it was registered before");
        assert!(acts(false, outage(0..60)).is_empty(), "it may have been registered for months");
        assert!(acts_at("ours@reg.sock", true, outage(0..60)).is_empty(), "it looks after itself");
    }

    fn driver() -> Socket {
        let info = Some(Ok(Info { kind: "CSIPlugin".into(), ..Info::default() }));
        Socket { info, ..Socket::default() }
    }

    /// The track of a driver that has had each of `states`, beside a CSINode or none.
    fn track(states: &[State], has_csinode: bool, after_removal: bool, now: Instant) -> Track {
        let drivers = Some(Ok(has_csinode.then(Default::default)));
        let (account, mut track) =
            (Account { drivers, devices: None }, Track::new(Repairs::default(), true, now));
        for state in states {
            track.observe(&driver(), Finding::wrong(*state, "", ""), &account, after_removal, now);
        }
        track
    }

    #[test]
    fn a_driver_that_was_registered_gets_no_grace_if_we_know_why_it_is_lost() {
        let (now, lost) = (Instant::now(), [State::Registered, State::Waiting]);
        let is_due = |track: Track| track.decide(&driver(), true, PATIENCE, now) == Action::Repair;
        assert!(is_due(track(&lost, false, false, now)) && is_due(track(&lost, true, true, now)));
        assert!(!is_due(track(&lost, true, false, now)));
        assert!(!is_due(track(&[State::Waiting], false, true, now)), "it may be registering");

        let mut repaired = track(&lost, false, false, now);
        repaired.note_repair(now);
        assert!(!is_due(repaired));
    }

    #[test]
    fn a_listed_driver_that_the_log_shows_refused_is_repaired() {
        let (now, account) = (Instant::now(), Account::default());
        let mut track = track(&[State::Registered], true, false, now);
        assert!(!track.wants_log(&driver(), now) && track.wants_log(&driver(), now + SETTLE));
        track.note_log(true);
        assert!(!track.wants_log(&driver(), now + SETTLE));
        track.observe(&driver(), Finding::wrong(State::Registered, "", ""), &account, false, now);
        assert_eq!(track.decide(&driver(), true, PATIENCE, now), Action::Repair);
    }

    #[test]
    fn a_link_to_a_dead_socket_is_never_removed() {
        let (now, mut link) = (Instant::now(), driver());
        link.found.is_link = true;
        let track = track(&[State::Dead], true, false, now);
        assert_eq!(track.decide(&driver(), false, PATIENCE, now), Action::Remove);
        assert_eq!(track.decide(&link, false, PATIENCE, now), Action::Nothing);
    }
}
