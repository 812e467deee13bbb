//! A campaign's results: one line of JSON for each round, so that it can be resumed.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use common::durable::missing_is_fine;
use serde::{Deserialize, Serialize};

use super::node::Outcome;
use super::plan::Fault;

#[derive(Debug, Deserialize, Serialize)]
pub struct Record {
    pub round: u64,
    pub fault: Fault,
    /// A checksum of the five executables; none on a stock node.
    pub build: Option<String>,
    #[serde(flatten)]
    pub outcome: Outcome,
}

impl Record {
    pub fn has_passed(&self) -> bool {
        self.outcome.findings.0.is_empty()
    }

    pub fn append_to(&self, file: &Path) -> Result<()> {
        let mut file = fs_err::OpenOptions::new().create(true).append(true).open(file)?;
        Ok(file.write_all(format!("{}\n", serde_json::to_string(self)?).as_bytes())?)
    }
}

pub fn read(file: &Path) -> Result<Vec<Record>> {
    let text = missing_is_fine(fs_err::read_to_string(file))?.unwrap_or_default();
    let records = text.lines().map(serde_json::from_str).collect::<Result<_, _>>();
    records.with_context(|| format!("{} is damaged; remove it to start again", file.display()))
}
