//! The command line.

use common::flags::RunFlags;
use common::kubelet::Kubelet;
use common::report::Output;

#[derive(Debug, clap::Parser)]
#[command(version, about)]
pub struct Cli {
    #[command(flatten)]
    pub kubelet: Kubelet,
    #[command(subcommand)]
    pub verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
pub enum Verb {
    /// Remove dead registration sockets while no kubelet runs
    Run(RunFlags),
    /// List the registration sockets
    Status(Output),
}
