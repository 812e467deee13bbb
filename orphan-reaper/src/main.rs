//! Clears the torn files that keep a node down after a power cut.
//!
//! The kubelet and the CNI plugins write some files without syncing them. A cut leaves those empty,
//! and their readers then fail for good.

mod act;
mod activity;
mod cli;
mod decide;
mod look;
mod run;
mod status;

use std::process::ExitCode;

use crate::cli::{Cli, Verb};

fn main() -> ExitCode {
    common::program::main(&[], async |Cli { settings, verb }| match verb {
        Verb::Run(flags) => run::run(&settings, flags).await,
        Verb::Status(output) => status::report(&look::look(&settings).await).print(output),
    })
}
