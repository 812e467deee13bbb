//! The command line.

use std::path::PathBuf;

use common::kubelet::Kubelet;
use common::report::Output;
use common::settings::NO_VARIABLE;
use common::settings::flags::{self, RunFlags};

const EXAMPLES: &str = "\
Examples:
  # The clock, and the last time at which this node is known to have run
  clock-guard status

  # What it would do
  clock-guard run --once --dry-run

  # After you have corrected a date that was wrongly ahead
  clock-guard reset";

#[derive(Debug, clap::Parser)]
#[command(version, about, after_help = EXAMPLES)]
pub struct Cli {
    #[command(flatten)]
    pub kubelet: Kubelet,
    /// Where the host's run, sys and var are
    #[arg(long, global = true, value_name = "PATH", default_value = "/")]
    #[arg(value_parser = flags::absolute_path())]
    pub host_root: PathBuf,
    #[command(subcommand)]
    pub verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
pub enum Verb {
    /// Move the clock forward if it is behind the node's past, and save the time
    Run(Run),
    /// Show the clock, whether it is synchronised, and the saved time
    Status(Output),
    /// Take the clock as right, and save its time even if the saved time is later
    Reset,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Run {
    #[command(flatten)]
    pub flags: RunFlags,
    /// Save the time, and never move the clock
    #[arg(long, env = NO_VARIABLE)]
    pub save_only: bool,
    /// Move a clock that is behind even though the kubelet has started
    #[arg(long, env = NO_VARIABLE, conflicts_with = "save_only")]
    pub force: bool,
}
