//! What is wrong with a scene, measured against what the load has asked for.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::scene::{Scene, app, name, text};

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    /// The round could be carried out and looked at.
    Round,
    /// Every pod that should run is Ready in this boot.
    Ready,
    /// No pod without a controller has failed, which is for good.
    Survival,
    /// The labelled pod has been restarted, and no rejected one is left.
    Restarts,
    /// No pod was deleted without cause.
    Deletions,
    /// Each unit that is enabled runs, and no daemon has ended by itself.
    Daemons,
    /// The other vendor's plugins have registered in this boot.
    Plugins,
    Writes,
    /// Each pod's files are those of its image.
    Images,
    /// Once all else is well, each daemon's `status` says so.
    Alarms,
    Growth,
    /// The pods, claims and PVs that were deleted have gone.
    Objects,
    Mounts,
    Loops,
    Sockets,
    Leases,
    PodFolders,
    Pool,
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Findings(pub BTreeMap<Check, Vec<String>>);

impl Findings {
    /// Of a round that could not be carried out or looked at.
    pub fn of_error(error: anyhow::Error) -> Self {
        Self([(Check::Round, vec![format!("{error:#}")])].into())
    }

    pub fn add(&mut self, check: Check, wrongs: impl IntoIterator<Item = impl ToString>) {
        for wrong in wrongs {
            self.0.entry(check).or_default().push(wrong.to_string());
        }
    }

    pub fn has(&self, check: Check) -> bool {
        self.0.contains_key(&check)
    }
}

pub struct Wanted<'a> {
    pub apps: Vec<&'a str>,
    /// With their sizes in MiB.
    pub claims: &'a BTreeMap<String, u64>,
    /// The pods to be restarted, as they were before the boot, on a node that promises that.
    pub restarts: Option<&'a [Value]>,
}

pub fn judge(scene: &Scene, wanted: &Wanted<'_>) -> Findings {
    let mut found = Findings::default();
    let (control_plane, others): (Vec<_>, Vec<_>) =
        scene.all("Pod").partition(|pod| pod["metadata"]["namespace"] == "kube-system");
    let unready = control_plane.iter().filter(|pod| !scene.is_ready(pod));
    found.add(Check::Ready, unready.map(|pod| name(pod)));
    let (pods, strays): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|pod| wanted.apps.contains(&app(name(pod))));
    found.add(Check::Objects, strays.into_iter().map(name));
    found.add(Check::Daemons, &scene.node.stopped);
    judge_pods(scene, wanted, &pods, &mut found);
    let volumes = judge_volumes(scene, wanted, &mut found);
    judge_leaks(scene, &pods, &control_plane, &volumes, &mut found);
    found
}

fn judge_pods(scene: &Scene, wanted: &Wanted<'_>, pods: &[&Value], found: &mut Findings) {
    let has_failed = |pod: &Value| pod["status"]["phase"] == "Failed";
    let unready = wanted
        .apps
        .iter()
        .filter(|wanted| !pods.iter().any(|pod| app(name(pod)) == **wanted && scene.is_ready(pod)));
    found.add(Check::Ready, unready);
    let lost =
        pods.iter().filter(|pod| has_failed(pod) && pod["metadata"]["ownerReferences"].is_null());
    found.add(Check::Survival, lost.map(|pod| name(pod)));
    let spare = pods.iter().filter(|pod| !has_failed(pod) && !scene.is_ready(pod));
    found.add(Check::Objects, spare.map(|pod| name(pod)));
    if let Some(due) = wanted.restarts {
        // The boot starts its container once, and the restart in place a second time.
        let starts = |pod: &Value| pod["status"]["containerStatuses"][0]["restartCount"].as_u64();
        let is_owed = |pod: &Value| {
            let before = due.iter().find(|it| it["metadata"]["uid"] == pod["metadata"]["uid"]);
            before.is_some_and(|before| starts(pod) < starts(before).map(|count| count + 2))
        };
        let left = pods.iter().filter(|pod| has_failed(pod) || is_owed(pod));
        found.add(Check::Restarts, left.map(|pod| name(pod)));
    }
}

