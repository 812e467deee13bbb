//! Gives `/dev/kvm` to unprivileged pods.
//!
//! After a reboot the kubelet fails a device pod for good unless the plugin has already listed the
//! same devices as healthy. So this plugin is no pod: it is waiting before the kubelet starts.

mod cli;
mod code;
mod device;
mod fd_store;
mod handover;
mod health;
mod host;
mod kvm;
mod plugin;
mod run;
mod status;

use common::program::{Context, Daemon};
use common::report::Outcome;

pub use crate::cli::Cli;
use crate::cli::Verb;

impl Daemon for Cli {
    type Code = code::Code;

    async fn execute(self, context: &Context) -> anyhow::Result<Outcome> {
        let Self { settings, verb } = self;
        settings.kubelet.check_access()?;
        match verb {
            Verb::Run => run::run(&settings).await,
            Verb::Status(output) => {
                context.print_status(status::report(&settings).await.new_style(), output)
            }
        }
    }
}
