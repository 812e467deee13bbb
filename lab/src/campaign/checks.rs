//! The crash test's checks. They compare the state of the node with what the workloads should
//! have.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::state::{State, app, name, text};

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    /// The fault could be injected, and the node could be inspected.
    Round,
    /// Every pod that should run is Ready in this boot.
    Ready,
    /// No pod without a controller has failed. Nothing would replace it.
    Survival,
    /// The labelled pod has been restarted, and no rejected one is left.
    Restarts,
    /// No pod was deleted without cause.
    Deletions,
    /// Each enabled unit runs, and no daemon has exited unexpectedly.
    Daemons,
    /// The other vendor's plugins have registered in this boot.
    Plugins,
    /// Each acknowledged write, row and API object is still there.
    Writes,
    /// Each pod's files are those of its image.
    Images,
    /// Once all other checks pass, each daemon's `status` exits 0.
    Alarms,
    /// If a pod stays down, `relight status` exits 3 and names a cause.
    Status,
    /// The snapshot that was asked for is ready, and restores with every row from before it.
    Snapshots,
    /// Each volume has the size that its claim requests.
    Growth,
    /// The pods, claims and PVs that were deleted have gone.
    Objects,
    /// No mount is left over or duplicated.
    Mounts,
    /// No loop device is left over or duplicated.
    Loops,
    /// No plugin socket is dead.
    Sockets,
    /// Each pod has its IP address reserved, and no other address is.
    Leases,
    /// Each pod has its folder in the kubelet's root, and there is no other folder.
    PodFolders,
    /// The pool holds only the claims' volumes, deleted ones and the snapshot, and each image has all its space allocated.
    Pool,
}

/// Which checks have to hold for a round to pass. The others are only reported.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Standard {
    Full,
    /// Nothing on a stock node clears leftovers, and they do no harm for a long time. Nor does anything
    /// restart the test's CSI plugin when the kubelet refuses it, as a real one's pod would.
    Stock,
    /// A disk that lies can undo any write, so this leaves out the checks of what is stored.
    LyingDisk,
}

impl Standard {
    pub fn requires(self, check: Check) -> bool {
        use Check::{
            Daemons, Deletions, Leases, Loops, Mounts, Objects, Plugins, PodFolders, Ready, Round,
            Sockets, Status, Survival,
        };
        match self {
            Self::Full => true,
            Self::Stock => {
                !matches!(check, Objects | Mounts | Loops | Sockets | Leases | PodFolders | Plugins)
            }
            Self::LyingDisk => {
                matches!(check, Round | Ready | Survival | Status | Daemons | Deletions)
            }
        }
    }
}

/// The checks that fail, each with the objects or reasons that it fails for.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Findings(pub BTreeMap<Check, Vec<String>>);

impl Findings {
    /// The findings of a round in which the harness itself met an error.
    pub fn from_error(error: anyhow::Error) -> Self {
        Self([(Check::Round, vec![format!("{error:#}")])].into())
    }

    pub fn add(&mut self, check: Check, failures: impl IntoIterator<Item = impl ToString>) {
        for failure in failures {
            self.0.entry(check).or_default().push(failure.to_string());
        }
    }

    /// Adds the error, if there is one.
    pub fn add_error(&mut self, check: Check, result: anyhow::Result<()>) {
        self.add(check, result.err().map(|error| format!("{error:#}")));
    }

    /// Whether a pod is down, or may be.
    pub fn is_down(&self) -> bool {
        self.has(Check::Round) || self.has(Check::Ready)
    }

    pub fn has(&self, check: Check) -> bool {
        self.0.contains_key(&check)
    }
}

/// What should be on the node after a round.
pub struct Expected<'a> {
    pub apps: Vec<&'a str>,
    /// The claims' names, with their sizes in MiB.
    pub claims: &'a BTreeMap<String, u64>,
    pub snapshot: Option<&'a str>,
    /// The pods that should be restarted, as they were before the boot. `None` without Relight.
    pub restarts: Option<&'a [Value]>,
}

pub fn check_all(state: &State, expected: &Expected<'_>) -> Findings {
    let mut found = Findings::default();
    let (control_plane, others): (Vec<_>, Vec<_>) =
        state.all("Pod").partition(|pod| pod["metadata"]["namespace"] == "kube-system");
    let unready = control_plane.iter().filter(|pod| !state.is_ready(pod));
    found.add(Check::Ready, unready.map(|pod| name(pod)));
    let (pods, unexpected): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|pod| expected.apps.contains(&app(name(pod))));
    found.add(Check::Objects, unexpected.into_iter().map(name));
    found.add(Check::Daemons, &state.node.stopped);
    check_pods(state, expected, &pods, &mut found);
    let volumes = check_volumes(state, expected, &mut found);
    check_leaks(state, &pods, &control_plane, &volumes, &mut found);
    found
}

