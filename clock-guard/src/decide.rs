//! Decides whether to move the clock and whether to save its time. It is a pure function.
//!
//! A cut comes between two saves, so the node may have run for up to [`MARGIN`] after the saved time.
//! The runtime's files narrow that down. After a quick reboot a correct clock is within the margin
//! too, so the clock is moved only on proof: a time on the disk that is later than now.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::clock::Reading;

/// `clock-guard-save.timer` has the same interval.
pub const SAVE_INTERVAL: Duration = Duration::from_mins(5);
/// The extra minute is for a save that is late.
pub const MARGIN: Duration = SAVE_INTERVAL.saturating_add(Duration::from_mins(1));
/// A cut can lose the last half minute of changes to a file's time.
const FILE_TIME_MARGIN: Duration = Duration::from_mins(1);
/// December 2026, as the time since 1970.
const FIRST_RELEASE: Duration = Duration::from_hours(20_788 * 24);
/// A saved time is taken for damage if it is this far ahead of both the clock and the first release.
pub const MOST_YEARS_BEHIND: u64 = 15;
const LONGEST_GAP: Duration = Duration::from_hours(MOST_YEARS_BEHIND * 365 * 24);

#[derive(Clone, Debug)]
pub struct Observation {
    pub clock: Reading,
    pub saved: Option<SystemTime>,
    /// What the clock would show if nobody had set it forward since this boot's first save.
    pub undisturbed: Option<SystemTime>,
    /// When the runtime and the kubelet last changed some of their files.
    pub file_times: Vec<SystemTime>,
    pub kubelet_has_started: bool,
    pub is_container: bool,
    pub has_capability: bool,
}

/// When a clock that is behind may be moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MayMove {
    Never,
    /// A jump under running pods would end their leases and time-outs all at once.
    BeforeKubelet,
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The clock is not this program's to set.
    Nothing(Obstacle),
    Save,
    /// Save the clock's time in place of a later one.
    Lower {
        saved: SystemTime,
        why: WhyWrong,
    },
    /// Move the clock forward, and then save it.
    Advance {
        last_ran: SystemTime,
        to: SystemTime,
    },
    /// The clock is behind and may not be moved. The saved time stays, for the next boot.
    Report {
        last_ran: SystemTime,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Container,
    NoCapability,
}

/// How the saved time is known to be wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhyWrong {
    Synchronized,
    SetBack,
    Implausible,
    Reset,
}

pub fn decide(seen: &Observation, may_move: MayMove) -> Action {
    let Reading { now, is_synchronized } = seen.clock;
    if seen.is_container {
        return Action::Nothing(Obstacle::Container);
    }
    if !seen.has_capability && may_move != MayMove::Never {
        return Action::Nothing(Obstacle::NoCapability);
    }
    let Some(saved) = seen.saved else { return Action::Save };
    if saved > now.max(UNIX_EPOCH + FIRST_RELEASE) + LONGEST_GAP {
        return Action::Lower { saved, why: WhyWrong::Implausible };
    }
    if is_synchronized {
        let lower = Action::Lower { saved, why: WhyWrong::Synchronized };
        return if saved > now { lower } else { Action::Save };
    }
    // Somebody has corrected a date that was wrongly ahead. The next boot must not bring it back.
    if saved > now && seen.undisturbed.is_some_and(|time| time < now + FILE_TIME_MARGIN) {
        return Action::Lower { saved, why: WhyWrong::SetBack };
    }

    let latest = saved + MARGIN;
    // A file time past the margin is left from a date that was wrongly ahead, which must not come back.
    let credible = seen.file_times.iter().copied().filter(|time| *time < latest).max();
    let last_ran = credible.map_or(saved, |time| time.max(saved));
    // Going further than needed would date new sandboxes ahead of a time service that is about to answer.
    let to = if credible.is_some() { last_ran + FILE_TIME_MARGIN } else { latest };
    match may_move {
        _ if last_ran <= now => Action::Save,
        MayMove::Always => Action::Advance { last_ran, to },
        MayMove::BeforeKubelet if !seen.kubelet_has_started => Action::Advance { last_ran, to },
        MayMove::BeforeKubelet | MayMove::Never => Action::Report { last_ran },
    }
}

#[cfg(test)]
mod tests {
    use super::MayMove::{Always, BeforeKubelet, Never};
    use super::*;

    const YEAR: i64 = 365 * 24 * 3600;

    /// The time that is `seconds` after the last save.
    fn at(seconds: i64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs((80 * YEAR + seconds).try_into().unwrap())
    }

    fn boot(now: i64, file_times: &[i64]) -> Observation {
        Observation {
            clock: Reading { now: at(now), is_synchronized: false },
            saved: Some(at(0)),
            undisturbed: None,
            file_times: file_times.iter().copied().map(at).collect(),
            kubelet_has_started: false,
            is_container: false,
            has_capability: true,
        }
    }

