//! The list of Relight's programs, each with its command line and its problem codes.

use clap::{Command, CommandFactory};
use common::problem::Code;
use common::program::Daemon;

pub struct Program {
    pub command: Command,
    /// The name and the description of each problem that only this program has.
    pub codes: Vec<(&'static str, &'static str)>,
}

impl Program {
    /// In the order in which the manual lists them.
    pub fn all() -> [Self; 9] {
        [
            Self { command: relight::Cli::command(), codes: relight::Code::catalog() },
            Self::daemon::<clock_guard::Cli>(),
            Self::daemon::<csi_plugin::Cli>(),
            Self::daemon::<etcd_recovery::Cli>(),
            Self::daemon::<kvm_device_plugin::Cli>(),
            Self::daemon::<plugin_watcher::Cli>(),
            Self::daemon::<orphan_reaper::Cli>(),
            Self::daemon::<pod_recovery::Cli>(),
            Self::daemon::<runtime_recovery::Cli>(),
        ]
    }

    fn daemon<D: Daemon>() -> Self {
        Self { command: common::program::command::<D>(), codes: D::Code::catalog() }
    }
}

/// Only a daemon has the verb `run`, and only a daemon has a settings file.
pub fn is_daemon(program: &Command) -> bool {
    program.find_subcommand("run").is_some()
}
