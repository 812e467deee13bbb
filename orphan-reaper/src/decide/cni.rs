//! Decides which CNI files are leftovers of pods. Podman and nerdctl keep theirs in the same folders.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use common::problem::Problem;

use super::remaining;
use crate::code::Code;
use crate::look::cni::{CniFile, ID_LENGTH, container_in, is_hex};
use crate::look::runtime::{Activity, Sandboxes};
use crate::look::{Kind, Unreadable};
use crate::verdict::{Change, Plan, Step, Verdict};

/// CRI-O retries a failed CNI DEL 20 times, over 37 minutes.
const CRI_O_RETRIES: Duration = Duration::from_secs(60 * 60);

/// Which networks and containers belong to pods, and which to other tools, going by all the files.
#[derive(Debug, Default)]
pub struct Owners<'a> {
    pod_networks: HashSet<&'a str>,
    other_networks: HashSet<&'a str>,
    pod_containers: HashSet<&'a str>,
    other_containers: HashSet<&'a str>,
    /// The containers with a torn or unreadable file, which might have shown them to be another tool's.
    uncertain_containers: HashSet<String>,
    assigned_addresses: HashSet<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Torn,
    /// It is torn, in a network that pods share with another tool, and nothing shows whose it is.
    TornUnknownOwner,
    /// The runtime does not list its sandbox.
    Stale,
}

impl<'a> Owners<'a> {
    /// `default` is the network that the runtime is configured to give its pods.
    pub fn of(
        files: &'a [CniFile],
        unreadable: &Unreadable,
        listed: Option<&Sandboxes>,
        default: Option<&'a str>,
    ) -> Self {
        let mut owners = Self::default();
        let unread = unreadable.0.iter().filter_map(|it| container_in(Path::new(&it.object)));
        owners.uncertain_containers.extend(unread.map(String::from));
        owners.pod_networks.extend(default.filter(|name| !is_other_tools_network(name)));
        for file in files {
            let (network, container) = (file.network.as_deref(), file.container.as_deref());
            let is_listed = container.zip(listed).is_some_and(|(id, all)| all.ids.contains(id));
            if is_listed || file.for_a_pod == Some(true) {
                owners.pod_networks.extend(network);
                owners.pod_containers.extend(container);
            } else if file.for_a_pod == Some(false) {
                owners.other_networks.extend(network);
                owners.other_containers.extend(container);
            }
            if file.kind == Kind::CniResult {
                owners.assigned_addresses.extend(&file.addresses);
            }
        }
        for file in files {
            if file.network.as_deref().is_some_and(|name| owners.has_only_pods(name)) {
                owners.pod_containers.extend(file.container.as_deref());
            }
        }
        for file in files {
            if file.torn && !owners.belongs_to_a_pod(file) {
                owners.uncertain_containers.extend(file.container.clone());
            }
        }
        owners
    }

    fn has_only_pods(&self, network: &str) -> bool {
        self.pod_networks.contains(network) && !self.other_networks.contains(network)
    }

    /// A torn file does not say whose it is, so this goes by its name and by the other files.
    fn belongs_to_a_pod(&self, file: &CniFile) -> bool {
        match (file.kind, file.container.as_deref()) {
            (Kind::FlannelFile | Kind::MultusFile, _) => true,
            (Kind::CniLease, _) => file.network.as_deref().is_some_and(|it| self.has_only_pods(it)),
            (_, container) => container.is_some_and(|id| self.pod_containers.contains(id)),
        }
    }

    /// `listed` is `None` unless the kubelet's own runtime has answered.
    pub fn fault(&self, file: &CniFile, listed: Option<&Sandboxes>) -> Option<Fault> {
        let (network, container) = (file.network.as_deref(), file.container.as_deref());
        if container.is_some_and(|id| self.other_containers.contains(id)) {
            return None;
        }
        let is_ours = network.is_none_or(|name| self.pod_networks.contains(name));
        if file.torn && self.belongs_to_a_pod(file) {
            return Some(Fault::Torn);
        } else if file.torn {
            return (is_ours && network.is_some()).then_some(Fault::TornUnknownOwner);
        }
        // nerdctl's IDs begin with a namespace, and so are not hexadecimal.
        let (id, listed) = container.filter(|id| is_ours && is_hex(id)).zip(listed)?;
        // A lease that was cut short still parses.
        let is_listed = |all: &HashSet<String>| {
            all.contains(id) || id.len() < ID_LENGTH && all.iter().any(|it| it.starts_with(id))
        };
        (!is_listed(&listed.ids) && !self.uncertain_containers.contains(id)).then_some(Fault::Stale)
    }

    pub fn judge_torn(&self, root: &Path, file: &CniFile, activity: &Activity) -> Verdict {
        let harm = match file.kind {
            Kind::CniLease => "wastes its address",
            _ => "keeps its pod from restarting",
        };
        let is_held = file.addresses.iter().any(|it| self.assigned_addresses.contains(it));
        if is_held && *activity != Activity::Off {
            let path = root.join(&file.path).display().to_string();
            let message = format!("The lease {path} is torn, and its address may be in use.");
            let remedy = "Do nothing. It is removed when its container has gone.";
            return Verdict::Report(Problem::warning(Code::TornCniFile, path, message, remedy));
        }
        clear(Code::TornCniFile, root, file, format!("a torn {} {harm}", file.kind.name()))
    }
}

