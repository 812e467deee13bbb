//! Sees that every kubelet plugin on the node registers, and says why when one does not.
//!
//! [`walk`] and [`look`] gather the facts, [`assess`] gives each socket a state, [`decide`] adds
//! time to that, and [`act`] removes and repairs. [`stand_in`] plays the kubelet's part instead.

mod act;
mod assess;
mod cli;
mod code;
mod decide;
mod kubelet_log;
mod look;
mod repairs;
mod rules;
mod run;
mod stand_in;
mod status;
mod walk;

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
            Verb::Run(run) => run::run(&settings, run).await,
            Verb::Status(output) => {
                context.print_status(status::report(&settings).await?.new_style(), output)
            }
            Verb::StandIn(options) => stand_in::run(&settings.kubelet, options).await,
        }
    }
}
