//! Sees that every kubelet plugin on the node registers, and says why when one does not.
//!
//! [`walk`] and [`look`] gather the facts, [`assess`] gives each socket a state, [`decide`] adds
//! time to that, and [`act`] removes and repairs. [`stand_in`] plays the kubelet's part instead.

mod act;
mod assess;
mod cli;
mod decide;
mod kubelet_log;
mod look;
mod repairs;
mod rules;
mod run;
mod stand_in;
mod status;
mod walk;

use std::process::ExitCode;

use crate::cli::{Cli, Verb};

fn main() -> ExitCode {
    common::program::main(&[], async |Cli { settings, verb }| {
        settings.kubelet.check_access()?;
        match verb {
            Verb::Run(run) => run::run(&settings, run).await,
            Verb::Status(output) => status::report(&settings).await?.print(output),
            Verb::StandIn(options) => stand_in::run(&settings.kubelet, options).await,
        }
    })
}