pub fn torn_of_unknown_owner(path: &Path) -> Verdict {
    let path = path.display();
    let message = format!("{path} is torn. It stays because it may be Podman's or nerdctl's.");
    let remedy = "Remove it by hand while none of their containers runs.";
    Verdict::Report(Problem::warning(Code::TornCniFile, path, message, remedy))
}

/// `age` is how long the file has had no sandbox.
pub fn judge_stale(
    root: &Path,
    file: &CniFile,
    runtime: &Sandboxes,
    predates_runtime: bool,
    age: Duration,
    grace: Duration,
) -> Verdict {
    let why = format!("the runtime does not list the sandbox of this {}", file.kind.name());
    // CRI-O drops a sandbox from its list first, and then runs CNI DEL until the network plugin
    // is up. DEL needs these files to undo what is not on this disk, such as a cluster-wide lease.
    let retried_for = if predates_runtime { runtime.uptime } else { age };
    if runtime.is_cri_o && retried_for < CRI_O_RETRIES {
        return Verdict::Keep(format!("{why}, but CRI-O may still need it for a CNI DEL"));
    }
    // A lease is written before the runtime lists its sandbox, and a slow plugin chain can take
    // minutes. No such chain outlives the runtime that ran it.
    match remaining(grace, age) {
        Some(left) if !predates_runtime => Verdict::Wait(left, why),
        _ => clear(Code::StaleCniFile, root, file, why),
    }
}

fn clear(code: Code, root: &Path, file: &CniFile, why: String) -> Verdict {
    // host-local creates, fills and releases leases under this lock.
    let lock = (file.kind == Kind::CniLease).then(|| root.join(&file.path).with_file_name("lock"));
    let steps = vec![Step::new(&file.path, Change::Unlink(file.stamp))];
    Verdict::Clear(Plan { lock, ..Plan::new(code, root, steps, why) })
}

/// Podman's and nerdctl's default networks.
fn is_other_tools_network(name: &str) -> bool {
    name.starts_with("podman") || name.starts_with("nerdctl") || name == "bridge"
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;
    use crate::decide::settle;
    use crate::look::cni;

    #[test]
    fn only_a_file_that_surely_belongs_to_a_pod_is_stale_or_torn() {
        let [live, dead, podman, unknown, unread, unsure, cut] =
            ["a", "b", "c", "d", "e", "f", "0"].map(|digit| digit.repeat(64));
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
            (empty("networks/default/10.1.0.3"), torn),
            (empty(&format!("results/default-{cut}-eth0")), torn),
            (empty(&format!("results/cni-loopback-{cut}-lo")), torn),
            // Podman and nerdctl, also when they have joined the pods' network.
            (result("pods", &podman, ""), None),
            (lease("pods/10.0.0.4", &podman), None),
            (lease("pods/10.0.0.5", &format!("default-{dead}")), None),
            (result("web", &podman, ""), None),
            (empty("networks/web/10.3.0.2"), None),
            (empty("networks/podman/10.88.0.2"), None),
            (empty(&format!("results/bridge-default-{unknown}-eth0")), None),
            (empty("networks/nobodys/10.4.0.3"), None),
            (empty(&format!("results/nobodys-{unknown}-eth0")), None),
            (empty("results/default-1-eth0"), None),
            (empty("networks/pods/10.0.0.7"), Some(Fault::TornUnknownOwner)),
            (empty(&format!("results/pods-{unsure}-eth0")), Some(Fault::TornUnknownOwner)),
            (lease("pods/10.0.0.8", &unsure), None),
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

    const MINUTE: Duration = Duration::from_secs(60);

    fn lease() -> CniFile {
        CniFile {
            kind: Kind::CniLease,
            path: "networks/pods/10.0.0.2".into(),
            stamp: crate::disk::FileStamp::example(),
            torn: true,
            network: None,
            container: None,
            for_a_pod: None,
            addresses: vec![[10, 0, 0, 2].into()],
        }
    }

    #[test]
    fn a_stale_file_outlasts_a_slow_add_and_cri_os_retries_of_del() {
        let goes = |is_cri_o, uptime: u32, predates, age: u32| {
            let runtime = Sandboxes { is_cri_o, uptime: MINUTE * uptime, ..Sandboxes::default() };
            let (root, grace) = (Path::new("cni"), MINUTE * 10);
            let verdict = judge_stale(root, &lease(), &runtime, predates, MINUTE * age, grace);
            matches!(verdict, Verdict::Clear(_))
        };
        assert!(goes(false, 0, true, 0));
        assert!(!goes(false, 99, false, 9) && goes(false, 99, false, 10));
        assert!(!goes(true, 59, true, 59) && goes(true, 60, true, 0));
        assert!(!goes(true, 999, false, 59) && goes(true, 999, false, 60));
    }

    #[test]
    fn a_torn_lease_stays_while_it_may_be_written_or_its_address_is_in_use() {
        let judge = |owners: &Owners<'_>, activity, age| {
            settle(owners.judge_torn(Path::new("cni"), &lease(), &activity), &activity, age)
        };
        let free = Owners::default();
        let held = Owners {
            assigned_addresses: lease().addresses.into_iter().collect(),
            ..Owners::default()
        };
        assert!(matches!(judge(&free, Activity::Idle, Duration::ZERO), Verdict::Wait(..)));
        assert!(matches!(judge(&free, Activity::Idle, MINUTE), Verdict::Clear(_)));
        assert!(matches!(judge(&held, Activity::Idle, MINUTE), Verdict::Report(_)));
        assert!(matches!(judge(&held, Activity::Off, Duration::ZERO), Verdict::Clear(_)));
    }
}
