//! `status`: shows the clock beside the saved time, and whether the time is being saved.

use common::problem::Problem;
use common::report::{Report, Row};
use serde::Serialize;

use crate::code::Code;
use crate::decide::{Action, MARGIN, MayMove, Observation, decide};
use crate::wording::{self, CLOCK, date};

#[derive(Debug, Serialize)]
pub struct Item {
    clock: String,
    synchronized: bool,
    /// It is null until the first save.
    saved: Option<String>,
}

impl Row for Item {
    const HEADER: &[&str] = &["CLOCK", "SYNCHRONIZED", "SAVED"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.clock.clone(),
            if self.synchronized { "yes" } else { "no" }.into(),
            self.saved.clone().unwrap_or_else(|| "never".into()),
        ]
    }
}

pub fn report(seen: &Observation) -> Report<Item> {
    let action = decide(seen, MayMove::BeforeKubelet);
    let summary = match action {
        Action::Nothing(_) => "The clock cannot be set from here.",
        Action::Save => "The clock is not behind this node's past.",
        Action::Lower { .. } => "The saved time is wrongly ahead, and the next save lowers it.",
        Action::Advance { .. } | Action::Report { .. } => "The clock is behind this node's past.",
    };
    let item = Item {
        clock: date(seen.clock.now),
        synchronized: seen.clock.is_synchronized,
        saved: seen.saved.map(date),
    };
    let problems = Vec::from_iter(problem(action).or_else(|| overdue_save(seen)));
    Report { summary: summary.into(), items: vec![item], problems }
}

/// The problem that the node has for as long as `action` is what it needs.
pub fn problem(action: Action) -> Option<Problem> {
    match action {
        Action::Nothing(obstacle) => Some(wording::not_settable(obstacle)),
        Action::Advance { last_ran, .. } | Action::Report { last_ran } => {
            Some(wording::clock_behind(last_ran))
        }
        Action::Save | Action::Lower { .. } => None,
    }
}

/// No process stays that could be asked, so the saved time's age is what shows that saves fail.
fn overdue_save(seen: &Observation) -> Option<Problem> {
    let age = seen.saved.map(|saved| seen.clock.now.duration_since(saved).unwrap_or_default());
    age.is_none_or(|age| age > MARGIN).then(|| {
        let message = "The time is not being saved, so the next boot may be left in the past.";
        let remedy = "See whether the timer is active, and what the last save said.";
        Problem::warning(Code::TimeNotSaved, CLOCK, message, remedy)
            .with_command("systemctl status clock-guard-save.timer clock-guard-save.service")
    })
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;
    use crate::clock::Reading;

    #[test]
    fn a_saved_time_that_is_ahead_overdue_or_missing_is_reported() {
        let at = |second| UNIX_EPOCH + Duration::from_secs(second);
        let codes = |saved: Option<u64>| -> Vec<String> {
            let seen = Observation {
                clock: Reading { now: at(1000), is_synchronized: false },
                saved: saved.map(at),
                undisturbed: None,
                file_times: Vec::new(),
                kubelet_has_started: true,
                is_container: false,
                has_capability: true,
            };
            report(&seen).problems.into_iter().map(|problem| problem.code).collect()
        };
        assert!(codes(Some(1000)).is_empty() && codes(Some(640)).is_empty());
        assert_eq!(codes(Some(1001)), ["ClockBehind"]);
        assert_eq!(codes(Some(639)), ["TimeNotSaved"]);
        assert_eq!(codes(None), ["TimeNotSaved"]);
    }
}
