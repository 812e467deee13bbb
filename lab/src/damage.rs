//! Empties files on the disk of a node that is off, as a badly timed power cut would.

use anyhow::{Result, ensure};

use crate::Lab;

/// This and the next three are shell patterns, relative to the root of the node's disk.
pub const CNI_RESULTS: &str = "var/lib/cni/results/*";
pub const CNI_LEASES: &str = "var/lib/cni/networks/*/10.*";
pub const PROGRAM_IN_LAYERS: &str = "var/lib/containerd/*.overlayfs/snapshots/*/fs/bin/busybox";
pub const CPU_MANAGER_STATE: &str = "var/lib/kubelet/cpu_manager_state";

/// Empties the files that match, and returns their paths. Each pattern has to match something.
pub fn empty(lab: &Lab, patterns: &[&str]) -> Result<Vec<String>> {
    let all = patterns.join(" ");
    lab.on_disk(&format!("for file in {all}; do test -f $file; : >$file; done"))?;
    let emptied = find_empty(lab, patterns)?;
    ensure!(!emptied.is_empty(), "nothing matches {all}");
    Ok(emptied)
}

/// Returns the paths of the empty files that match.
pub fn find_empty(lab: &Lab, patterns: &[&str]) -> Result<Vec<String>> {
    let found =
        lab.on_disk(&format!("find {} -type f -empty -printf '/%p\\n'", patterns.join(" ")))?;
    Ok(found.lines().map(String::from).collect())
}
