//! A copy of the last settings files that had no mistake, for a daemon to fall back on.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::disk::durable::missing_is_fine;
use crate::disk::{self, stored};
use crate::systemd;

/// Each file's text, by its path.
pub type Files = BTreeMap<String, String>;

const FORMAT: stored::Format = stored::Format { version: 1, size_limit: 16 << 20 };

#[derive(Deserialize, Serialize)]
struct Stored {
    files: Files,
}

/// This program's copy of one `kind` of files. It is empty if there is none that can be read.
pub fn load(program: &str, kind: &str) -> Files {
    read(&path(program, kind)).unwrap_or_default()
}

/// Replaces that copy. A run by hand, which may try out other files, leaves it alone.
pub fn save(program: &str, kind: &str, files: &Files) {
    if systemd::under_unit()
        && let Err(error) = write(&path(program, kind), files)
    {
        tracing::warn!("cannot keep a copy of the {kind} to fall back on: {error}");
    }
}

/// The mistake in a file that is empty now, and whose copy is not.
pub fn lost_content(path: impl Display) -> String {
    let remedy = "write it again, or remove it to get the defaults";
    format!("{path} has lost its content, as a file can in a power cut; {remedy}")
}

fn path(program: &str, kind: &str) -> PathBuf {
    disk::state_folder().join(format!("{program}.{kind}.json"))
}

fn read(path: &Path) -> io::Result<Files> {
    Ok(missing_is_fine(FORMAT.read::<Stored>(path))?.map(|it| it.files).unwrap_or_default())
}

fn write(path: &Path, files: &Files) -> io::Result<()> {
    if read(path).is_ok_and(|stored| stored == *files) {
        return Ok(());
    }
    FORMAT.save(path, 0o700, &Stored { files: files.clone() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_is_what_is_written() {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/last-good-format-1.json");
        let files = read(&fixture).unwrap();
        assert_eq!(files["/etc/relight/relight.env"], "RELIGHT_NODE_NAME=edge-1\n");

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/copy.json");
        write(&path, &files).unwrap();
        assert_eq!(std::fs::read(path).unwrap(), std::fs::read(fixture).unwrap());
    }
}
