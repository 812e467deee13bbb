//! The command line.

use std::path::PathBuf;

use common::flags;
use common::kubelet::Kubelet;
use common::report::Output;

pub const DOMAIN: &str = "devices.relight.dev";
pub const RESOURCE: &str = "devices.relight.dev/kvm";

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
    /// How many containers may hold the device at once
    #[arg(long, global = true, value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub slots: u16,
    /// The folder with the host's device nodes
    #[arg(long, global = true, value_name = "PATH", default_value = "/dev")]
    #[arg(value_parser = flags::absolute_path())]
    pub dev_root: PathBuf,
}

#[derive(Debug, clap::Subcommand)]
pub enum Verb {
    /// Offer the device to the kubelet
    Run,
    /// Show whether the device works, and whether the kubelet has it
    Status(Output),
}
