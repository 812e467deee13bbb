//! Gathers facts about the node and its pods. Nothing here changes anything.

pub mod cluster;
pub mod disk_pressure;
pub mod holds;
mod node;
mod pod;
pub mod runtime;

use std::collections::BTreeSet;

pub use self::node::ThisNode;
pub use self::pod::{Owner, Pod, PodName};

/// The containers that `pods` show as running, but that have no process. They are the last boot's.
///
/// Runtimes name a container's cgroup after its ID. Start times are no use, as the clock may be wrong.
pub fn dead_containers(pods: &[&Pod]) -> BTreeSet<String> {
    let mut dead: BTreeSet<_> =
        pods.iter().flat_map(|pod| pod.containers.iter().cloned()).collect();
    for process in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Ok(cgroups) = std::fs::read_to_string(process.path().join("cgroup")) {
            dead.retain(|id| !cgroups.contains(id.as_str()));
        }
    }
    dead
}
