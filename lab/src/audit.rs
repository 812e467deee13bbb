//! Reads the API server's audit log, which records the node's requests. `lab/audit-policy.yaml`
//! says which ones.

use anyhow::Result;
use serde_json::Value;

use crate::node::lab;

/// A reader of the audit log, which remembers how far it has read.
#[derive(Debug, Default)]
pub struct Audit {
    offset: usize,
}

impl Audit {
    /// A reader that skips the records written so far.
    pub fn from_now() -> Result<Self> {
        let mut this = Self::default();
        this.take()?;
        Ok(this)
    }

    /// Returns the records that were written since the last call.
    pub fn take(&mut self) -> Result<Vec<Value>> {
        let text = lab(&["audit", &self.offset.to_string()])?;
        let mut records = Vec::new();
        let mut lines = text.lines().peekable();
        while let Some(line) = lines.next() {
            match serde_json::from_str(line) {
                Ok(record) => records.push(record),
                // The last line is still being written, so the next call reads it again.
                Err(_) if lines.peek().is_none() => break,
                // The API server was killed while it wrote this line, so skip it.
                Err(_) => {}
            }
            self.offset += line.len() + 1;
        }
        Ok(records)
    }
}
