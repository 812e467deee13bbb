//! A daemon's settings file, with every line commented out.

use common::interface::Verb;

/// These are for one command by hand. In the unit's settings they would only do harm.
const NOT_FOR_A_UNIT: [&str; 2] = ["once", "boot-pass"];

pub fn file(daemon: &Verb) -> String {
    let name = &daemon.name;
    let mut file = format!(
        "# Settings for {name}. Each line shows the default, and a stock kubeadm node needs none.\n\
         # What describes the node, such as its name, is better set once in relight.env beside this file.\n\
         # After an edit, `{name} status` shows any mistake. Then: systemctl restart {name}\n"
    );
    let run = daemon.verbs.iter().filter(|verb| verb.name == "run").flat_map(|run| &run.flags);
    for flag in daemon.flags.iter().chain(run) {
        if let (Some(variable), Some(long)) = (&flag.variable, &flag.long)
            && !NOT_FOR_A_UNIT.contains(&long.as_str())
        {
            let default =
                flag.default.as_deref().unwrap_or(if flag.value.is_some() { "" } else { "false" });
            file += &format!("\n# {}\n#{variable}={default}\n", flag.help);
        }
    }
    file
}
