//! Finding sockets, as the kubelet does.

use std::collections::HashSet;
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use common::disk::durable::missing_is_fine;
use common::disk::folder_watch::FolderWatch;
use common::disk::mountinfo;
use common::grpc::socket::{self, State};
use common::kubelet::Kubelet;
use serde::{Deserialize, Serialize};

use crate::act;

/// Drivers keep volumes below their sockets in `plugins/`, and those can be vast.
const DEEPEST_DEPRECATED_FOLDER: usize = 2;

/// Tells a socket from its successor at the same path. A rename leaves it the same.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Identity {
    /// First, so that identities sort by age.
    made: (i64, i64),
    inode: u64,
}

impl From<Metadata> for Identity {
    fn from(file: Metadata) -> Self {
        Self { made: (file.mtime(), file.mtime_nsec()), inode: file.ino() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Found {
    pub path: PathBuf,
    pub identity: Identity,
    pub alive: bool,
    /// The path is a link to the socket.
    pub is_link: bool,
    /// It is under `plugins/`, where no kubelet has looked since 1.16.
    pub deprecated: bool,
}

#[derive(Debug, Default)]
pub struct Walk {
    pub sockets: Vec<Found>,
    /// Sockets that an interrupted repair left under a dot name.
    pub parked: Vec<PathBuf>,
    /// What could not be examined.
    pub errors: Vec<String>,
}

/// Each folder is added to `watch` before it is read, so no change is lost between the two.
pub fn walk(kubelet: &Kubelet, mut watch: Option<&mut FolderWatch>) -> io::Result<Walk> {
    let mounts: HashSet<_> = mountinfo::read()?.into_iter().map(|mount| mount.point).collect();
    let mut walk = Walk::default();
    for (top, deprecated) in
        [(kubelet.plugins_registry(), false), (kubelet.root().join("plugins"), true)]
    {
        // The root too, since either folder may be replaced.
        for folder in [kubelet.root(), &top] {
            watch.iter_mut().for_each(|watch| watch.add(folder));
        }
        // The table of mounts has real paths, and the kubelet's root may be a link.
        let Some(top) = missing_is_fine(fs_err::canonicalize(top))? else { continue };
        let mut folders = vec![(top.clone(), 0)];
        while let Some((folder, depth)) = folders.pop() {
            if !deprecated || depth < DEEPEST_DEPRECATED_FOLDER {
                watch.iter_mut().for_each(|watch| watch.add(&folder));
            }
            match walk.read(&folder, deprecated, &mounts) {
                Ok(inner) => folders.extend(
                    inner
                        .into_iter()
                        .filter(|inner| {
                            !deprecated
                                || (depth < DEEPEST_DEPRECATED_FOLDER
                                    && *inner != top.join("kubernetes.io"))
                        })
                        .map(|inner| (inner, depth + 1)),
                ),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) if depth == 0 && !deprecated => return Err(error),
                Err(error) => walk.errors.push(error.to_string()),
            }
        }
    }
    walk.sockets.sort_by(|a, b| (a.deprecated, &a.path).cmp(&(b.deprecated, &b.path)));
    Ok(walk)
}

impl Walk {
    /// Notes the folder's sockets, and returns its folders.
    fn read(
        &mut self,
        folder: &Path,
        deprecated: bool,
        mounts: &HashSet<PathBuf>,
    ) -> io::Result<Vec<PathBuf>> {
        let mut folders = Vec::new();
        for entry in fs_err::read_dir(folder)? {
            let entry = entry?;
            let path = entry.path();
            let Some(kind) =
                missing_is_fine(entry.file_type())?.filter(|_| !mounts.contains(&path))
            else {
                continue;
            };
            // The kubelet skips dot files, and yet walks the dot folders that exist at its start.
            if kind.is_dir() {
                folders.push(path);
            } else if act::home_of(&path).is_some() && !kind.is_file() && !deprecated {
                self.parked.push(path);
            } else if !(entry.file_name().as_bytes().starts_with(b".")
                || kind.is_file()
                || (kind.is_symlink() && deprecated))
            {
                match examine(&path, kind.is_symlink()) {
                    Ok(Some((identity, alive))) => self.sockets.push(Found {
                        path,
                        identity,
                        alive,
                        is_link: kind.is_symlink(),
                        deprecated,
                    }),
                    Ok(None) => {}
                    Err(error) => {
                        self.errors.push(format!("cannot examine {}: {error}", path.display()))
                    }
                }
            }
        }
        Ok(folders)
    }
}

fn examine(path: &Path, is_link: bool) -> io::Result<Option<(Identity, bool)>> {
    // A link that leads nowhere is no socket, for the kubelet either.
    let Some(socket) = (if is_link { path.canonicalize().ok() } else { Some(path.into()) }) else {
        return Ok(None);
    };
    let Some(file) = missing_is_fine(fs_err::symlink_metadata(&socket))? else { return Ok(None) };
    Ok(match socket::probe(&socket)? {
        State::Absent | State::NotASocket => None,
        state => Some((file.into(), state == State::Live)),
    })
}
