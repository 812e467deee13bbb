//! Clears what dead pods and torn writes left on disk, and never a byte that matters.
//!
//! A [`pass`] gathers facts with [`look`], and has [`decide`] turn them into a [`verdict`] on each
//! thing. [`status`] prints the verdicts; [`run`] hands their plans to [`act`].

mod act;
mod ages;
mod cli;
mod code;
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
            Verb::Run(flags) => run::run(&settings, flags).await,
            Verb::Status(output) => status::report(&settings).await?.print(context, output),
            Verb::Quarantine(verb) => quarantine::verbs::run(&settings, verb),
        }
    }
}
