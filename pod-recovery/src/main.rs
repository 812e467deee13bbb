//! Restarts, once in each boot, the pods that are labelled `restart-on-reboot=true`.

mod act;
mod cli;
mod decide;
mod ledger;
mod look;
mod run;
mod status;

use std::process::ExitCode;

use crate::cli::{Cli, Verb};

fn main() -> ExitCode {
    common::program::main(&[], async |Cli { settings, verb }| match verb {
        Verb::Run(flags) => run::run(&settings, flags).await,
        Verb::Status(output) => status::report(&settings).await?.print(output),
    })
}
