//! Stores the crash test's results as one line of JSON for each round, so that a run can be
//! resumed.

use std::path::Path;

use anyhow::{Context, Result};
use common::disk::durable::{self, missing_is_fine};
use serde::{Deserialize, Serialize};

use super::node::Outcome;
use super::plan::Fault;

pub const FILE: &str = "rounds.jsonl";

#[derive(Debug, Deserialize, Serialize)]
pub struct Record {
    pub round: u64,
    pub fault: Fault,
    /// A checksum of Relight's executables, or `None` on a node without Relight.
    pub build: Option<String>,
    #[serde(flatten)]
    pub outcome: Outcome,
}

impl Record {
    pub fn has_passed(&self) -> bool {
        self.outcome.findings.0.is_empty()
    }
}

/// Replaces the file atomically, so that a crash of the host loses only the current round.
pub fn write(file: &Path, records: &[Record]) -> Result<()> {
    let lines = records.iter().map(|record| Ok(serde_json::to_string(record)? + "\n"));
    Ok(durable::write(file, lines.collect::<Result<String>>()?.as_bytes())?)
}

pub fn read(file: &Path) -> Result<Vec<Record>> {
    let text = missing_is_fine(fs_err::read_to_string(file))?.unwrap_or_default();
    let records = text.lines().map(serde_json::from_str).collect::<Result<_, _>>();
    records.with_context(|| format!("{} is damaged; remove it to start again", file.display()))
}
