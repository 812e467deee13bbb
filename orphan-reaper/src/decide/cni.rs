//! Which CNI files are leftovers of Kubernetes' own sandboxes.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use super::{SETTLE, remaining};
use crate::look::cni::{CniFile, ID_LENGTH, container_in, is_hex};
use crate::look::runtime::{Activity, Sandboxes};
use crate::look::{Kind, Unreadable};
use crate::verdict::{Change, Plan, Problem, Step, Verdict};

/// What all the files together show about whose each one is.
#[derive(Debug, Default)]
pub struct Owners<'a> {
    our_networks: HashSet<&'a str>,
    other_networks: HashSet<&'a str>,
    other_containers: HashSet<&'a str>,
    /// The containers with a file that could not be read, which may show them to be another tool's.
    in_doubt: HashSet<String>,
    handed_out: HashSet<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Torn,
    /// The runtime does not list its sandbox.
    Stale,
}

impl<'a> Owners<'a> {
    pub fn of(
        files: &'a [CniFile],
        unreadable: &Unreadable,
        listed: Option<&Sandboxes>,
        default: Option<&'a str>,
    ) -> Self {
        let mut owners = Self::default();
        let unread = unreadable.0.iter().filter_map(|(path, _)| container_in(path));
        owners.in_doubt.extend(unread.map(String::from));
        owners.our_networks.extend(default.filter(|name| !is_a_tools_network(name)));
        for file in files {
            let (network, container) = (file.network.as_deref(), file.container.as_deref());
            let is_listed = container.zip(listed).is_some_and(|(id, all)| all.ids.contains(id));
            if is_listed || file.for_a_pod == Some(true) {
                owners.our_networks.extend(network);
            } else if file.for_a_pod == Some(false) {
                owners.other_networks.extend(network);
                owners.other_containers.extend(container);
            }
            if file.kind == Kind::CniResult {
                owners.handed_out.extend(&file.addresses);
            }
        }
        owners
    }

    /// `listed` is `None` unless the kubelet's own runtime has answered.
    pub fn fault(&self, file: &CniFile, listed: Option<&Sandboxes>) -> Option<Fault> {
        let (network, container) = (file.network.as_deref(), file.container.as_deref());
        if container.is_some_and(|id| self.other_containers.contains(id)) {
            return None;
        }
        let is_ours = network.is_none_or(|name| self.our_networks.contains(name));
        if file.torn {
            let is_listed = container.zip(listed).is_some_and(|(id, all)| all.ids.contains(id));
            // Without an ID in its name, a result shows no network either.
            let name = network.or_else(|| file.path.file_name()?.to_str()).unwrap_or_default();
            let is_theirs = is_a_tools_network(name) || self.other_networks.contains(name);
            let surely_ours = is_listed || (is_ours && network.is_some());
            return (surely_ours || !is_theirs).then_some(Fault::Torn);
        }
        // nerdctl's IDs begin with a namespace, and so are not hexadecimal.
        let (id, listed) = container.filter(|id| is_ours && is_hex(id)).zip(listed)?;
        // A lease that was cut short still parses.
        let is_listed = |all: &HashSet<String>| {
            all.contains(id) || id.len() < ID_LENGTH && all.iter().any(|it| it.starts_with(id))
        };
        (!is_listed(&listed.ids) && !self.in_doubt.contains(id)).then_some(Fault::Stale)
    }

    pub fn judge_torn(
        &self,
        root: &Path,
        file: &CniFile,
        activity: &Activity,
        age: Duration,
    ) -> Verdict {
        let harm = match file.kind {
            Kind::CniLease => "wastes its address",
            _ => "keeps its pod from restarting",
        };
        let why = format!("a torn {} {harm}", file.kind.name());
        let is_held = file.addresses.iter().any(|address| self.handed_out.contains(address));
        match remaining(SETTLE, age) {
            _ if *activity == Activity::Off => clear(root, file, why),
            Some(left) => Verdict::Wait(left, why),
            None if is_held => Verdict::Warn(Problem::new(
                "this lease is torn, but a container may still have its address",
                "it goes when that container has gone",
            )),
            None => clear(root, file, why),
        }
    }
}

