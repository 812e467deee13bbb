//! Keeps a node's clock from starting behind the node's own past.
//!
//! The kubelet orders sandboxes by their time of creation, so on a box that boots in the past it takes
//! a dead sandbox for the newest, and starts no pod. A timer therefore saves the time, and a boot that
//! finds the clock behind it moves the clock forward before the runtime starts.
//!
//! `look` reads the node, `decide` picks an action, and `run` takes it. Only `clock` can set the time.

mod cli;
mod clock;
mod code;
mod decide;
mod look;
mod run;
mod saved_time;
mod status;
mod wording;

use common::program::{Context, Daemon};
use common::report::Outcome;

pub use crate::cli::Cli;
use crate::cli::Verb;
use crate::clock::SystemClock;
use crate::code::Code;
use crate::look::Node;
use crate::saved_time::SavedTime;

impl Daemon for Cli {
    type Code = Code;

    const FOUND_BY_STATUS: &[Code] = &[Code::ClockBehind, Code::ClockNotSettable];

    async fn execute(self, context: &Context) -> anyhow::Result<Outcome> {
        let node = Node {
            clock: &SystemClock,
            saved_time: SavedTime::in_folder(&common::disk::state_folder()),
            boot_time: SavedTime {
                path: common::disk::status_folder().join("clock-guard.boot-time"),
            },
            root: self.host_root,
            kubelet: self.kubelet,
        };
        match self.verb {
            Verb::Run(options) => run::run(&context.reporter, &node, options).await,
            Verb::Status(output) => context.print_status(status::report(&node.observe()?), output),
            Verb::Reset => run::reset(&context.reporter, &node),
        }
    }
}
