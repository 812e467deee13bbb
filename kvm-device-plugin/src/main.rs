//! Gives `/dev/kvm` to unprivileged pods.
//!
//! After a reboot the kubelet fails a device pod for good unless the plugin has already listed the
//! same devices as healthy. So this plugin is no pod: it is waiting before the kubelet starts.

mod cli;
mod device;
mod fd_store;
mod handover;
mod health;
mod host;
mod kvm;
mod plugin;
mod run;
mod status;

use std::process::ExitCode;

use crate::cli::{Cli, Verb};

fn main() -> ExitCode {
    common::program::main(&[], async |Cli { settings, verb }| {
        settings.kubelet.check_access()?;
        match verb {
            Verb::Run => run::run(&settings).await,
            Verb::Status(output) => status::report(&settings).await.print(output),
        }
    })
}
