//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use common::kubelet::Kubelet;
use common::report::Output;
use common::settings::NO_VARIABLE;
use common::settings::flags::{self, KubeletCredential, NodeName, RunFlags, RuntimeEndpoint};

const EXAMPLES: &str = "\
Examples:
  # The verdict on each pod's folder
  orphan-reaper status

  # What it would clear
  orphan-reaper run --once --dry-run --grace 0s

  # What it has set aside
  orphan-reaper quarantine list";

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
    pub kubelet: Kubelet,
    #[command(flatten)]
    pub node: NodeName,
    #[command(flatten)]
    pub api: KubeletCredential,
    #[command(flatten)]
    pub runtime: RuntimeEndpoint,
    /// How long a pod's folder must have been an orphan before it goes. A network plugin gets as long to rewrite a torn file
    #[arg(long, global = true, value_name = "DURATION", default_value = "2m")]
    #[arg(value_parser = flags::duration)]
    pub grace: Duration,
    /// Detach an orphan's leftover mounts, unless a driver will claim them
    #[arg(long, global = true)]
    pub unmount: bool,
    /// The folder in which CNI keeps its results and leases
    #[arg(long, global = true, value_name = "PATH", default_value = "/var/lib/cni")]
    #[arg(value_parser = flags::absolute_path())]
    pub cni_root: PathBuf,
    /// The folder with the runtime's network configuration
    #[arg(long, global = true, value_name = "PATH", default_value = "/etc/cni/net.d")]
    #[arg(value_parser = flags::absolute_path())]
    pub cni_config: PathBuf,
    /// How long a CNI file that is younger than the runtime must have had no sandbox before it goes
    #[arg(long, global = true, value_name = "DURATION", default_value = "10m")]
    #[arg(value_parser = flags::duration)]
    pub cni_grace: Duration,
    /// Where to set things aside, if it is on the kubelet's mount; else they go beside pods/
    #[arg(long, global = true, value_name = "PATH", default_value = "/var/lib/relight/quarantine")]
    #[arg(value_parser = flags::absolute_path())]
    pub quarantine: PathBuf,
}

#[derive(Debug, clap::Subcommand)]
pub enum Verb {
    /// Clear torn files, orphaned pod folders and stale CNI files
    Run(RunFlags),
    /// List each pod folder and each leftover, with the verdict on it
    Status(Output),
    /// Look at, bring back or delete what was set aside
    #[command(subcommand)]
    Quarantine(QuarantineVerb),
}

#[derive(Debug, clap::Subcommand)]
pub enum QuarantineVerb {
    /// List each item, with where it came from, when and why
    List(Output),
    /// Move an item back. Nothing is ever overwritten
    Restore {
        /// As `quarantine list` shows it
        id: String,
        /// A new path on the same mount, in place of the one that it came from
        #[arg(long, env = NO_VARIABLE, value_name = "PATH", value_parser = flags::absolute_path())]
        to: Option<PathBuf>,
    },
    /// Delete items for good
    Purge {
        /// As `quarantine list` shows them
        #[arg(value_name = "ID", required_unless_present = "all")]
        ids: Vec<String>,
        /// Every item
        #[arg(long, env = NO_VARIABLE, conflicts_with = "ids")]
        all: bool,
    },
}
