//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use common::kubelet::Kubelet;
use common::report::Output;
use common::settings::flags::{self, KubeletCredential, NodeName, RunFlags};

const EXAMPLES: &str = "\
Examples:
  # Each plugin, and why one is not registered
  plugin-watcher status

  # What it would remove or repair
  plugin-watcher run --once --dry-run";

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
    /// Where to keep count of repairs
    #[arg(long, global = true, value_name = "PATH", default_value = "/run/relight/plugin-watcher")]
    #[arg(value_parser = flags::absolute_path())]
    pub run_dir: PathBuf,
}

#[derive(Debug, clap::Subcommand)]
pub enum Verb {
    /// Remove dead sockets, and make the kubelet register the plugins that it has lost
    Run(Run),
    /// List each socket with its plugin and its state
    Status(Output),
    /// Register plugins as a kubelet would, and print each step
    StandIn(StandIn),
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Run {
    #[command(flatten)]
    pub flags: RunFlags,
    #[command(flatten)]
    pub delays: Delays,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Delays {
    /// How long a socket stays dead beside a running kubelet before it is removed
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = flags::duration)]
    pub dead_after: Duration,
    /// How long the kubelet lacks a live plugin before the first repair, and a plugin may be silent before it is reported
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = flags::duration)]
    pub grace: Duration,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct StandIn {
    /// Follow the rules of Kubernetes 1.13, which watched plugins/ too and spoke CSI 0.3
    #[arg(long)]
    pub legacy: bool,
    /// Exit when every socket has had a verdict; the code is 3 unless all registered
    #[arg(long)]
    pub once: bool,
    #[command(flatten)]
    pub output: Output,
}
