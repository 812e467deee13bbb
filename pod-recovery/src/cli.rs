//! The command line.

use std::path::PathBuf;

use common::flags::{self, KubeletCredential, NodeName, RunFlags};
use common::report::Output;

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
    pub node: NodeName,
    #[command(flatten)]
    pub api: KubeletCredential,
    /// Where to keep what was done in this boot
    #[arg(long, global = true, value_name = "PATH", default_value = "/run/relight/pod-recovery")]
    #[arg(value_parser = flags::absolute_path())]
    pub run_dir: PathBuf,
}

#[derive(Debug, clap::Subcommand)]
pub enum Verb {
    /// Restart the labelled pods, once in this boot
    Run(Run),
    /// Show what was done in this boot, and what remains
    Status(Output),
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Run {
    #[command(flatten)]
    pub flags: RunFlags,
    /// Act as after a boot, also on a first start long after one
    #[arg(long)]
    pub boot_pass: bool,
}
