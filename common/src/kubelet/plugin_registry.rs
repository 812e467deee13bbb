//! Finds the plugins' registration sockets, by the same rules as the kubelet.

use std::collections::HashSet;
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Kubelet;
use crate::disk::durable::{self, missing_is_fine};
use crate::disk::folder_watch::FolderWatch;
use crate::disk::mountinfo;
use crate::grpc::socket::{self, State};

/// Drivers keep volumes below their sockets in `plugins/`, and those can be huge.
const DEPRECATED_MAX_DEPTH: usize = 2;

/// Tells a socket from a later one at the same path. A rename does not change it.
///
/// plugin-watcher stores it, so the field names must not change.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct SocketId {
    /// The mtime. It comes first, so that IDs sort by age.
    made: (i64, i64),
    inode: u64,
}

impl From<Metadata> for SocketId {
    fn from(file: Metadata) -> Self {
        Self { made: (file.mtime(), file.mtime_nsec()), inode: file.ino() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct PluginSocket {
    pub path: PathBuf,
    pub id: SocketId,
    /// Whether a process has it open.
    pub is_live: bool,
    /// Whether `path` is a symbolic link to the socket.
    pub is_link: bool,
    /// Whether it is under `plugins/`, where no kubelet has looked since 1.16.
    pub is_deprecated: bool,
}

#[derive(Debug, Default)]
pub struct Scan {
    /// In the order of their paths, with the deprecated ones last.
    pub sockets: Vec<PluginSocket>,
    /// The sockets and links in the registry that the kubelet skips, as their names start with a dot.
    pub hidden: Vec<PathBuf>,
    /// The paths that could not be examined.
    pub errors: Vec<(PathBuf, io::Error)>,
}

/// Scans `plugins_registry`. If that folder is missing, the result is empty.
pub fn scan(kubelet: &Kubelet) -> io::Result<Scan> {
    Scanner::run(&[(kubelet.plugins_registry(), false)], None)
}

/// Scans `plugins_registry` and the deprecated `plugins/`.
///
/// Each folder is added to `watch` before it is read, so that no change is lost in between.
pub fn scan_all(kubelet: &Kubelet, mut watch: Option<&mut FolderWatch>) -> io::Result<Scan> {
    if let Some(watch) = &mut watch {
        // The first shows that a kubelet has started, and the second that a folder was replaced.
        watch.add(durable::parent(&kubelet.pod_resources_socket()));
        watch.add(kubelet.root());
    }
    let folders = [(kubelet.plugins_registry(), false), (kubelet.root().join("plugins"), true)];
    Scanner::run(&folders, watch)
}

struct Scanner<'a> {
    watch: Option<&'a mut FolderWatch>,
    mount_points: HashSet<PathBuf>,
    scan: Scan,
}

impl<'a> Scanner<'a> {
    /// Each of `folders` comes with whether it is the deprecated one.
    fn run(folders: &[(PathBuf, bool)], watch: Option<&'a mut FolderWatch>) -> io::Result<Scan> {
        let mount_points = mountinfo::read()?.into_iter().map(|mount| mount.point).collect();
        let mut scanner = Self { watch, mount_points, scan: Scan::default() };
        for (folder, is_deprecated) in folders {
            scanner.watch(folder);
            // The mount table has real paths, and the kubelet's root may be a link.
            if let Some(folder) = missing_is_fine(fs_err::canonicalize(folder))? {
                scanner.read_tree(&folder, *is_deprecated)?;
            }
        }
        scanner.scan.sockets.sort_by_cached_key(|it| (it.is_deprecated, it.path.clone()));
        Ok(scanner.scan)
    }

    fn watch(&mut self, folder: &Path) {
        self.watch.iter_mut().for_each(|watch| watch.add(folder));
    }

    fn read_tree(&mut self, top: &Path, is_deprecated: bool) -> io::Result<()> {
        let kubelets_own = top.join("kubernetes.io");
        let is_wanted = |folder: &PathBuf| !is_deprecated || *folder != kubelets_own;
        let mut folders = vec![(top.to_owned(), 0)];
        while let Some((folder, depth)) = folders.pop() {
            let is_deepest = is_deprecated && depth == DEPRECATED_MAX_DEPTH;
            if !is_deepest {
                self.watch(&folder);
            }
            match self.read_folder(&folder, is_deprecated) {
                Ok(_) if is_deepest => {}
                Ok(inner) => {
                    folders.extend(inner.into_iter().filter(is_wanted).map(|it| (it, depth + 1)))
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) if depth == 0 && !is_deprecated => return Err(error),
                Err(error) => self.scan.errors.push((folder, error)),
            }
        }
        Ok(())
    }

    /// Records the folder's sockets, and returns its subfolders.
    fn read_folder(&mut self, folder: &Path, is_deprecated: bool) -> io::Result<Vec<PathBuf>> {
        let mut folders = Vec::new();
        for entry in fs_err::read_dir(folder)? {
            let entry = entry?;
            let path = entry.path();
            let Some(kind) = missing_is_fine(entry.file_type())? else { continue };
            if kind.is_file() || self.mount_points.contains(&path) {
                continue;
            }
            // The kubelet skips dot files, but it does walk the dot folders that exist at its start.
            if kind.is_dir() {
                folders.push(path);
            } else if entry.file_name().as_bytes().starts_with(b".") {
                self.scan.hidden.extend((!is_deprecated).then_some(path));
            } else if !(kind.is_symlink() && is_deprecated) {
                match examine(&path, kind.is_symlink(), is_deprecated) {
                    Ok(socket) => self.scan.sockets.extend(socket),
                    Err(error) => self.scan.errors.push((path, error)),
                }
            }
        }
        Ok(folders)
    }
}

/// Returns `None` if `path` does not lead to a socket.
fn examine(path: &Path, is_link: bool, is_deprecated: bool) -> io::Result<Option<PluginSocket>> {
    let target = if is_link { path.canonicalize().ok() } else { Some(path.into()) };
    let Some(target) = target else { return Ok(None) };
    let Some(file) = missing_is_fine(fs_err::symlink_metadata(&target))? else { return Ok(None) };
    let is_live = match socket::probe(&target)? {
        State::Absent | State::NotASocket => return Ok(None),
        state => state == State::Live,
    };
    Ok(Some(PluginSocket { path: path.into(), id: file.into(), is_live, is_link, is_deprecated }))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_scan_finds_the_sockets_that_a_kubelet_would() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        let _listeners = [
            "plugins_registry/.a/b/c/deep",
            "plugins_registry/.hidden",
            "plugins/a/b/old",
            "plugins/a/b/c/too-deep",
            "plugins/kubernetes.io/in-a-volume",
        ]
        .map(|path| {
            fs_err::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            UnixListener::bind(root.join(path)).unwrap()
        });
        fs_err::write(root.join("plugins_registry/file"), "").unwrap();
        let names = |scan: &Scan| -> Vec<_> {
            scan.sockets.iter().map(|it| it.path.file_name().unwrap().to_owned()).collect()
        };

        let registry = scan(&Kubelet::at(&root)).unwrap();
        assert_eq!(names(&registry), ["deep"]);
        assert_eq!(registry.hidden, [root.join("plugins_registry/.hidden")]);
        assert_eq!(names(&scan_all(&Kubelet::at(&root), None).unwrap()), ["deep", "old"]);
    }
}
