//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use common::report::Output;
use common::settings::flags;

use crate::daemon;

const EXAMPLES: &str = "\
Examples:
  # Protect this node, after a look at what that would change
  relight setup --dry-run
  relight setup

  # Does the node need a person?
  relight status

  # Did it lose power, and what was repaired?
  relight boots";

#[derive(Debug, clap::Parser)]
#[command(version, about, after_help = EXAMPLES)]
pub struct Cli {
    /// How long to wait for each program that it runs
    #[arg(long, global = true, value_name = "DURATION", default_value = "45s")]
    #[arg(value_parser = flags::duration)]
    pub(crate) timeout: Duration,
    #[command(subcommand)]
    pub(crate) verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
pub enum Verb {
    /// Show each installed daemon's verdict, with causes first
    Status(Output),
    /// List the recent boots: whether each followed a power cut, what was repaired, and how long it took
    Boots(Output),
    /// Write an archive to attach to a bug report, with no secret, key or volume data in it
    Report {
        /// Where to write it [default: relight-report-TIME.tar.gz in this folder]
        #[arg(long, value_name = "PATH")]
        file: Option<PathBuf>,
    },
    /// Write this node's settings, make its credential for volumes, and enable the daemons that fit it
    Setup(SetupOptions),
}

#[derive(Debug, clap::Args)]
pub struct SetupOptions {
    /// The node's Kubernetes, if it is not recognised
    #[arg(long, value_name = "NAME")]
    pub distribution: Option<Distribution>,
    /// An administrator's kubeconfig, used for this command alone [default: the distribution's]
    #[arg(long, value_name = "PATH", value_parser = flags::absolute_path())]
    pub kubeconfig: Option<PathBuf>,
    /// A daemon to leave as it is
    #[arg(long, value_name = "DAEMON", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(daemon::ALL))]
    pub skip: Vec<String>,
    /// Say what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Disable the daemons, and remove their Node conditions and the settings that setup wrote. All data stays
    #[arg(long, conflicts_with_all = ["distribution", "kubeconfig", "skip"])]
    pub undo: bool,
    /// With --undo, go on although pods use volumes
    #[arg(long, requires = "undo")]
    pub force: bool,
    #[command(flatten)]
    pub output: Output,
}

/// The kinds of Kubernetes that `setup` knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Distribution {
    Kubeadm,
    K3s,
    Rke2,
    K0s,
    Microk8s,
}
