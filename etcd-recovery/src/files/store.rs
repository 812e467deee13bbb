//! The stored copies of the files, and writing a file back.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::disk::durable;
use common::disk::stored::Format;
use common::disk::with_previous::WithPrevious;
use serde::{Deserialize, Serialize};

use super::decide::Copies;

const FORMAT: Format = Format { version: 1, size_limit: 16 << 20 };

/// It is one file, so that a cut cannot leave a key's copy without its certificate's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Store {
    pub files: Copies,
    /// What each renewal has replaced, oldest first: a certificate with its key, or a kubeconfig.
    pub before_renewal: Vec<Copies>,
    /// The checksum of what the last renewal has written to each file.
    pub renewed: BTreeMap<PathBuf, u32>,
}

impl Store {
    pub fn file() -> WithPrevious {
        WithPrevious { format: FORMAT, path: crate::state_folder().join("files.json") }
    }

    pub fn read() -> anyhow::Result<Self> {
        let file = Self::file();
        let why = || format!("cannot read {}; if it is damaged, remove it", file.path.display());
        Ok(file.read().with_context(why)?.unwrap_or_default())
    }

    pub fn write(&self) -> io::Result<()> {
        Self::file().save(self)
    }
}

/// Keeps what `path` holds, and returns where. That is not among the manifests, where the kubelet would read it.
pub fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let (content, folder) = (fs_err::read(path)?, crate::state_folder().join("set-aside"));
    let name = path.file_name().unwrap_or_default().display();
    // The same content gets the same name, so repeated tries leave one file.
    let place = folder.join(format!("{name}.{:08x}", crc32c::crc32c(&content)));
    durable::create_folder(&crate::state_folder(), 0o700)?;
    durable::create_folder(&folder, 0o700)?;
    durable::write(&place, &content).map(|()| place)
}

/// Writes a new file and points the link `path` at it, as the kubelet does with its certificate.
pub fn relink(path: &Path, text: &str) -> io::Result<()> {
    let file = path.with_file_name(format!(
        "kubelet-client-relight-{:08x}.pem",
        crc32c::crc32c(text.as_bytes())
    ));
    durable::write(&file, text.as_bytes())?;
    let link = path.with_file_name(".relight-link");
    durable::missing_is_fine(fs_err::remove_file(&link))?;
    fs_err::os::unix::fs::symlink(file, &link)?;
    fs_err::rename(link, path)?;
    durable::sync(durable::parent(path))
}

/// Writes into the file itself, so that it keeps its owner, mode and label, and a pod that mounts it sees the change.
///
/// A cut in the middle leaves it torn, and so its last good copy is put back at the next boot.
pub fn overwrite(path: &Path, text: &str) -> io::Result<()> {
    let mut file = fs_err::OpenOptions::new().write(true).truncate(true).open(path)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole() {
        crate::testing::check_opens_whole::<Store>(FORMAT, "files-format-1.json");
    }
}
