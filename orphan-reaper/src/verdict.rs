//! The verdict on a file or folder, and the plan for clearing it. `decide` makes them, and `act` executes plans.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::problem::Problem;

use crate::code::Code;
use crate::disk::FileStamp;

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is in use, or may be. The text is the reason.
    Keep(String),
    /// It is cleared if nothing changes in this much more time. The text is the reason.
    Wait(Duration, String),
    /// It stays, and the operator is told.
    Report(Problem),
    Clear(Plan),
}

/// Steps to take in order, as far as the first that fails.
#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    /// The code under which the repair is reported.
    pub code: Code,
    /// The steps' paths are relative to this, and lead through no link and no mount.
    pub base: PathBuf,
    /// A file to `flock` while the steps run.
    pub lock: Option<PathBuf>,
    pub steps: Vec<Step>,
    /// The reason, as a clause that can follow "because".
    pub why: String,
}

impl Plan {
    pub fn new(code: Code, base: &Path, steps: Vec<Step>, why: impl Into<String>) -> Self {
        Self { code, base: base.into(), lock: None, steps, why: why.into() }
    }

    pub fn detaches(&self) -> bool {
        self.steps.iter().any(|step| step.change == Change::Detach)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    pub path: PathBuf,
    pub change: Change,
}

impl Step {
    pub fn new(path: &Path, change: Change) -> Self {
        Self { path: path.into(), change }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Change {
    /// Unmounts lazily.
    Detach,
    /// Moves files that may be somebody's only copy to quarantine.
    QuarantineData,
    /// Moves a file to quarantine, if it is still the one that was judged.
    QuarantineFile {
        stamp: FileStamp,
        /// The file holds no data, so it is unlinked if the quarantine cannot take it.
        blank: bool,
    },
    /// Points a link at another file beside it, if it is still the link that was judged.
    Relink {
        stamp: FileStamp,
        target: OsString,
    },
    /// Unlinks a file, if it is still the one that was judged.
    Unlink(FileStamp),
    /// Removes a tree of empty folders, by `rmdir` alone.
    RemoveEmptyTree,
    /// Deletes a tree with all that is in it.
    DeleteTree,
    Rmdir,
}

impl Change {
    pub fn quarantines(&self) -> bool {
        matches!(self, Self::QuarantineData | Self::QuarantineFile { .. })
    }

    pub fn is_blank_file(&self) -> bool {
        matches!(self, Self::QuarantineFile { blank: true, .. })
    }
}
