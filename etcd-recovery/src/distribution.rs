//! Recognises the distributions that keep their own datastore.

use std::path::Path;

use common::problem::Problem;

use crate::cli::Settings;
use crate::code::Code;

/// The name, a folder that only it has, and how it restores its datastore.
const OTHERS: [(&str, &str, &str); 4] = [
    ("k3s", "/var/lib/rancher/k3s", "k3s server --cluster-reset --cluster-reset-restore-path=FILE"),
    (
        "RKE2",
        "/var/lib/rancher/rke2",
        "rke2 server --cluster-reset --cluster-reset-restore-path=FILE",
    ),
    ("k0s", "/var/lib/k0s", "k0s restore FILE"),
    ("MicroK8s", "/var/snap/microk8s", "microk8s dbctl restore FILE"),
];

/// A folder that was left behind does not count on a node that kubeadm has set up.
pub fn other(settings: &Settings) -> Option<Problem> {
    if settings.kubernetes_dir.join("kubelet.conf").exists() {
        return None;
    }
    let (name, folder, restore) =
        OTHERS.iter().find(|(_, folder, _)| Path::new(folder).exists())?;
    let message = format!(
        "This node runs {name}, which keeps its own datastore, so etcd-recovery does nothing."
    );
    let remedy = format!("Keep backups as {name} describes. It restores one with `{restore}`.");
    Some(Problem::warning(Code::OtherDistribution, folder, message, remedy))
}
