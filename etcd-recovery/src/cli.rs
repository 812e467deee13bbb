//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use common::kubelet::Kubelet;
use common::report::Output;
use common::settings::NO_VARIABLE;
use common::settings::flags::{self, KubeletCredential, NodeName, RunFlags, absolute_path};

const EXAMPLES: &str = "\
Examples:
  # Whether etcd's data and the control plane's files are whole
  etcd-recovery status

  # Take a snapshot before a risky change, and go back to it afterwards
  etcd-recovery snapshot
  etcd-recovery list
  etcd-recovery restore 12 --yes";

#[derive(Debug, clap::Parser)]
#[command(version, about, after_help = EXAMPLES)]
pub struct Cli {
    #[command(flatten)]
    pub settings: Settings,
    #[command(subcommand)]
    pub verb: Verb,
}

#[derive(Debug, clap::Args)]
pub struct Settings {
    #[command(flatten)]
    pub node: NodeName,
    #[command(flatten)]
    pub api: KubeletCredential,
    #[command(flatten)]
    pub kubelet: Kubelet,
    /// kubeadm's folder, with the manifests, the kubeconfigs and the certificates
    #[arg(long, global = true, value_name = "PATH", value_parser = absolute_path())]
    #[arg(default_value = "/etc/kubernetes")]
    pub kubernetes_dir: PathBuf,
    /// Where the snapshots are kept. It may be on another disk [default: etcd-recovery/snapshots in the state folder]
    #[arg(long, global = true, value_name = "PATH", value_parser = absolute_path())]
    pub snapshot_dir: Option<PathBuf>,
}

#[derive(Debug, clap::Subcommand)]
pub enum Verb {
    /// Keep snapshots and copies, and mend what a power cut has damaged
    Run {
        #[command(flatten)]
        flags: RunFlags,
        /// How long after a change a snapshot is taken. Further changes in that time share it
        #[arg(long, value_name = "DURATION", default_value = "4m", value_parser = flags::duration)]
        snapshot_delay: Duration,
    },
    /// Show whether etcd's data and the control plane's files are whole
    Status(Output),
    /// Take a snapshot of etcd now
    Snapshot,
    /// List the snapshots
    List(Output),
    /// Put etcd back to a snapshot. All later changes to the cluster are lost, and the present data is set aside
    Restore {
        /// The snapshot, as `list` shows it
        id: u64,
        /// Do it. Without this, it only says what would be lost
        #[arg(long, env = NO_VARIABLE)]
        yes: bool,
    },
}
