//! A program's verbs and flags as JSON, from which its man page, completions and settings file are made.
//!
//! So the daemons link no generator, and those files cannot drift from the code.

use std::process::ExitCode;

use clap::Command;
use serde::{Deserialize, Serialize};

/// As the only argument. It is for the build, and no part of the public interface.
pub const FLAG: &str = "--describe";

#[derive(Debug, Deserialize, Serialize)]
pub struct Verb {
    pub name: String,
    pub aliases: Vec<String>,
    pub about: String,
    pub examples: Option<String>,
    pub flags: Vec<Flag>,
    pub verbs: Vec<Verb>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Flag {
    /// `None` for an argument that goes by its position.
    pub long: Option<String>,
    pub short: Option<char>,
    /// What stands for its value; `None` for a switch.
    pub value: Option<String>,
    pub choices: Vec<String>,
    pub default: Option<String>,
    pub variable: Option<String>,
    pub global: bool,
    pub help: String,
}

pub(crate) fn print(command: Command) -> ExitCode {
    let json = serde_json::to_string(&describe(&command)).map_err(Into::into);
    json.and_then(|json| crate::report::print(&json))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn describe(command: &Command) -> Verb {
    let flags = command.get_arguments().map(|flag| {
        let takes_value = flag.get_action().takes_values();
        let choices = flag.get_possible_values().into_iter().filter(|_| takes_value);
        Flag {
            long: flag.get_long().map(String::from),
            short: flag.get_short(),
            value: flag
                .get_value_names()
                .and_then(<[_]>::first)
                .filter(|_| takes_value)
                .map(ToString::to_string),
            choices: choices.map(|choice| choice.get_name().into()).collect(),
            default: flag.get_default_values().first().map(|value| value.to_string_lossy().into()),
            variable: flag.get_env().map(|name| name.to_string_lossy().into()),
            global: flag.is_global_set(),
            help: flag.get_help().map(ToString::to_string).unwrap_or_default(),
        }
    });
    Verb {
        name: command.get_name().into(),
        aliases: command.get_all_aliases().map(String::from).collect(),
        about: command.get_about().map(ToString::to_string).unwrap_or_default(),
        examples: command.get_after_help().map(ToString::to_string),
        flags: flags.collect(),
        verbs: command.get_subcommands().map(describe).collect(),
    }
}