/// Returns the volumes that ought to exist, with their sizes in bytes.
fn judge_volumes<'a>(
    scene: &'a Scene,
    wanted: &Wanted<'_>,
    found: &mut Findings,
) -> BTreeMap<&'a str, u64> {
    let mut volumes = BTreeMap::new();
    for claim in scene.all("PersistentVolumeClaim") {
        let Some(mebibytes) = wanted.claims.get(name(claim)) else {
            found.add(Check::Objects, [format!("the claim {}", name(claim))]);
            continue;
        };
        volumes.insert(text(&claim["spec"]["volumeName"]), mebibytes << 20);
        let has = &claim["status"]["capacity"]["storage"];
        if has.is_string() && *has != claim["spec"]["resources"]["requests"]["storage"] {
            found.add(Check::Growth, [format!("{} has {has}", name(claim))]);
        }
    }
    let pvs = scene.all("PersistentVolume").map(name);
    found.add(Check::Objects, pvs.filter(|pv| !volumes.contains_key(pv)));

    let belongs = |entry: &str| match entry.split('/').collect::<Vec<_>>()[..] {
        ["live", id] | ["live", id, "volume.json" | "image" | "data"] => volumes.contains_key(id),
        _ => false,
    };
    found.add(Check::Pool, scene.node.pool.iter().filter(|entry| !belongs(entry)));
    for (id, (length, space)) in &scene.node.images {
        // The filesystem's map of an image's blocks counts as its space too.
        let fits = |size: &u64| length == size && (*size..size + (1 << 20)).contains(space);
        if volumes.get(id.as_str()).is_some_and(|size| !fits(size)) {
            found.add(Check::Pool, [format!("{id} is {length} bytes long, and takes {space}")]);
        }
    }
    volumes
}

fn judge_leaks(
    scene: &Scene,
    pods: &[&Value],
    static_pods: &[&Value],
    volumes: &BTreeMap<&str, u64>,
    found: &mut Findings,
) {
    let node = &scene.node;
    // A static pod's folder is named by its hash. The lab's use the host's network, and so have no address.
    let hashes =
        static_pods.iter().map(|pod| &pod["metadata"]["annotations"]["kubernetes.io/config.hash"]);
    let folders: Vec<_> = pods
        .iter()
        .map(|pod| &pod["metadata"]["uid"])
        .chain(hashes)
        .filter_map(Value::as_str)
        .collect();
    let of_a_pod = |path: &str| folders.iter().any(|folder| path.contains(folder));
    let of_a_task = |path: &str| node.tasks.iter().any(|task| path.contains(task));
    let mut seen = BTreeSet::new();

    let mounts = node.mounts.iter().filter(|path| {
        let is_stray = (path.starts_with("/var/lib/") && !of_a_pod(path))
            || (path.starts_with("/run/containerd/") && !of_a_task(path));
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
        None if file.contains("/volumes/creating/") || file.contains("/volumes/deleting/") => true,
        // The kubelet's lock on a block volume. The rest are the machine's.
        None => file.contains("/volumeDevices/") && !of_a_pod(file),
    });
    found.add(Check::Loops, loops);

    found.add(Check::Sockets, &node.dead_sockets);
    let is_held = |address: &str| {
        pods.iter()
            .any(|pod| pod["status"]["podIP"] == address && pod["status"]["phase"] != "Failed")
    };
    found.add(Check::Leases, node.leases.iter().filter(|address| !is_held(address)));
    found.add(Check::Leases, node.results.iter().filter(|file| !of_a_task(file)));
    found.add(Check::PodFolders, node.pod_folders.iter().filter(|uid| !of_a_pod(uid)));

    // Clearing too much is as wrong.
    for pod in pods.iter().filter(|pod| scene.is_ready(pod)) {
        let has = |all: &[String], value: &Value| all.iter().any(|one| value == one);
        if !has(&node.leases, &pod["status"]["podIP"]) {
            found.add(Check::Leases, [format!("{} has none", name(pod))]);
        }
        if !has(&node.pod_folders, &pod["metadata"]["uid"]) {
            found.add(Check::PodFolders, [format!("{} has none", name(pod))]);
        }
    }
    let taken =
        node.quarantined.iter().filter(|path| of_a_pod(path) && !path.ends_with("/vol_data.json"));
    found.add(Check::PodFolders, taken.map(|path| format!("{path} is in quarantine")));
}

/// The pods of `apps` whose deletion, as the API server has recorded it, had no cause.
pub fn deleted_without_cause(audit: &[Value], apps: &[&str]) -> Vec<String> {
    let (mut seen, mut wrongs) = (BTreeSet::new(), Vec::new());
    for record in audit {
        let (target, status) = (&record["objectRef"], &record["responseObject"]["status"]);
        let pod = text(&target["name"]);
        let is_deletion = target["resource"] == "pods"
            && (record["verb"] == "delete" || target["subresource"] == "eviction")
            && !text(&record["requestURI"]).contains("dryRun=All")
            && record["responseStatus"]["code"].as_u64().is_some_and(|code| code < 300);
        // The kubelet only finishes what another has begun.
        let is_kubelets = text(&record["userAgent"]).starts_with("kubelet/");
        let uid = text(&record["responseObject"]["metadata"]["uid"]);
        if !is_deletion || is_kubelets || !apps.contains(&app(pod)) || !seen.insert((pod, uid)) {
            continue;
        }
        let was_rejected = status["phase"] == "Failed" && status["reason"].is_string();
        if was_rejected && record["responseObject"]["metadata"]["ownerReferences"].is_array() {
            continue;
        }
        wrongs.push(format!("{pod}, by {}", record["userAgent"]));
    }
    wrongs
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
