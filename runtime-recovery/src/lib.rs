//! Mends the image layers and databases of containerd after a power cut, from the blobs on the node.
//!
//! `layers` syncs, checks and mends unpacked layers while containerd runs. `databases` sets damaged
//! databases aside before containerd starts, and gives it back its images afterwards. `names` removes dead
//! sandboxes and containers whose names are in the way. They reach containerd through `containerd` and
//! `pods`, and read its blobs through `content`. `run` is the loop around them.

mod cli;
mod code;
mod containerd;
mod content;
mod databases;
mod layers;
mod names;
mod pods;
mod process;
mod run;
mod status;

use std::io;

use common::program::{Context, Daemon};
use common::report::Outcome;

pub use crate::cli::Cli;
use crate::cli::Verb;
use crate::code::Code;

impl Daemon for Cli {
    type Code = Code;

    const FOUND_BY_STATUS: &[Code] = &[Code::DatabaseDamaged, Code::DatabasesSetAside];

    async fn execute(self, context: &Context) -> anyhow::Result<Outcome> {
        let Self { settings, verb } = self;
        if !rustix::process::geteuid().is_root() {
            let message = "containerd's socket and files are closed to this user";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message).into());
        }
        match verb {
            Verb::Run { flags, databases: true, .. } => {
                databases::mend(&context.reporter, flags.dry_run)
            }
            Verb::Run { flags, all, .. } => run::run(context, &settings, flags, all).await,
            Verb::Status(output) => status::print(context, &settings, output).await,
        }
    }
}