/// A lease is written before the runtime lists its sandbox, and a slow plugin chain can take
/// minutes. No such chain outlives the runtime that ran it.
pub fn judge_stale(
    root: &Path,
    file: &CniFile,
    predates_runtime: bool,
    left: Option<Duration>,
) -> Verdict {
    let why = format!("the runtime does not list the sandbox of this {}", file.kind.name());
    match left {
        Some(left) if !predates_runtime => Verdict::Wait(left, why),
        _ => clear(root, file, why),
    }
}

fn clear(root: &Path, file: &CniFile, why: String) -> Verdict {
    // host-local creates, fills and releases leases under this lock.
    let lock = (file.kind == Kind::CniLease).then(|| root.join(&file.path).with_file_name("lock"));
    let steps = vec![Step { path: file.path.clone(), change: Change::Unlink(file.stamp) }];
    Verdict::Clear(Plan { base: root.into(), lock, steps, why })
}

/// Podman's and nerdctl's default networks, alone or at the start of a result's name.
fn is_a_tools_network(name: &str) -> bool {
    name.starts_with("podman")
        || name.starts_with("nerdctl")
        || name.split('-').next() == Some("bridge")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;
    use crate::look::cni;

    #[test]
    fn only_what_is_surely_kubernetes_own_is_stale() {
        let [live, dead, podman, unknown, unread] =
            ["a", "b", "c", "d", "e"].map(|digit| digit.repeat(64));
        let result = |network: &str, id: &str, uid: &str| {
            let content = json!({"containerId": id, "networkName": network, "cniArgs": [["K8S_POD_UID", uid]]});
            (format!("results/{network}-{id}-eth0"), content.to_string())
        };
        let lease = |path: &str, id: &str| (format!("networks/{path}"), format!("{id}\r\neth0"));
        let empty = |path: &str| (path.to_owned(), String::new());
        let (stale, torn) = (Some(Fault::Stale), Some(Fault::Torn));
        let cases = [
            (lease("pods/10.0.0.2", &live), None),
            (lease("pods/10.0.0.3", &dead), stale),
            (lease("pods/10.0.0.9", &live[..20]), None),
            (lease("default/10.1.0.2", &dead), stale),
            (result("old-net", &dead, "uid"), stale),
            (lease("old-net/10.2.0.2", &dead), stale),
            ((format!("flannel/{dead}"), "{}".into()), stale),
            ((format!("multus/{dead}"), "[{}]".into()), stale),
            ((format!("multus/{live}"), "[{}]".into()), None),
            (empty(&format!("flannel/{live}")), torn),
            (empty(&format!("results/cni-loopback-{live}-lo")), torn),
            // Podman and nerdctl, also when they have joined the pods' network.
            (result("pods", &podman, ""), None),
            (lease("pods/10.0.0.4", &podman), None),
            (lease("pods/10.0.0.5", &format!("default-{dead}")), None),
            (result("web", &podman, ""), None),
            (empty("networks/web/10.3.0.2"), None),
            (empty("networks/podman/10.88.0.2"), None),
            (empty(&format!("results/bridge-default-{dead}-eth0")), None),
            (lease("nobodys/10.4.0.2", &unknown), None),
            (lease("pods/10.0.0.6", &unread), None),
        ];
        let root = tempfile::tempdir().unwrap();
        for ((path, content), _) in &cases {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), content).unwrap();
        }
        let too_large = root.path().join(result("pods", &unread, "").0);
        fs::File::create(too_large).unwrap().set_len(5 << 20).unwrap();
        let mut unreadable = Unreadable::default();
        let files = cni::files(root.path(), &mut unreadable);
        let listed = Sandboxes { ids: [live].into(), ..Sandboxes::default() };
        let owners = Owners::of(&files, &unreadable, Some(&listed), Some("default"));
        for ((path, _), fault) in cases {
            let file = files.iter().find(|file| file.path == Path::new(&path)).unwrap();
            assert_eq!(owners.fault(file, Some(&listed)), fault, "{path}");
            assert_ne!(owners.fault(file, None), stale, "{path}");
        }
    }
}
