//! Restarts the pods that a reboot left stuck or rejected, and leaves healthy ones alone.
//!
//! [`run`] follows one watch. After each change it has [`decide`] apply the [`rules`] to the pods and
//! to the [`ledger`] of this boot, and hands what is due to [`act`]. [`status`] only decides.

mod act;
mod cli;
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

use std::process::ExitCode;

use common::flags::RunFlags;
use common::program::Outcome;

use crate::cli::{Cli, Run, Verb};

fn main() -> ExitCode {
    common::program::main(&[], async |Cli { settings, verb }| match verb {
        Verb::Run(flags) => run::run(&settings, flags).await,
        Verb::Status(output) => status::report(&settings).await?.print(output),
        Verb::Dismiss { pod } => dismiss::dismiss(&settings.run_dir, &pod),
        Verb::Start { dry_run, boot_pass } => {
            run::run(&settings, Run { flags: RunFlags { once: true, dry_run }, boot_pass }).await
        }
        Verb::Stop => Ok(Outcome::Fine),
    })
}
