//! Clears what dead pods and torn writes left on disk, and never a byte that matters.
//!
//! A [`pass`] gathers facts with [`look`], and has [`decide`] turn them into a [`verdict`] on each
//! thing. [`status`] prints the verdicts; [`run`] hands their plans to [`act`].

mod act;
mod ages;
mod cli;
mod decide;
mod disk;
mod look;
mod pass;
mod problems;
mod quarantine;
mod run;
mod status;
mod verdict;
mod witnesses;

use std::process::ExitCode;

use crate::cli::{Cli, Verb};

fn main() -> ExitCode {
    common::program::main(&[], async |Cli { settings, verb }| {
        settings.kubelet.check_access()?;
        match verb {
            Verb::Run(flags) => run::run(&settings, flags).await,
            Verb::Status(output) => status::report(&settings).await?.print(output),
            Verb::Quarantine(verb) => quarantine::verbs::run(&settings, verb),
        }
    })
}
