//! Folds problems of the same kind into one, so that a thousand torn files do not flood the log.

use std::collections::BTreeMap;

use common::problem::{Problem, Severity};
use common::text;

/// The first problem of each severity, code and remedy, and how many there are like it.
#[derive(Debug, Default)]
pub struct ProblemGroups(BTreeMap<(Severity, String, String), (Problem, usize)>);

impl ProblemGroups {
    pub fn add(&mut self, problem: Problem) {
        tracing::debug!("{}", text::printable(&problem.message));
        let key = (problem.severity, problem.code.clone(), problem.remedy.clone());
        self.0.entry(key).or_insert((problem, 0)).1 += 1;
    }

    /// How many of the problems that were added need attention.
    pub fn error_count(&self) -> usize {
        self.0.values().filter(|(first, _)| first.needs_attention()).map(|(_, count)| count).sum()
    }

    /// One problem for each group, with the errors first.
    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.0.values().cloned().map(|(mut first, count)| {
            if count > 1 {
                let others = text::count(count - 1, "other path");
                first.message += &format!(" The same goes for {others}.");
            }
            first
        })
    }
}
