//! Restarts the pods that a reboot left stuck or rejected, and leaves healthy ones alone.
//!
//! [`run`] follows one watch. After each change it has [`decide`] apply the [`rules`] to the pods and
//! to the [`ledger`] of this boot, and hands what is due to [`act`]. [`status`] only decides.

mod act;
mod cli;
mod code;
mod decide;
mod dismiss;
mod findings;
mod herald;
mod ledger;
mod look;
mod pass;
mod rules;
mod run;
mod status;
#[cfg(test)]
mod testing;

use common::program::{Context, Daemon};
use common::report::Outcome;
use common::settings::flags::RunFlags;

pub use crate::cli::Cli;
use crate::cli::{Run, Verb};

impl Daemon for Cli {
    type Code = code::Code;

    async fn execute(self, context: &Context) -> anyhow::Result<Outcome> {
        let Self { settings, verb } = self;
        match verb {
            Verb::Run(flags) => run::run(&settings, flags).await,
            Verb::Status(output) => {
                context.print_status(status::report(&settings).await?.new_style(), output)
            }
            Verb::Dismiss { pod } => dismiss::dismiss(&settings.run_dir, &pod),
            Verb::Start { dry_run, boot_pass } => {
                run::run(&settings, Run { flags: RunFlags { once: true, dry_run }, boot_pass })
                    .await
            }
            Verb::Stop => Ok(Outcome::Fine),
        }
    }
}
