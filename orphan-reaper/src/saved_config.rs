//! Keeps a copy of the network configuration that is in use, from which a torn one is restored.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::disk::lock::Lock;
use common::disk::stored::Format;
use common::disk::{durable, state_folder};
use common::problem::Problem;
use serde::{Deserialize, Serialize};

use crate::code::Code;
use crate::look::cni_config;

/// Escaping can make a file of 1 MiB twice as long.
const FORMAT: Format = Format { version: 1, size_limit: 4 << 20 };
const NAME: &str = "orphan-reaper.cni-config.json";
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct SavedConfig {
    /// The original's whole path, so that the copy serves for no other file.
    pub path: PathBuf,
    pub content: String,
}

pub fn read() -> Option<SavedConfig> {
    FORMAT.read(&state_folder().join(NAME)).ok()
}

/// Brings the copy up to date with `folder`, and returns the problem if it cannot.
pub fn update(folder: &Path) -> Option<Problem> {
    let error = try_update(folder).err()?;
    let folder = folder.display();
    let message = format!(
        "The copy of the network configuration in {folder} cannot be updated ({error}), so a torn \
         file may not be restored."
    );
    let remedy = format!("Check that {} can be written.", state_folder().display());
    Some(Problem::warning(Code::CniConfigNotSaved, folder, message, remedy))
}

fn try_update(folder: &Path) -> io::Result<()> {
    let (found, saved, state) = (cni_config::read(folder), read(), state_folder());
    // A file that hides behind a torn one is not in use.
    let in_use = found.good.filter(|_| found.torn.is_empty());
    let in_use = in_use.map(|it| SavedConfig { path: folder.join(it.name), content: it.content });
    match (in_use, saved) {
        (Some(in_use), saved) if saved.as_ref() != Some(&in_use) => {
            // Few installers sync the file, and after this a power cut cannot tear it.
            durable::sync(&in_use.path)?;
            durable::create_folder(&state, 0o700)?;
            let _lock = Lock::acquire(&state, LOCK_TIMEOUT)?;
            FORMAT.write(&state.join(NAME), &in_use)
        }
        // A later file of the same name has nothing to do with the one that was removed.
        (None, Some(saved)) if is_removed(&saved.path) => {
            fs_err::remove_file(state.join(NAME))?;
            durable::sync(&state)
        }
        _ => Ok(()),
    }
}

/// A missing folder does not count, because it may be on a disk that is not mounted yet.
fn is_removed(path: &Path) -> bool {
    durable::parent(path).is_dir()
        && path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound)
}
