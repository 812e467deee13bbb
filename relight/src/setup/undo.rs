//! `setup --undo`: stops the daemons and removes their traces from the Node and the settings.
//!
//! It touches no volume, quarantine or history. It also leaves csi-plugin's credential and objects in
//! the cluster, because other nodes share some of them and only an administrator can delete them.

use common::report::Report;

use super::steps::{Step, StepResult, Steps};
use super::{node_object, settings_file, volumes};
use crate::cli::SetupOptions;
use crate::daemon::{self, CSI_PLUGIN};
use crate::host::Host;

pub fn undo(host: &Host, options: &SetupOptions) -> anyhow::Result<Report<Step>> {
    let mut steps = Steps::new(options.dry_run);
    let mut units = Vec::new();
    for name in daemon::installed(host).into_iter().rev() {
        units.push((name, host.unit(name)?));
    }
    if units.iter().any(|(name, unit)| *name == CSI_PLUGIN && !unit.is_off()) {
        steps.problems = volumes::effects_of_stopping(host, options.force);
        if steps.has_errors() {
            return Ok(steps.into_report("Nothing was changed.".into()));
        }
    }

    for (name, unit) in units {
        if unit.is_off() {
            steps.note(name, StepResult::Unchanged, "it is neither enabled nor running");
        } else {
            steps.run(host, name, &["systemctl", "disable", "--now", name], "it may still run");
        }
    }
    // A daemon that still runs needs its settings, and would write its condition again. The settings
    // also say how to reach the API server, so they go last.
    if !steps.has_errors() {
        node_object::clear(host, &mut steps)?;
    }
    if !steps.has_errors() {
        settings_file::remove(host, &mut steps)?;
    }
    steps.flush_to_disk(host);

    let summary = match (options.dry_run, steps.has_errors()) {
        (true, _) => "This was a dry run, and nothing was changed.",
        (false, true) => "The setup is only partly undone. No data was touched.",
        (false, false) => {
            "Relight is off on this node. Volumes, the quarantine, and csi-plugin's credential and \
             objects in the cluster are as they were."
        }
    };
    Ok(steps.into_report(summary.into()))
}
