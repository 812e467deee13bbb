//! Reads the runtime's network configuration, which is usually in `/etc/cni/net.d`.
//!
//! containerd takes the first file by name, and has no network if that one is damaged. CRI-O takes
//! the first that it can use.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use common::disk::small_file;
use rustix::fs::FileType;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::formats;
use crate::disk::{self, FileInfo};

const SIZE_LIMIT: u64 = 1 << 20;

/// The start of the folder, in the runtime's order.
#[derive(Debug, Default)]
pub struct ConfigFolder {
    /// The torn files that come before all others.
    pub torn: Vec<FileInfo>,
    /// The next file, if it is a usable configuration.
    pub good: Option<GoodConfig>,
}

#[derive(Debug)]
pub struct GoodConfig {
    pub name: PathBuf,
    pub content: String,
    /// It is one that a runtime or another tool installs by default, and so is unlikely to be the cluster's.
    pub is_stock: bool,
}

#[derive(Deserialize)]
struct Configuration {
    name: String,
    #[serde(rename = "nerdctlID")]
    nerdctl_id: Option<IgnoredAny>,
    /// A `.conflist` has `plugins`, and the other files are one plugin with a `type`.
    plugins: Option<Vec<Plugin>>,
    r#type: Option<String>,
}

#[derive(Deserialize)]
struct Plugin {
    r#type: Option<String>,
    bridge: Option<String>,
}

impl Configuration {
    fn is_other_tools(&self) -> bool {
        let mut bridges = self.plugins.iter().flatten().filter_map(|it| it.bridge.as_ref());
        self.nerdctl_id.is_some() || bridges.any(|bridge| bridge.starts_with("cni-podman"))
    }
}

/// Podman's and nerdctl's default networks.
pub fn is_other_tools_network(name: &str) -> bool {
    name.starts_with("podman") || name.starts_with("nerdctl") || name == "bridge"
}

/// The network that the runtime gives its pods: the first in `folder`, by file name.
/// `None` if Podman or nerdctl made that one, as the runtime may then read another folder.
pub fn default_network(folder: &Path) -> Option<String> {
    let content = small_file::read(&folder.join(names(folder).first()?), SIZE_LIMIT).ok()?;
    let first: Configuration = serde_json::from_slice(&content).ok()?;
    (!first.is_other_tools()).then_some(first.name)
}

/// A link or an unreadable file is never taken for torn, and ends the list.
pub fn read(folder: &Path) -> ConfigFolder {
    let mut found = ConfigFolder::default();
    let Ok(Some(opened)) = disk::open_root(folder) else { return found };
    for name in names(folder) {
        // This is taken before the content is read, so that a write in between shows as a change.
        let entry = disk::examine(opened.as_fd(), &name);
        let Ok(content) = small_file::read(&folder.join(&name), SIZE_LIMIT) else { break };
        match entry {
            Ok((FileType::RegularFile, stamp)) if formats::is_cut_short(&content) => {
                let blank = content.iter().all(|&byte| byte == 0);
                found.torn.push(FileInfo { path: name, stamp, blank });
            }
            _ => {
                found.good = good_config(name, content);
                break;
            }
        }
    }
    found
}

fn good_config(name: PathBuf, content: Vec<u8>) -> Option<GoodConfig> {
    let content = String::from_utf8(content).ok()?;
    let config: Configuration = serde_json::from_str(&content).ok()?;
    let first_plugin = if name.extension()? == "conflist" {
        config.plugins.as_ref()?.first()?.r#type.as_ref()?
    } else {
        config.r#type.as_ref()?
    };
    let is_stock = config.is_other_tools()
        || is_other_tools_network(&config.name)
        || matches!(config.name.as_str(), "crio" | "containerd-net")
        || first_plugin == "loopback";
    Some(GoodConfig { name, content, is_stock })
}

/// The files that a runtime considers, sorted.
fn names(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let files = entries.filter(|entry| !entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let mut names: Vec<PathBuf> = files.map(|entry| entry.file_name().into()).collect();
    names.retain(|name| {
        matches!(name.extension().and_then(OsStr::to_str), Some("conf" | "conflist" | "json"))
    });
    names.sort();
    names
}

/// A process that has the file at `path` open. A network plugin's pod sees it under another folder.
pub fn opened_by(path: &Path) -> Option<u32> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let (name, wanted) = (path.file_name()?, identity(path)?);
    let entries = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten();
    // The name is compared first, because examining a file on a dead mount would hang.
    let is_it = |fd: PathBuf| {
        fd.read_link().is_ok_and(|file| file.ends_with(name)) && identity(&fd) == Some(wanted)
    };
    entries("/proc".into()).find_map(|process| {
        let id = process.file_name().to_str()?.parse().ok()?;
        entries(process.path().join("fd")).any(|fd| is_it(fd.path())).then_some(id)
    })
}

#[cfg(test)]
mod tests {
    use common::testing::check_size_limit;

    use super::*;

    #[test]
    fn a_configuration_may_have_1_mib_and_another_tools_names_no_network() {
        let folder = tempfile::tempdir().unwrap();
        let (path, read) = (folder.path().join("10.conflist"), || default_network(folder.path()));
        check_size_limit(&path, br#"{"name":"pods"}"#, 1 << 20, || read().ok_or(())).unwrap();
        std::fs::write(&path, r#"{"name":"web","nerdctlID":"1"}"#).unwrap();
        assert_eq!(read(), None);
        std::fs::write(&path, r#"{"name":"web","plugins":[{"bridge":"cni-podman1"}]}"#).unwrap();
        assert_eq!(read(), None);
    }

    #[test]
    fn a_good_file_names_a_plugin_in_the_form_of_its_extension() {
        let is_stock =
            |name: &str, json: &str| Some(good_config(name.into(), json.into())?.is_stock);
        let (single, list) =
            (r#"{"name":"a","type":"multus"}"#, r#"{"name":"a","plugins":[{"type":"calico"}]}"#);
        assert_eq!([is_stock("a.conf", single), is_stock("a.conflist", list)], [Some(false); 2]);
        assert_eq!([is_stock("a.conflist", single), is_stock("a.json", list)], [None; 2]);
        assert_eq!(is_stock("a.conflist", r#"{"name":"a","plugins":[]}"#), None);
        for stock in [
            r#"{"name":"lo","type":"loopback"}"#,
            r#"{"name":"podman","type":"bridge"}"#,
            r#"{"name":"crio","type":"bridge"}"#,
            r#"{"name":"web","type":"bridge","nerdctlID":"1"}"#,
        ] {
            assert_eq!(is_stock("a.conf", stock), Some(true), "{stock}");
        }
    }
}
