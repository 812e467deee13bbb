//! The file with the node's recent boots, and the `boots` command that prints it.
//!
//! A power cut gives no chance to write anything. So the file always says what the next boot should
//! conclude if nothing more is written, and the daemon corrects that when it is stopped.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::disk::durable::missing_is_fine;
use common::disk::stored::Format;
use common::report::{Outcome, Output, Report, Row};
use common::text;
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format { version: 1, size_limit: 1 << 20 };
const MOST_BOOTS: usize = 50;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Shutdown {
    /// systemd stopped the daemon because the node was shutting down.
    Clean,
    /// The boot ended while the daemon ran, as in a power cut, a reset or a kernel panic.
    Unclean,
    /// The daemon was not running when the boot ended, or no earlier boot is on record.
    #[default]
    Unknown,
}

/// This is also an item of `boots -o json`, and the value of the Node's annotation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootRecord {
    pub boot_id: String,
    /// In RFC 3339.
    pub booted_at: String,
    pub previous_shutdown: Shutdown,
    /// The uptime at which the pods from before the boot were all Ready.
    pub seconds_to_ready: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// The oldest comes first.
    pub boots: Vec<BootRecord>,
    /// How the last of `boots` has ended, if nothing more is written in it.
    pub last_shutdown: Shutdown,
}

pub fn path(state_folder: &Path) -> PathBuf {
    state_folder.join("pod-recovery.boots.json")
}

impl History {
    pub fn read(state_folder: &Path) -> io::Result<Self> {
        Ok(missing_is_fine(FORMAT.read(&path(state_folder)))?.unwrap_or_default())
    }

    pub fn write(&self, state_folder: &Path) -> io::Result<()> {
        FORMAT.save(&path(state_folder), 0o700, self)
    }

    pub fn last_boot_id(&self) -> Option<&str> {
        Some(&self.boots.last()?.boot_id)
    }

    /// Adds the boot, unless it is already the last one.
    pub fn add(&mut self, boot_id: &str, booted_at: String) {
        if self.last_boot_id() != Some(boot_id) {
            let previous_shutdown = std::mem::take(&mut self.last_shutdown);
            let boot_id = boot_id.into();
            self.boots.push(BootRecord {
                boot_id,
                booted_at,
                previous_shutdown,
                seconds_to_ready: None,
            });
            self.boots.drain(..self.boots.len().saturating_sub(MOST_BOOTS));
        }
    }
}

impl Row for BootRecord {
    const HEADER: &[&str] = &["BOOTED", "PREVIOUS-SHUTDOWN", "READY-AFTER", "BOOT-ID"];

    fn cells(&self) -> Vec<String> {
        let ready = self.seconds_to_ready.map_or("-".into(), |seconds| format!("{seconds}s"));
        vec![
            self.booted_at.clone(),
            self.previous_shutdown.to_string(),
            ready,
            self.boot_id.clone(),
        ]
    }
}

pub fn print(state_folder: &Path, output: Output) -> anyhow::Result<Outcome> {
    let History { boots, .. } = History::read(state_folder)
        .with_context(|| format!("cannot read {}", path(state_folder).display()))?;
    let summary = format!("{} on record.", text::count(boots.len(), "boot"));
    Report { summary, items: boots, problems: Vec::new() }.print(output)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole_and_is_what_is_written() {
        let fixture = include_str!("../../tests/boots-format-1.json");
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(path(folder.path()), fixture).unwrap();
        History::read(folder.path()).unwrap().write(folder.path()).unwrap();
        assert_eq!(std::fs::read_to_string(path(folder.path())).unwrap(), fixture);
    }

    #[test]
    fn only_the_latest_boots_are_kept() {
        let mut history = History::default();
        (0..60).for_each(|boot| history.add(&boot.to_string(), String::new()));
        assert_eq!((history.boots.len(), &*history.boots[0].boot_id), (50, "10"));
    }
}
