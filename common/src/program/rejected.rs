//! Settings that parse, and that the daemon then cannot run on, such as a path too long for a socket.
//!
//! The daemon notes them in `/run` and exits. When systemd starts it again, it treats those files as
//! having a mistake, and so comes up on the last ones that worked.

use std::io;

use serde::{Deserialize, Serialize};

use crate::disk::status_file;
use crate::disk::stored::Format;
use crate::grpc::socket;
use crate::settings::last_good::Files;
use crate::settings::{Source, UsageError};

const KIND: &str = "rejected";
const FORMAT: Format = Format { version: 1, size_limit: 1 << 20 };

#[derive(Debug, Deserialize, Serialize)]
pub struct Rejected {
    /// The files that had changed since the daemon last ran.
    files: Files,
    why: String,
}

impl Rejected {
    /// The files to blame for `error`, if it is a fault of the settings and some of them are new.
    pub fn after(error: &anyhow::Error, current: &Files, last_good: &Files) -> Option<Self> {
        let is_setting = error.is::<UsageError>()
            || matches!(error.downcast_ref(), Some(socket::Error::TooLong(_)));
        let mut files = current.clone();
        files.retain(|path, text| last_good.get(path) != Some(text));
        (is_setting && !files.is_empty()).then(|| Self { files, why: format!("{error:#}") })
    }

    pub fn save(&self, program: &str) -> io::Result<()> {
        FORMAT.save(&status_file(program, KIND), 0o755, self)
    }

    /// Marks those of `sources` that have not been edited since they were rejected.
    pub fn mark(program: &str, sources: &mut [Source]) {
        if let Ok(Self { files, why }) = FORMAT.read(&status_file(program, KIND)) {
            sources.iter_mut().for_each(|source| source.reject_if_among(&files, &why));
        }
    }
}
