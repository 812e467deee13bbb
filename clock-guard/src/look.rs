//! Reads the clock, the saved time, and what else the node shows of its past.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Context;
use common::kubelet::Kubelet;

use crate::clock::Clock;
use crate::decide::Observation;
use crate::saved_time::SavedTime;

/// systemd, Docker and Podman leave these in a container.
const CONTAINER_MARKERS: [&str; 3] = ["run/systemd/container", ".dockerenv", "run/.containerenv"];

/// The kubelet makes one of these when it starts, by its cgroup driver and the version of cgroups.
/// It lasts until the next boot, as pods outlast a kubelet that stops.
const POD_CGROUPS: [&str; 4] = [
    "sys/fs/cgroup/kubepods.slice",
    "sys/fs/cgroup/kubepods",
    "sys/fs/cgroup/memory/kubepods.slice",
    "sys/fs/cgroup/memory/kubepods",
];

/// These change with each new sandbox or container. The last is the kubelet's, with any runtime.
const RUNTIME_FILES: [&str; 7] = [
    "var/lib/containerd/io.containerd.metadata.v1.bolt/meta.db",
    "var/lib/rancher/k3s/agent/containerd/io.containerd.metadata.v1.bolt/meta.db",
    "var/lib/rancher/rke2/agent/containerd/io.containerd.metadata.v1.bolt/meta.db",
    "var/lib/k0s/containerd/io.containerd.metadata.v1.bolt/meta.db",
    "var/snap/microk8s/common/var/lib/containerd/io.containerd.metadata.v1.bolt/meta.db",
    "var/lib/containers/storage/overlay-containers",
    "var/log/containers",
];

pub struct Node<'a> {
    pub clock: &'a dyn Clock,
    pub saved_time: SavedTime,
    /// When this boot began, by the earliest clock that was saved in it. Its file is in `/run`.
    pub boot_time: SavedTime,
    /// `/`, except in tests.
    pub root: PathBuf,
    pub kubelet: Kubelet,
}

impl Node<'_> {
    pub fn observe(&self) -> anyhow::Result<Observation> {
        let has_any = |paths: &[&str]| paths.iter().any(|path| self.root.join(path).exists());
        let kubelet_has_started = has_any(&POD_CGROUPS);
        // From then on these files have this boot's times, and their disk could hang a save.
        let file_times = if kubelet_has_started { Vec::new() } else { self.file_times() };
        let (saved, uptime) = (self.saved_time.read()?, common::time::uptime()?);
        // The clock is read last, so that a file that has just been written is not ahead of it.
        let clock = self.clock.read().context("cannot read the clock")?;
        Ok(Observation {
            clock,
            saved,
            undisturbed: self.boot_time.read()?.map(|time| time + uptime),
            file_times,
            kubelet_has_started,
            is_container: has_any(&CONTAINER_MARKERS),
            has_capability: self.clock.can_be_set().context("cannot read the capabilities")?,
        })
    }

    /// A node has few of these files, and one that cannot be read merely proves nothing.
    fn file_times(&self) -> Vec<SystemTime> {
        let of_runtime = RUNTIME_FILES.map(|path| self.root.join(path));
        let of_kubelet = [self.kubelet.pods(), self.kubelet.root().join("pki")];
        let paths = of_runtime.iter().chain(&of_kubelet);
        paths.filter_map(|path| path.metadata().ok()?.modified().ok()).collect()
    }
}
