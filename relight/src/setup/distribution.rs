//! Recognising the node's Kubernetes, and where each kind keeps its files.

use std::path::PathBuf;

use clap::ValueEnum;
use common::settings::UsageError;
use common::settings::file::{self, Assignment};

use crate::cli::Distribution;
use crate::host::Host;
use crate::settings;

const KUBECONFIG_KEY: &str = "RELIGHT_KUBECONFIG";
const DEFAULT_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

impl Distribution {
    /// It goes by the kubelet's kubeconfig, which only a node that has joined has. An executable or a
    /// data folder would also be found after an uninstall, or on a controller that runs no pods.
    pub fn recognise(host: &Host) -> anyhow::Result<Self> {
        let all = Self::value_variants().iter().copied();
        let found: Vec<_> = all.filter(|it| host.path(it.kubelet_kubeconfig()).is_file()).collect();
        let message = match found.as_slice() {
            [only] => return Ok(*only),
            [] => "found no kubelet of kubeadm, k3s, RKE2, k0s or MicroK8s; join the node to its \
                   cluster first, or give --distribution (kubeadm writes no settings)"
                .into(),
            several => {
                let names: Vec<_> = several.iter().map(Self::to_string).collect();
                format!("found the files of {}; choose with --distribution", names.join(" and "))
            }
        };
        Err(UsageError(message).into())
    }

    /// The settings that the daemons need on this distribution. Their defaults are kubeadm's.
    pub fn settings(self) -> impl Iterator<Item = Assignment<'static>> {
        let preset = match self {
            Self::Kubeadm => "",
            Self::K3s => include_str!("../../../packaging/presets/k3s.env"),
            Self::Rke2 => include_str!("../../../packaging/presets/rke2.env"),
            Self::K0s => include_str!("../../../packaging/presets/k0s.env"),
            Self::Microk8s => include_str!("../../../packaging/presets/microk8s.env"),
        };
        file::parse(preset).filter_map(|(_, line)| line.ok())
    }

    /// Where a control-plane node has it.
    pub fn admin_kubeconfig(self) -> &'static str {
        match self {
            Self::Kubeadm => "/etc/kubernetes/admin.conf",
            Self::K3s => "/etc/rancher/k3s/k3s.yaml",
            Self::Rke2 => "/etc/rancher/rke2/rke2.yaml",
            Self::K0s => "/var/lib/k0s/pki/admin.conf",
            Self::Microk8s => "/var/snap/microk8s/current/credentials/client.config",
        }
    }

    fn kubelet_kubeconfig(self) -> &'static str {
        let line = self.settings().find(|line| line.key == KUBECONFIG_KEY);
        line.map_or(DEFAULT_KUBECONFIG, |line| line.value)
    }
}

/// The kubelet's kubeconfig: the one in the shared settings, or else the distribution's.
pub fn kubelet_kubeconfig(host: &Host, distribution: Distribution) -> anyhow::Result<PathBuf> {
    let chosen = settings::value(host, &[settings::SHARED], KUBECONFIG_KEY)?;
    Ok(host.path(chosen.as_deref().unwrap_or(distribution.kubelet_kubeconfig())))
}
