//! What deciding yields, and acting takes.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::disk::Stamp;

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is in use, or not ours to judge.
    Keep(String),
    /// It goes if it is still so when this much more time has passed.
    Wait(Duration, String),
    /// It is odd, and stops nothing.
    Warn(Problem),
    /// It needs a person.
    Report(Problem),
    Clear(Plan),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Problem {
    pub what: String,
    /// Problems with the same way out are alike, and share a log line.
    pub way_out: &'static str,
}

impl Problem {
    pub fn new(what: impl Into<String>, way_out: &'static str) -> Self {
        Self { what: what.into(), way_out }
    }

    pub fn unreadable(error: &std::io::Error) -> Self {
        let way_out = "it is left alone; check it as root, and the disk that it is on";
        Self::new(format!("cannot read it: {error}"), way_out)
    }
}

/// Steps to take in order, as far as the first that fails.
#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    /// The steps' paths are relative to this, and lead through no link and no mount.
    pub base: PathBuf,
    /// The file to `flock` meanwhile.
    pub lock: Option<PathBuf>,
    pub steps: Vec<Step>,
    pub why: String,
}

impl Plan {
    pub fn detaches(&self) -> bool {
        self.steps.iter().any(|step| step.change == Change::Detach)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    pub path: PathBuf,
    pub change: Change,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Change {
    Detach,
    /// Moves files that may be somebody's only copy to quarantine.
    Rescue,
    /// Moves a file to quarantine, if it is still the one that was judged.
    SetAside {
        stamp: Stamp,
        /// It holds nothing, and so is unlinked if the quarantine cannot take it.
        blank: bool,
    },
    /// Points a link at another file beside it, if it is still the link that was judged.
    Relink {
        stamp: Stamp,
        target: OsString,
    },
    /// Unlinks a file, if it is still the one that was judged.
    Unlink(Stamp),
    /// Removes a tree of empty folders, by `rmdir` alone.
    Prune,
    /// Deletes a tree with all that is in it.
    Delete,
    Rmdir,
}

impl Change {
    pub fn quarantines(&self) -> bool {
        matches!(self, Self::Rescue | Self::SetAside { .. })
    }
}
