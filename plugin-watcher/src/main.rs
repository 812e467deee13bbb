//! Clears dead plugin sockets before the kubelet starts.
//!
//! The kubelet never removes one. It backs off on its path for up to two minutes, and a driver that
//! comes back to that path waits out the rest while its pods hang.

mod cli;
mod decide;
mod look;
mod run;
mod status;

use std::process::ExitCode;

use crate::cli::{Cli, Verb};

fn main() -> ExitCode {
    common::program::main(&[], async |Cli { kubelet, verb }| match verb {
        Verb::Run(flags) => run::run(&kubelet, flags).await,
        Verb::Status(output) => status::report(&look::look(&kubelet)?).print(output),
    })
}