fn check_pods(state: &State, expected: &Expected<'_>, pods: &[&Value], found: &mut Findings) {
    let has_failed = |pod: &Value| pod["status"]["phase"] == "Failed";
    let unready = expected
        .apps
        .iter()
        .filter(|it| !pods.iter().any(|pod| app(name(pod)) == **it && state.is_ready(pod)));
    found.add(Check::Ready, unready);
    let lost =
        pods.iter().filter(|pod| has_failed(pod) && pod["metadata"]["ownerReferences"].is_null());
    found.add(Check::Survival, lost.map(|pod| name(pod)));
    let extra = pods.iter().filter(|pod| !has_failed(pod) && !state.is_ready(pod));
    found.add(Check::Objects, extra.map(|pod| name(pod)));
    if let Some(to_restart) = expected.restarts {
        // The boot starts its container once, and the restart in place a second time.
        let starts = |pod: &Value| pod["status"]["containerStatuses"][0]["restartCount"].as_u64();
        let awaits_restart = |pod: &Value| {
            let before =
                to_restart.iter().find(|it| it["metadata"]["uid"] == pod["metadata"]["uid"]);
            before.is_some_and(|before| starts(pod) < starts(before).map(|count| count + 2))
        };
        let left = pods.iter().filter(|pod| has_failed(pod) || awaits_restart(pod));
        found.add(Check::Restarts, left.map(|pod| name(pod)));
    }
}

/// Returns the volumes that ought to exist, with their sizes in bytes.
fn check_volumes<'a>(
    state: &'a State,
    expected: &Expected<'_>,
    found: &mut Findings,
) -> BTreeMap<&'a str, u64> {
    let mut volumes = BTreeMap::new();
    for claim in state.all("PersistentVolumeClaim") {
        let Some(mebibytes) = expected.claims.get(name(claim)) else {
            found.add(Check::Objects, [format!("the claim {}", name(claim))]);
            continue;
        };
        volumes.insert(text(&claim["spec"]["volumeName"]), mebibytes << 20);
        let has = &claim["status"]["capacity"]["storage"];
        if has.is_string() && *has != claim["spec"]["resources"]["requests"]["storage"] {
            found.add(Check::Growth, [format!("{} has {has}", name(claim))]);
        }
    }
    let pvs = state.all("PersistentVolume").map(name);
    found.add(Check::Objects, pvs.filter(|pv| !volumes.contains_key(pv)));

    let (wanted, others): (Vec<_>, Vec<_>) =
        state.all("VolumeSnapshotContent").partition(|it| Some(name(it)) == expected.snapshot);
    found.add(Check::Objects, others.into_iter().map(name));
    let status = wanted.first().map_or(&Value::Null, |content| &content["status"]);
    let unready = expected.snapshot.filter(|_| status["readyToUse"] != true);
    found.add(Check::Snapshots, unready.map(|name| format!("{name} is not ready: {status}")));

    let belongs = |entry: &str| match entry.split('/').collect::<Vec<_>>()[..] {
        ["live", id] | ["live", id, "volume.json" | "image" | "data"] => volumes.contains_key(id),
        ["deleted", id] => !volumes.contains_key(id),
        ["snapshots", id] => status["snapshotHandle"] == id,
        _ => false,
    };
    found.add(Check::Pool, state.node.pool.iter().filter(|entry| !belongs(entry)));
    for (id, (length, space)) in &state.node.images {
        // The space may exceed the length a little, as it includes the filesystem's map of the
        // image's blocks.
        let fits = |size: &u64| length == size && (*size..size + (1 << 20)).contains(space);
        if volumes.get(id.as_str()).is_some_and(|size| !fits(size)) {
            found.add(Check::Pool, [format!("{id} is {length} bytes long, and takes {space}")]);
        }
    }
    volumes
}

