//! What a daemon under its unit tells `status`, through a file in `/run`.
//!
//! `status` is another process, and works most things out for itself. It needs this file for the
//! failures that only the daemon meets, and to notice settings that the daemon has not read yet.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::disk::status_file;
use crate::disk::stored::Format;
use crate::problem::{CommonCode, Problem};
use crate::report::Reporter;

const KIND: &str = "problems";
const FORMAT: Format = Format { version: 1, size_limit: 16 << 20 };
const MOST_PROBLEMS: usize = 1000;

#[derive(Debug, Deserialize, Serialize)]
pub struct RunRecord {
    pid: u32,
    /// What the settings files set when the daemon started.
    settings: BTreeMap<String, String>,
    problems: Vec<Problem>,
}

impl RunRecord {
    /// Writes the file now, and again whenever the daemon's problems change.
    pub async fn keep(reporter: Reporter, settings: BTreeMap<String, String>) {
        let (path, mut changes) = (status_file(reporter.program(), KIND), reporter.subscribe());
        let mut record = Self { pid: std::process::id(), settings, problems: Vec::new() };
        loop {
            record.problems = reporter.problems().into_iter().take(MOST_PROBLEMS).collect();
            if let Err(error) = FORMAT.save(&path, 0o755, &record) {
                tracing::warn!("`status` may miss some problems: {error}");
            }
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    /// The record of the process `pid`. A file that an earlier process left says nothing about today.
    pub fn read(program: &str, pid: u32) -> Option<Self> {
        FORMAT.read(&status_file(program, KIND)).ok().filter(|record: &Self| record.pid == pid)
    }

    /// The daemon's problems, and one more if the files now give other `settings` than it runs on.
    pub fn problems(self, program: &str, settings: &BTreeMap<String, String>) -> Vec<Problem> {
        let mut keys = self.settings.keys().chain(settings.keys());
        let changed = keys.find(|key| self.settings.get(*key) != settings.get(*key));
        let outdated = changed.map(|key| {
            let message = format!("{key} has changed, and {program} still runs on the old value.");
            Problem::error(CommonCode::RestartNeeded, program, message, "Restart it.")
                .with_command(format!("systemctl restart {program}"))
        });
        outdated.into_iter().chain(self.problems).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_that_was_added_changed_or_removed_needs_a_restart() {
        let settings =
            |value: Option<&str>| value.map(|it| ("KEY".into(), it.into())).into_iter().collect();
        let needs_restart = |before, now| {
            let record = RunRecord { pid: 1, settings: settings(before), problems: Vec::new() };
            record
                .problems("demo", &settings(now))
                .iter()
                .any(|it| it.is(CommonCode::RestartNeeded))
        };
        assert!(!needs_restart(Some("a"), Some("a")) && !needs_restart(None, None));
        for (before, now) in [(None, Some("a")), (Some("a"), Some("b")), (Some("a"), None)] {
            assert!(needs_restart(before, now));
        }
    }
}
