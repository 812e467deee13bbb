//! The problems that one part of a daemon has now. Each is logged once, when it appears.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::watch;

use super::reporter::State;
use crate::problem::Problem;
use crate::{text, time};

/// On a one-node cluster the API server is a pod, which a slow machine can take minutes to start.
const BOOT_PERIOD: Duration = Duration::from_secs(5 * 60);

/// Made by [`super::Reporter::open_problems`]. Dropping it closes its problems.
#[derive(Debug)]
pub struct OpenProblems {
    state: watch::Sender<State>,
    number: u64,
    /// The expected waits that have been logged in the boot period.
    waits: BTreeSet<Problem>,
}

impl OpenProblems {
    pub(super) fn new(state: watch::Sender<State>) -> Self {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        Self { state, number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed), waits: BTreeSet::new() }
    }

    /// Replaces the list, and logs the problems that are new. Put causes before their effects.
    ///
    /// A problem that is [expected at boot](Problem::expected_at_boot) starts to count at the first
    /// call after the boot period, so keep calling this for as long as it lasts.
    pub fn set(&mut self, problems: impl IntoIterator<Item = Problem>) {
        for problem in self.replace(problems, time::uptime().unwrap_or(Duration::MAX)) {
            let (code, object) = (&problem.code, text::printable(&problem.object));
            tracing::warn!(code, object, "{code}: {}", text::printable(&problem.to_string()));
        }
    }

    pub fn clear(&mut self) {
        self.set([]);
    }

    /// Returns the problems that are new.
    fn replace(
        &mut self,
        problems: impl IntoIterator<Item = Problem>,
        uptime: Duration,
    ) -> Vec<Problem> {
        let mut seen = BTreeSet::new();
        let (waits, open): (Vec<_>, Vec<_>) = problems
            .into_iter()
            .filter(|problem| seen.insert(problem.clone()))
            .partition(|problem| problem.is_expected_at_boot && uptime < BOOT_PERIOD);
        for wait in waits.iter().filter(|wait| !self.waits.contains(wait)) {
            tracing::info!("waiting: {}", text::printable(&wait.message));
        }
        self.waits = waits.into_iter().collect();

        let mut new = Vec::new();
        self.state.send_if_modified(|state| {
            let before = state.open.remove(&self.number).unwrap_or_default();
            let known: BTreeSet<_> = before.iter().collect();
            new.extend(open.iter().filter(|problem| !known.contains(problem)).cloned());
            let has_changed = before != open;
            if !open.is_empty() {
                state.open.insert(self.number, open);
            }
            has_changed
        });
        new
    }
}

impl Drop for OpenProblems {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::CommonCode;
    use crate::report::Reporter;

    fn problem(object: &str) -> Problem {
        Problem::error(CommonCode::NodeNotFound, object, "It is wrong.", "Fix it.")
    }

    #[test]
    fn a_problem_is_new_once_and_again_after_it_went_away() {
        let mut open = Reporter::default().open_problems();
        let mut new_among = |objects: &[&str]| {
            let new = open.replace(objects.iter().map(|it| problem(it)), Duration::MAX);
            new.into_iter().map(|problem| problem.object).collect::<String>()
        };
        assert_eq!(new_among(&["a", "a"]), "a");
        assert_eq!(new_among(&["a", "b"]), "b");
        assert_eq!(new_among(&[]), "");
        assert_eq!(new_among(&["a"]), "a");
    }

    #[test]
    fn an_expected_wait_is_a_problem_only_once_the_boot_is_five_minutes_old() {
        let mut open = Reporter::default().open_problems();
        let mut problems_at = |seconds| {
            open.replace([problem("a").expected_at_boot()], Duration::from_secs(seconds)).len()
        };
        assert_eq!([0, 299, 300].map(&mut problems_at), [0, 0, 1]);
    }

    #[test]
    fn the_reporter_has_the_problems_of_every_list_until_it_is_dropped() {
        let reporter = Reporter::default();
        let (mut first, mut second) = (reporter.open_problems(), reporter.open_problems());
        second.set([problem("b")]);
        first.set([problem("a")]);
        assert_eq!(reporter.problems(), [problem("a"), problem("b")]);
        drop(first);
        assert_eq!(reporter.problems(), [problem("b")]);
    }
}
