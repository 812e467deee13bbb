//! Reads the files that CNI keeps for each container, whether or not that belongs to a pod.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use common::disk::small_file;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Kind, Unreadable, formats};
use crate::disk::{self, FileStamp};

/// The length of a sandbox's ID, in containerd and CRI-O.
pub const ID_LENGTH: usize = 64;
const CONFIGURATION_LIMIT: u64 = 1 << 20;

#[derive(Debug)]
pub struct CniFile {
    pub kind: Kind,
    /// Relative to the CNI root.
    pub path: PathBuf,
    pub stamp: FileStamp,
    pub torn: bool,
    pub network: Option<String>,
    pub container: Option<String>,
    /// Whether a kubelet asked for it, if the file tells.
    pub for_a_pod: Option<bool>,
    /// The address that a lease reserves, or those that a result hands out.
    pub addresses: Vec<IpAddr>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CachedResult {
    container_id: Option<String>,
    network_name: Option<String>,
    cni_args: Option<Vec<(String, String)>>,
    result: Option<Addresses>,
}

#[derive(Deserialize)]
struct Addresses {
    ips: Option<Vec<Address>>,
}

#[derive(Deserialize)]
struct Address {
    address: String,
}

#[derive(Deserialize)]
struct Configuration {
    name: String,
    #[serde(rename = "nerdctlID")]
    nerdctl_id: Option<IgnoredAny>,
    plugins: Option<Vec<PluginConfiguration>>,
}

#[derive(Deserialize)]
struct PluginConfiguration {
    bridge: Option<String>,
}

/// Leases come first, so that they are removed before the results that show whose they are.
pub fn files(root: &Path, unreadable: &mut Unreadable) -> Vec<CniFile> {
    let Some(opened) = unreadable.check(disk::open_root(root), root) else {
        return Vec::new();
    };
    let (opened, leases) = (opened.as_fd(), Path::new("networks"));
    let networks = unreadable.check(disk::names(opened, leases), &root.join(leases));
    let networks = networks.into_iter().map(|network| (Kind::CniLease, leases.join(network)));
    let others = [
        (Kind::FlannelFile, "flannel"),
        (Kind::MultusFile, "multus"),
        (Kind::CniResult, "multus/results"),
        (Kind::CniResult, "results"),
    ];
    let mut files = Vec::new();
    for (kind, folder) in networks.chain(others.map(|(kind, folder)| (kind, folder.into()))) {
        for name in unreadable.check(disk::names(opened, &folder), &root.join(&folder)) {
            let path = folder.join(name);
            files.extend(unreadable.check(read(opened, kind, &path), &root.join(&path)));
        }
    }
    files
}

fn read(root: BorrowedFd<'_>, kind: Kind, path: &Path) -> std::io::Result<Option<CniFile>> {
    let name = path.file_name().and_then(OsStr::to_str).unwrap_or(".");
    let address = name.parse::<IpAddr>().ok();
    let id = container_in(path);
    // These folders also hold locks, counters and configuration.
    let is_of_a_container = match kind {
        Kind::CniLease => address.is_some(),
        Kind::CniResult => !name.starts_with('.'),
        _ => id.is_some_and(|id| name.starts_with(id)),
    };
    if !is_of_a_container {
        return Ok(None);
    }
    let Some((info, content)) = disk::read(root, path)? else { return Ok(None) };
    let mut file = CniFile {
        kind,
        path: info.path,
        stamp: info.stamp,
        torn: false,
        network: None,
        container: id.map(String::from),
        for_a_pod: None,
        addresses: address.into_iter().collect(),
    };
    match kind {
        Kind::CniLease => {
            let network = path.parent().and_then(Path::file_name);
            file.network = network.map(|name| name.to_string_lossy().into());
            file.container = formats::lease_holder(&content).map(String::from);
            file.torn = file.container.is_none();
        }
        Kind::CniResult => {
            // The name is NETWORK-CONTAINER-INTERFACE, and each part may hold a dash.
            let network = id.and_then(|id| name.split_once(id)?.0.strip_suffix('-'));
            file.network = network.map(String::from);
            match serde_json::from_slice(&content) {
                Ok(cached) if content.trim_ascii_start().starts_with(b"{") => file.add(cached),
                _ => file.torn = !formats::is_json_object(&content),
            }
        }
        _ => file.torn = !formats::is_json_array_or_object(&content),
    }
    Ok(Some(file))
}

impl CniFile {
    fn add(&mut self, cached: CachedResult) {
        self.container = cached.container_id.or(self.container.take());
        self.network = cached.network_name.or(self.network.take());
        // Podman passes the other K8S_ arguments too.
        let is_uid = |(key, value): &(String, String)| key == "K8S_POD_UID" && !value.is_empty();
        self.for_a_pod = cached.cni_args.map(|arguments| arguments.iter().any(is_uid));
        let addresses = cached.result.and_then(|result| result.ips).unwrap_or_default();
        self.addresses =
            addresses.iter().filter_map(|ip| ip.address.split('/').next()?.parse().ok()).collect();
    }
}

/// The container ID in a file's name.
pub fn container_in(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()?.split('-').find(|part| part.len() == ID_LENGTH && is_hex(part))
}

pub fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The network that the runtime gives its pods: the first in `folder`, by file name.
/// `None` if Podman or nerdctl made that one, as the runtime may then read another folder.
pub fn default_network(folder: &Path) -> Option<String> {
    let is_configuration = |path: &PathBuf| {
        matches!(path.extension().and_then(OsStr::to_str), Some("conf" | "conflist" | "json"))
    };
    let paths = std::fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
    let first = paths.filter(is_configuration).min()?;
    let content = small_file::read(&first, CONFIGURATION_LIMIT).ok()?;
    let Configuration { name, nerdctl_id, plugins } = serde_json::from_slice(&content).ok()?;
    let mut bridges = plugins.into_iter().flatten().filter_map(|plugin| plugin.bridge);
    let is_podmans = bridges.any(|bridge| bridge.starts_with("cni-podman"));
    (nerdctl_id.is_none() && !is_podmans).then_some(name)
}

#[cfg(test)]
mod tests {
    use common::testing::{check_size_limit, damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_damaged_result_is_torn_only_if_it_is_no_json_object() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("results")).unwrap();
        let whole =
            br#"{"cniArgs":[["K8S_POD_UID","u"]],"result":{"ips":[{"address":"10.0.0.2/24"}]}}"#;
        let read = |content: &[u8]| {
            std::fs::write(root.path().join("results/net-1-eth0"), content).unwrap();
            files(root.path(), &mut Unreadable::default()).remove(0)
        };
        assert_eq!(read(whole).addresses, [IpAddr::from([10, 0, 0, 2])]);
        proptest!(seeded(), |(content in damaged(whole))| {
            let parsed = serde_json::from_str::<serde_json::Value>(&String::from_utf8_lossy(&content));
            prop_assert_eq!(read(&content).torn, !parsed.is_ok_and(|it| it.is_object() || it.is_null()));
        });
    }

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
}
