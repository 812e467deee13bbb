//! The command line.

use std::path::PathBuf;

use common::flags::{self, RunFlags};
use common::kubelet::Kubelet;
use common::report::Output;

const USUAL_RUNTIMES: [&str; 2] = ["/run/containerd/containerd.sock", "/run/crio/crio.sock"];

#[derive(Debug, clap::Parser)]
#[command(version, about)]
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
    /// The folder in which CNI keeps its results and leases
    #[arg(long, global = true, value_name = "PATH", default_value = "/var/lib/cni")]
    #[arg(value_parser = flags::absolute_path())]
    pub cni_root: PathBuf,
    /// The container runtime's socket [default: containerd's or CRI-O's, whichever exists]
    #[arg(long, global = true, value_name = "PATH", value_parser = flags::socket_path())]
    runtime_endpoint: Option<PathBuf>,
}

impl Settings {
    /// The sockets at which the runtime may be, the likeliest first.
    pub fn runtime_endpoints(&self) -> Vec<PathBuf> {
        self.runtime_endpoint
            .clone()
            .map_or_else(|| USUAL_RUNTIMES.map(PathBuf::from).into(), |path| vec![path])
    }
}

#[derive(Debug, clap::Subcommand)]
pub enum Verb {
    /// Remove torn files while that is safe
    Run(RunFlags),
    /// List torn files, and what can be done about them
    Status(Output),
}
