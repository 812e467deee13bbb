//! Every flag is also a variable, and a line in a settings file.
//!
//! A flag beats the environment, which beats `NAME.env`, which beats `relight.env`. The files'
//! values become the flags' defaults, so clap applies that order, and `--help` shows what holds.

pub mod file;
pub mod flags;
pub mod last_good;
mod safe_mode;
mod values;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command};

use self::last_good::Files;
pub use self::safe_mode::SafeMode;
use self::values::Reader;
pub(crate) use self::values::{Source, Values};

/// Use this as the `env` of a flag, such as `--force`, that no variable or settings file may set.
pub const NO_VARIABLE: &str = "-";

/// A mistake in the configuration. It ends the program with exit code 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

/// The folder with the settings files.
pub fn folder() -> PathBuf {
    crate::disk::chosen_folder("RELIGHT_CONFIG_DIR", "/etc/relight")
}

/// Parses `arguments`, on top of the environment and the settings files. `command` comes from [`with_variables`].
///
/// A mistake in a file is no error here: it is in the [`Values`], and the caller decides what to do.
pub(crate) fn load(
    command: Command,
    sources: &[Source],
    last_good: &Files,
    private: &[&str],
    arguments: impl IntoIterator<Item = OsString>,
) -> Result<(ArgMatches, Values), clap::Error> {
    let reader =
        Reader { program: command.get_name(), flags: flags_by_variable(&command), private };
    let values = reader.read(sources, last_good);
    let with_default = |flag: Arg| match variable(&flag).and_then(|key| values.by_key.get(key)) {
        Some(value) => flag.default_value(&value.text),
        None => flag,
    };
    let command = map_flags(map_flags(command, &with_default), &without_empty_variable);
    Ok((command.try_get_matches_from(arguments)?, values))
}

/// Gives each flag its variable.
pub(crate) fn with_variables(command: Command) -> Command {
    map_flags(command, &with_variable)
}

fn with_variable(flag: Arg) -> Arg {
    match (flag.get_env(), flag.get_long()) {
        (None, Some(long)) => {
            let variable = format!("RELIGHT_{}", long.to_uppercase().replace('-', "_"));
            flag.env(variable).hide_env_values(true)
        }
        (Some(variable), _) if variable == NO_VARIABLE => flag.env(None),
        _ => flag.hide_env_values(true),
    }
}

fn without_empty_variable(flag: Arg) -> Arg {
    let value = flag.get_env().and_then(std::env::var_os);
    if value.is_some_and(|value| value.is_empty()) { flag.env(None) } else { flag }
}

fn variable(flag: &Arg) -> Option<&str> {
    flag.get_env()?.to_str()
}

fn map_flags(command: Command, change: &impl Fn(Arg) -> Arg) -> Command {
    command.mut_args(change).mut_subcommands(|subcommand| map_flags(subcommand, change))
}

fn flags_by_variable(command: &Command) -> BTreeMap<&str, &Arg> {
    let own = command.get_arguments().filter_map(|flag| Some((variable(flag)?, flag)));
    own.chain(command.get_subcommands().flat_map(flags_by_variable)).collect()
}

#[cfg(test)]
mod tests;
