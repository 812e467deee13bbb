//! Reads the names, defaults and help of flags and verbs out of clap, as plain text.

use clap::{Arg, Command};

/// How the flag is written, such as `-o, --output FORMAT`.
pub fn usage(flag: &Arg) -> String {
    let short = flag.get_short().map(|short| format!("-{short},"));
    let long = flag.get_long().map(|long| format!("--{long}"));
    let value = flag.get_value_names().and_then(<[_]>::first).filter(|_| takes_value(flag));
    [short, long, value.map(ToString::to_string)]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" ")
}

pub fn takes_value(flag: &Arg) -> bool {
    flag.get_action().takes_values()
}

pub fn default(flag: &Arg) -> Option<String> {
    flag.get_default_values().first().map(|value| value.to_string_lossy().into())
}

/// The environment variable that also sets the flag.
pub fn variable(flag: &Arg) -> Option<String> {
    flag.get_env().map(|name| name.to_string_lossy().into())
}

pub fn help(flag: &Arg) -> String {
    flag.get_help().map(ToString::to_string).unwrap_or_default()
}

pub fn about(verb: &Command) -> String {
    verb.get_about().map(ToString::to_string).unwrap_or_default()
}
