//! The API server's own record of what the node asked of it: see `lab/audit-policy.yaml`.

use anyhow::Result;
use serde_json::Value;

use crate::node::lab;

/// A place in the log.
#[derive(Debug, Default)]
pub struct Audit {
    offset: usize,
}

impl Audit {
    pub fn from_now() -> Result<Self> {
        let mut this = Self::default();
        this.take()?;
        Ok(this)
    }

    /// The records since the last call.
    pub fn take(&mut self) -> Result<Vec<Value>> {
        let text = lab(&["audit", &self.offset.to_string()])?;
        let mut records = Vec::new();
        let mut lines = text.lines().peekable();
        while let Some(line) = lines.next() {
            match serde_json::from_str(line) {
                Ok(record) => records.push(record),
                // It is still being written.
                Err(_) if lines.peek().is_none() => break,
                // The API server was killed in the middle of it.
                Err(_) => {}
            }
            self.offset += line.len() + 1;
        }
        Ok(records)
    }
}
