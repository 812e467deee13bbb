//! The list of what `setup` did. Every change goes through it, so a dry run cannot make one.

use common::problem::Problem;
use common::report::{Report, Row};
use serde::Serialize;

use crate::host::Host;

#[derive(Debug, Serialize)]
pub struct Step {
    pub object: String,
    pub result: StepResult,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum StepResult {
    Done,
    /// A dry run would have done it.
    Planned,
    Unchanged,
    Skipped,
    Failed,
}

impl Row for Step {
    const HEADER: &[&str] = &["OBJECT", "RESULT", "DETAIL"];

    fn cells(&self) -> Vec<String> {
        vec![self.object.clone(), self.result.to_string(), self.detail.clone()]
    }
}

#[derive(Debug)]
pub struct Steps {
    is_dry_run: bool,
    list: Vec<Step>,
    pub problems: Vec<Problem>,
}

impl Steps {
    pub fn new(is_dry_run: bool) -> Self {
        Self { is_dry_run, list: Vec::new(), problems: Vec::new() }
    }

    pub fn note(&mut self, object: &str, result: StepResult, detail: &str) {
        self.list.push(Step { object: object.into(), result, detail: detail.into() });
    }

    /// Makes a change, unless this is a dry run.
    pub fn change<E>(
        &mut self,
        object: &str,
        detail: &str,
        change: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let outcome = if self.is_dry_run { Ok(()) } else { change() };
        let result = match outcome {
            Ok(()) if self.is_dry_run => StepResult::Planned,
            Ok(()) => StepResult::Done,
            Err(_) => StepResult::Failed,
        };
        self.note(object, result, detail);
        outcome
    }

    /// Makes a change by running `command`. If that fails, the problem says "..., so `effect`".
    pub fn run(&mut self, host: &Host, object: &str, command: &[&str], effect: &str) {
        let Some((program, arguments)) = command.split_first() else { return };
        let outcome =
            self.change(object, &command.join(" "), || host.run(program, arguments).map(drop));
        self.problems.extend(outcome.err().map(|failure| failure.problem(object, effect)));
    }

    pub fn has_errors(&self) -> bool {
        self.problems.iter().any(Problem::needs_attention)
    }

    /// Neither systemctl nor every package manager flushes its files, and a power cut may come next.
    pub fn flush_to_disk(&mut self, host: &Host) {
        if !self.is_dry_run
            && let Err(failure) = host.run("sync", &["--file-system", "/etc", "/usr"])
        {
            self.problems.push(failure.problem("node", "a power cut could undo these changes"));
        }
    }

    pub fn into_report(self, summary: String) -> Report<Step> {
        Report { summary, items: self.list, problems: self.problems }
    }
}
