//! The command line.

use common::report::Output;
use common::settings::NO_VARIABLE;
use common::settings::flags::{KubeletCredential, NodeName, RunFlags, RuntimeEndpoint};

const EXAMPLES: &str = "\
Examples:
  # Which layers are damaged, or were mended
  runtime-recovery status

  # Check every layer against its blob, and mend those that differ
  runtime-recovery run --once --all";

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
    pub runtime: RuntimeEndpoint,
}

#[derive(Debug, clap::Subcommand)]
pub enum Verb {
    /// Sync new layers, and check and mend those that a power cut may have damaged
    Run {
        #[command(flatten)]
        flags: RunFlags,
        /// Check every layer, also those that are known to have reached the disk
        #[arg(long, env = NO_VARIABLE, requires = "once")]
        all: bool,
        /// Only check containerd's databases, and set them aside if one is damaged. containerd must be stopped
        #[arg(long, env = NO_VARIABLE, requires = "once", conflicts_with = "all")]
        databases: bool,
    },
    /// List each layer, and whether it is known to be whole
    Status(Output),
}
