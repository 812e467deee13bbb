//! What `main` hands to a daemon.

use crate::problem::Problem;
use crate::report::{Outcome, Output, Report, Reporter, Row};
use crate::settings::SafeMode;

/// Clones share the reporter and safe mode. The default is for tests.
#[derive(Clone, Debug, Default)]
pub struct Context {
    pub reporter: Reporter,
    pub safe_mode: SafeMode,
    /// Whether this process is the long-running daemon, and not a single pass or a trial by hand.
    pub is_service: bool,
    /// For `status`: the problems that any daemon can have, and those that the running one reports.
    pub(super) shared_problems: Vec<Problem>,
}

impl Context {
    /// Why nothing may be stopped, removed or replaced now, if there is a reason.
    pub fn obstacle(&self, dry_run: bool) -> Option<&'static str> {
        let in_safe_mode = self.safe_mode.reason().map(|_| "a settings file has a mistake");
        dry_run.then_some("this is a dry run").or(in_safe_mode)
    }

    /// For `status`: the problems that [`Self::print_status`] adds, such as the running daemon's own.
    pub fn daemon_problems(&self) -> &[Problem] {
        &self.shared_problems
    }

    /// Prints the result of `status`. The shared problems come first, as they often cause the others.
    pub fn print_status<R: Row>(
        &self,
        report: Report<R>,
        output: Output,
    ) -> anyhow::Result<Outcome> {
        self.print_status_with(report, output, ())
    }

    /// Like [`Self::print_status`], for a daemon whose JSON also has the fields of `more`.
    pub fn print_status_with<R: Row>(
        &self,
        mut report: Report<R>,
        output: Output,
        more: impl serde::Serialize,
    ) -> anyhow::Result<Outcome> {
        let mut problems: Vec<Problem> = Vec::new();
        for shared in &self.shared_problems {
            let is_same = |it: &Problem| (&it.code, &it.object) == (&shared.code, &shared.object);
            if !report.problems.iter().any(is_same) && !problems.contains(shared) {
                problems.push(shared.clone());
            }
        }
        report.problems.splice(..0, problems);
        report.print_with(output, more)
    }
}