fn check_leaks(
    state: &State,
    pods: &[&Value],
    static_pods: &[&Value],
    volumes: &BTreeMap<&str, u64>,
    found: &mut Findings,
) {
    let node = &state.node;
    // A static pod's folder is named after its config hash. The lab's static pods use the host's
    // network, so they have no address.
    let hashes =
        static_pods.iter().map(|pod| &pod["metadata"]["annotations"]["kubernetes.io/config.hash"]);
    let folders: Vec<_> = pods
        .iter()
        .map(|pod| &pod["metadata"]["uid"])
        .chain(hashes)
        .filter_map(Value::as_str)
        .collect();
    let belongs_to_pod = |path: &str| folders.iter().any(|folder| path.contains(folder));
    let belongs_to_task = |path: &str| node.tasks.iter().any(|task| path.contains(task));
    // A sandbox that dies by itself keeps this mount until the kubelet removes it.
    let is_shm_of_sandbox =
        |path: &str| node.containers.iter().any(|id| path.ends_with(&format!("/{id}/shm")));
    let mut seen = BTreeSet::new();

    let mounts = node.mounts.iter().filter(|path| {
        let is_stray = (path.starts_with("/var/lib/") && !belongs_to_pod(path))
            || (path.starts_with("/run/containerd/")
                && !belongs_to_task(path)
                && !is_shm_of_sandbox(path));
        is_stray || (path.starts_with("/var/lib/") && !seen.insert(*path))
    });
    found.add(Check::Mounts, mounts);
    let networks = node.mounts.iter().filter(|path| path.starts_with("/run/netns/"));
    found.add(Check::Mounts, networks.skip(pods.len()));

    let mut seen = BTreeSet::new();
    let loops = node.loops.iter().filter(|file| match file.split_once("/volumes/live/") {
        Some((_, rest)) => {
            !volumes.contains_key(rest.trim_end_matches("/image")) || !seen.insert(*file)
        }
        None if file.contains("/volumes/creating/") || file.contains("/volumes/delet") => true,
        // The kubelet keeps a loop device open on each block volume. Any other belongs to the lab
        // or its host.
        None => file.contains("/volumeDevices/") && !belongs_to_pod(file),
    });
    found.add(Check::Loops, loops);

    found.add(Check::Sockets, &node.dead_sockets);
    let is_held = |address: &str| {
        pods.iter()
            .any(|pod| pod["status"]["podIP"] == address && pod["status"]["phase"] != "Failed")
    };
    found.add(Check::Leases, node.leases.iter().filter(|address| !is_held(address)));
    found.add(Check::Leases, node.results.iter().filter(|file| !belongs_to_task(file)));
    found.add(Check::PodFolders, node.pod_folders.iter().filter(|uid| !belongs_to_pod(uid)));

    // Removing what a live pod needs is a failure too.
    for pod in pods.iter().filter(|pod| state.is_ready(pod)) {
        let has = |all: &[String], value: &Value| all.iter().any(|one| value == one);
        if !has(&node.leases, &pod["status"]["podIP"]) {
            found.add(Check::Leases, [format!("{} has none", name(pod))]);
        }
        if !has(&node.pod_folders, &pod["metadata"]["uid"]) {
            found.add(Check::PodFolders, [format!("{} has none", name(pod))]);
        }
    }
    let wrongly_quarantined = node
        .quarantined
        .iter()
        .filter(|path| belongs_to_pod(path) && !path.ends_with("/vol_data.json"));
    found
        .add(Check::PodFolders, wrongly_quarantined.map(|path| format!("{path} is in quarantine")));
}

/// Returns the pods of `apps` that the audit log shows were wrongly deleted or evicted.
///
/// Only a pod that the kubelet rejected, and that has a controller, may be deleted.
pub fn deleted_without_cause(audit: &[Value], apps: &[&str]) -> Vec<String> {
    let (mut seen, mut failures) = (BTreeSet::new(), Vec::new());
    for record in audit {
        let (target, status) = (&record["objectRef"], &record["responseObject"]["status"]);
        let pod = text(&target["name"]);
        let is_deletion = target["resource"] == "pods"
            && (record["verb"] == "delete" || target["subresource"] == "eviction")
            && !text(&record["requestURI"]).contains("dryRun=All")
            && record["responseStatus"]["code"].as_u64().is_some_and(|code| code < 300);
        // The kubelet only completes a deletion that another client has started.
        let is_from_kubelet = text(&record["userAgent"]).starts_with("kubelet/");
        let uid = text(&record["responseObject"]["metadata"]["uid"]);
        if !is_deletion || is_from_kubelet || !apps.contains(&app(pod)) || !seen.insert((pod, uid))
        {
            continue;
        }
        let was_rejected = status["phase"] == "Failed" && status["reason"].is_string();
        if was_rejected && record["responseObject"]["metadata"]["ownerReferences"].is_array() {
            continue;
        }
        failures.push(format!("{pod}, by {}", record["userAgent"]));
    }
    failures
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_deletion_needs_a_rejection_and_an_owner() {
        let deletion = |pod: &str, code: u16, answer: Value| {
            json!({"verb": "delete", "userAgent": "x", "objectRef": {"resource": "pods", "name": pod},
                   "responseStatus": {"code": code}, "responseObject": answer})
        };
        let rejected = |owners: Value| json!({"metadata": {"ownerReferences": owners}, "status": {"phase": "Failed", "reason": "OutOfcpu"}});
        let mut eviction = deletion("db-0", 201, Value::Null);
        (eviction["verb"], eviction["objectRef"]["subresource"]) =
            (json!("create"), json!("eviction"));
        let mut dry_run = deletion("web-1", 201, Value::Null);
        dry_run["requestURI"] = json!("/api/v1/namespaces/crash/pods/web-1/eviction?&dryRun=All");
        let audit = [
            dry_run,
            deletion("web-2", 200, Value::Null),
            deletion("gadget-1", 200, rejected(json!([{}]))),
            deletion("gadget-2", 409, Value::Null),
            deletion("guest1", 200, Value::Null),
            deletion("web-2", 200, Value::Null),
            deletion("vm", 200, rejected(Value::Null)),
            eviction,
        ];
        assert_eq!(
            deleted_without_cause(&audit, &["web", "gadget", "vm", "db"]),
            [r#"web-2, by "x""#, r#"vm, by "x""#, r#"db-0, by "x""#]
        );
    }
}
