//! Writes `docs/reference.md`, which lists every verb and flag.

use clap::Command;

use crate::interface::{about, default, help, takes_value, usage, variable};
use crate::program::Program;

pub fn page(programs: &[Program]) -> String {
    let mut page = String::from(
        "# Reference\n\n\
         Every verb, flag and variable. `make reference` writes this page from the source, and a test\n\
         fails if the two differ. [Settings and output](settings.md) says how they combine.\n",
    );
    for Program { command, .. } in programs {
        page += &format!("\n## {}\n\n{}.\n", command.get_name(), about(command));
        add_flags(&mut page, command);
        add_verbs(&mut page, command.get_name(), command);
    }
    page
}

/// Adds a section for each verb of `parent`. `path` is the command line up to here.
fn add_verbs(page: &mut String, path: &str, parent: &Command) {
    for verb in parent.get_subcommands() {
        let path = format!("{path} {}", verb.get_name());
        let aliases: String = verb.get_all_aliases().map(|alias| format!(", `{alias}`")).collect();
        *page += &format!("\n### `{path}`{aliases}\n\n{}.\n", about(verb));
        add_flags(page, verb);
        add_verbs(page, &path, verb);
    }
}

fn add_flags(page: &mut String, verb: &Command) {
    if verb.get_arguments().next().is_some() {
        *page += "\n| Flag | Variable | Default | Meaning |\n|---|---|---|---|\n";
    }
    let code = |text: Option<String>| text.map(|text| format!("`{text}`")).unwrap_or_default();
    for flag in verb.get_arguments() {
        let mut meaning = help(flag);
        let choices = flag.get_possible_values();
        if takes_value(flag) && !choices.is_empty() {
            let names: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
            meaning += &format!(": {}", names.join(", "));
        }
        let (variable, default) = (code(variable(flag)), code(default(flag)));
        *page += &format!("| `{}` | {variable} | {default} | {meaning} |\n", usage(flag));
    }
}