    #[test]
    fn wherever_the_cut_falls_a_boot_ends_up_past_the_newest_sandbox_and_never_goes_back() {
        for sandbox in (0..360).step_by(7) {
            for now in (-700..700).chain([-14 * YEAR, YEAR]) {
                let after = match decide(&boot(now, &[-YEAR, sandbox]), BeforeKubelet) {
                    Action::Advance { to, .. } => to,
                    Action::Save => at(now),
                    other => panic!("{other:?}"),
                };
                assert!(after >= at(sandbox) && after >= at(now), "{sandbox} {now}");
            }
        }
    }

    #[test]
    fn a_clock_behind_the_saved_time_goes_past_the_next_save_that_was_due() {
        let advance = Action::Advance { last_ran: at(0), to: at(360) };
        assert_eq!(decide(&boot(-1, &[]), BeforeKubelet), advance);
    }

    #[test]
    fn a_correct_clock_is_left_alone_however_quick_the_reboot() {
        for cut in 0..360 {
            assert_eq!(decide(&boot(cut, &[cut]), Always), Action::Save, "{cut}");
        }
    }

    #[test]
    fn a_synchronized_clock_is_left_alone_and_lowers_the_saved_time() {
        let decide = |now| {
            let clock = Reading { now: at(now), is_synchronized: true };
            decide(&Observation { clock, ..boot(now, &[200]) }, Always)
        };
        assert_eq!(decide(-YEAR), Action::Lower { saved: at(0), why: WhyWrong::Synchronized });
        assert_eq!(decide(100), Action::Save);
    }

    #[test]
    fn files_from_a_date_that_was_wrongly_ahead_do_not_bring_it_back() {
        assert_eq!(decide(&boot(100, &[YEAR]), BeforeKubelet), Action::Save);
        let advance = Action::Advance { last_ran: at(200), to: at(260) };
        assert_eq!(decide(&boot(100, &[YEAR, 200]), BeforeKubelet), advance);
    }

    #[test]
    fn a_saved_time_that_is_missing_or_absurd_moves_no_clock() {
        assert_eq!(decide(&Observation { saved: None, ..boot(0, &[100]) }, Always), Action::Save);
        let lower = Action::Lower { saved: at(0), why: WhyWrong::Implausible };
        assert_eq!(decide(&boot(-15 * YEAR - 1, &[]), Always), lower);
        assert!(matches!(decide(&boot(-15 * YEAR, &[]), Always), Action::Advance { .. }));
    }

    #[test]
    fn a_box_that_boots_in_1970_is_moved() {
        let this_year = Observation { saved: Some(at(-23 * YEAR)), ..boot(-80 * YEAR, &[]) };
        assert!(matches!(decide(&this_year, BeforeKubelet), Action::Advance { .. }));
    }

    #[test]
    fn a_date_that_is_corrected_in_the_same_boot_is_forgotten_and_one_that_is_set_too_far_back_is_not()
     {
        let set_to = |now| Observation { undisturbed: Some(at(-YEAR)), ..boot(now, &[]) };
        let lower = Action::Lower { saved: at(0), why: WhyWrong::SetBack };
        assert_eq!(decide(&set_to(-YEAR + 60), Never), lower);
        assert_eq!(decide(&set_to(-YEAR - 60), Never), Action::Report { last_ran: at(0) });
    }

    #[test]
    fn under_running_pods_only_force_moves_the_clock_and_a_save_never_does() {
        let running = Observation { kubelet_has_started: true, ..boot(-600, &[]) };
        assert_eq!(decide(&running, BeforeKubelet), Action::Report { last_ran: at(0) });
        assert!(matches!(decide(&running, Always), Action::Advance { .. }));
        assert_eq!(decide(&boot(-600, &[]), Never), Action::Report { last_ran: at(0) });
    }

    #[test]
    fn a_container_gets_nothing_and_only_a_save_does_without_the_capability() {
        let container = Observation { is_container: true, ..boot(-600, &[]) };
        for may_move in [Never, BeforeKubelet, Always] {
            assert_eq!(decide(&container, may_move), Action::Nothing(Obstacle::Container));
        }
        let unable = Observation { has_capability: false, ..boot(600, &[]) };
        assert_eq!(decide(&unable, Always), Action::Nothing(Obstacle::NoCapability));
        assert_eq!(decide(&unable, Never), Action::Save);
    }

    #[test]
    fn the_timer_saves_as_often_as_the_margin_assumes() {
        let line = format!("\nOnUnitActiveSec={}min\n", SAVE_INTERVAL.as_secs() / 60);
        assert!(include_str!("../../systemd/clock-guard-save.timer").contains(&line));
    }
}
