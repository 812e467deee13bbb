//! The operator's command: it sets a node up, shows its status and its boots, and makes bug reports.
//!
//! It is no daemon, and no daemon needs it. It does not link the daemons either. It runs those that
//! are installed and reads their JSON, so each package can be installed and upgraded by itself.
//! Every path and every program is reached through `Host`, which tests point at a temporary folder.

mod boots;
mod bug_report;
mod cli;
mod code;
mod daemon;
mod host;
mod settings;
mod setup;
mod status;
#[cfg(test)]
mod testing;

use common::report::Outcome;

pub use crate::cli::Cli;
use crate::cli::Verb;
pub use crate::code::Code;
use crate::host::Host;

impl Cli {
    pub fn execute(self) -> anyhow::Result<Outcome> {
        // Otherwise each daemon would say so in its own words.
        anyhow::ensure!(
            rustix::process::geteuid().is_root(),
            "only root can see the state of the daemons; run it as root"
        );
        let host = Host::this_machine(self.timeout);
        match self.verb {
            Verb::Status(output) => {
                let (report, effects) = status::report(&host);
                report.print_with(output, serde_json::json!({ "effects": effects }))
            }
            Verb::Boots(output) => boots::report(&host)?.print(output),
            Verb::Report { file } => bug_report::write(&host, file),
            Verb::Setup(options) if options.undo => {
                setup::undo(&host, &options)?.print(options.output)
            }
            Verb::Setup(options) => setup::apply(&host, &options)?.print(options.output),
        }
    }
}
