//! The command line, from which the settings, the man page and the reference are made.

use std::path::PathBuf;
use std::time::Duration;

use common::kubelet::Kubelet;
use common::report::Output;
use common::settings::flags::{self, KubeletCredential, NodeName, RunFlags, RuntimeEndpoint};

const EXAMPLES: &str = "\
Examples:
  # What was done in this boot, and what remains
  pod-recovery status

  # When the node booted, and whether it had lost power
  pod-recovery boots

  # What it would restart after a boot
  pod-recovery run --once --dry-run --boot-pass";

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
    #[command(flatten)]
    pub runtime: RuntimeEndpoint,
    /// How long a pod must stay Unknown or not ready, unless its rule says otherwise
    #[arg(long, global = true, value_name = "DURATION", default_value = "3m")]
    #[arg(value_parser = flags::duration)]
    pub grace: Duration,
    /// How long a restarted pod may take to be Ready, and how long `--once` waits for a held pod
    #[arg(long, global = true, value_name = "DURATION", default_value = "2m")]
    #[arg(value_parser = flags::duration)]
    pub deadline: Duration,
    /// The least time from one restart to the next
    #[arg(long, global = true, value_name = "DURATION", default_value = "250ms")]
    #[arg(value_parser = flags::duration)]
    pub pace: Duration,
    /// The cluster has other nodes, so a deleted pod's replacement may run on one of those
    #[arg(long, global = true)]
    pub other_nodes: bool,
    /// The folder with rules and gates [default: pod-recovery.d beside the settings files]
    #[arg(long, global = true, value_name = "PATH", value_parser = flags::absolute_path())]
    pub rules_dir: Option<PathBuf>,
    /// The folder with the .conf files of the k8s-pod-recovery script
    #[arg(long, global = true, value_name = "PATH", default_value = "/etc/k8s-post-recovery.d")]
    #[arg(value_parser = flags::absolute_path())]
    pub conf_dir: PathBuf,
    /// Where to keep what was done in this boot
    #[arg(long, global = true, value_name = "PATH", default_value = "/run/relight/pod-recovery")]
    #[arg(value_parser = flags::absolute_path())]
    pub run_dir: PathBuf,
}

#[derive(Debug, clap::Subcommand)]
pub enum Verb {
    /// Restart the pods that the rules name, and see them come back
    Run(Run),
    /// Show what was done in this boot, and what remains
    Status(Output),
    /// Show the node's recent boots, and whether each followed a clean shutdown
    Boots(Output),
    /// Stop waiting for a deleted pod's replacement, as when its owner has been deleted
    Dismiss {
        /// The pod, as `status` names it
        #[arg(value_name = "NAMESPACE/POD")]
        pod: String,
    },
    /// `run --once`, for callers of the k8s-pod-recovery script
    #[command(visible_aliases = ["restart", "reload", "force-reload"])]
    Start {
        /// Say what would be done, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Apply the boot rules, also on a first start long after the boot
        #[arg(long)]
        boot_pass: bool,
    },
    /// Succeed and do nothing, for callers of the k8s-pod-recovery script
    #[command(visible_alias = "reset")]
    Stop,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Run {
    #[command(flatten)]
    pub flags: RunFlags,
    /// Apply the boot rules, also on a first start long after the boot
    #[arg(long)]
    pub boot_pass: bool,
}
