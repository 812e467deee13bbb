//! Writes a daemon's settings file, with every line commented out.

use clap::Command;

use crate::interface::{default, help, takes_value, variable};

/// These flags are for a single run by hand. In a settings file they would apply to every start of the unit.
const MANUAL_ONLY_FLAGS: [&str; 2] = ["once", "boot-pass"];

pub fn file(daemon: &Command) -> String {
    let name = daemon.get_name();
    let mut file = format!(
        "# Settings for {name}. Each line shows the default, and a stock kubeadm node needs none.\n\
         # What describes the node, such as its name, is better set once in relight.env beside this file.\n\
         # After an edit, `{name} status` shows any mistake. Then: systemctl restart {name}\n"
    );
    let run = daemon.find_subcommand("run").into_iter().flat_map(Command::get_arguments);
    for flag in daemon.get_arguments().chain(run) {
        if let (Some(variable), Some(long)) = (variable(flag), flag.get_long())
            && !MANUAL_ONLY_FLAGS.contains(&long)
        {
            let default =
                default(flag).unwrap_or(if takes_value(flag) { "" } else { "false" }.into());
            file += &format!("\n# {}\n#{variable}={default}\n", help(flag));
        }
    }
    file
}
