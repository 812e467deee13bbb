//! What is in `plugins_registry`.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use common::durable::missing_is_fine;
use common::kubelet::Kubelet;
use common::mountinfo;
use common::socket::{self, State};

#[derive(Debug)]
pub struct Sight {
    pub kubelet_runs: bool,
    pub sockets: Vec<Socket>,
}

#[derive(Debug)]
pub struct Socket {
    pub path: PathBuf,
    pub life: Life,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Life {
    Live,
    Dead,
    /// It, or the folder at this path, could not be examined.
    Unknown(String),
}

pub fn look(kubelet: &Kubelet) -> anyhow::Result<Sight> {
    let mut sockets = Vec::new();
    // The table of mounts has real paths, and the kubelet's root may be a link.
    if let Some(registry) = missing_is_fine(fs_err::canonicalize(kubelet.plugins_registry()))? {
        let mounts: Vec<_> = mountinfo::read()?.into_iter().map(|mount| mount.point).collect();
        let mut folders = Vec::new();
        examine(&registry, &mounts, &mut folders, &mut sockets)?;
        while let Some(folder) = folders.pop() {
            if let Err(error) =
                missing_is_fine(examine(&folder, &mounts, &mut folders, &mut sockets))
            {
                sockets.push(Socket { path: folder, life: Life::Unknown(error.to_string()) });
            }
        }
    }
    sockets.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(Sight { kubelet_runs: kubelet.is_running()?, sockets })
}

fn examine(
    folder: &Path,
    mounts: &[PathBuf],
    folders: &mut Vec<PathBuf>,
    sockets: &mut Vec<Socket>,
) -> io::Result<()> {
    for entry in fs_err::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        if mounts.contains(&path) {
            continue;
        }
        // The kubelet skips dot files, and yet walks the dot folders that exist at its start.
        if missing_is_fine(entry.file_type())?.is_some_and(|kind| kind.is_dir()) {
            folders.push(path);
        } else if !entry.file_name().as_bytes().starts_with(b".") {
            let life = match socket::probe(&path) {
                Ok(State::Absent | State::NotASocket) => continue,
                Ok(State::Live) => Life::Live,
                Ok(State::Dead) => Life::Dead,
                Err(error) => Life::Unknown(error.to_string()),
            };
            sockets.push(Socket { path, life });
        }
    }
    Ok(())
}
