//! Every flag is also a variable, and a line in a settings file.
//!
//! A flag beats the environment, which beats `NAME.env`, which beats `relight.env`. The files'
//! values become the flags' defaults, so clap applies that order, and `--help` shows what holds.

mod file;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command};

use self::file::Assignment;

/// As a flag's `env`: it is an order for one command, which no variable or file may give.
pub const NO_VARIABLE: &str = "-";

const SHARED_FILE: &str = "relight.env";

/// These describe the node, so a daemon that has no use for one is not surprised to meet it.
const NODE_WIDE: [&str; 5] = [
    "RELIGHT_CNI_CONFIG",
    "RELIGHT_CNI_ROOT",
    "RELIGHT_KUBECONFIG",
    "RELIGHT_NODE_NAME",
    "RELIGHT_RUNTIME_ENDPOINT",
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Also how clap asks for `--help` and `--version` to be printed.
    #[error(transparent)]
    Flags(#[from] clap::Error),
    #[error("cannot read the settings")]
    Unreadable(#[from] io::Error),
    #[error("{}:{line}: {problem}", path.display())]
    Line { path: PathBuf, line: usize, problem: String },
}

#[derive(Debug)]
pub struct Settings {
    pub matches: ArgMatches,
    /// To be logged once logging is set up, which itself needs the settings.
    pub warnings: Vec<String>,
}

/// The folder with the settings files.
pub fn folder() -> PathBuf {
    let chosen = std::env::var_os("RELIGHT_CONFIG_DIR").filter(|folder| !folder.is_empty());
    chosen.map_or_else(|| "/etc/relight".into(), PathBuf::from)
}

/// Parses `arguments` for `command`, on top of the environment and the files in `folder`.
pub fn load(
    command: Command,
    folder: &Path,
    private: &[&str],
    arguments: impl IntoIterator<Item = OsString>,
) -> Result<Settings, Error> {
    let command = with_variables(command);
    let mut warnings = Vec::new();
    match read_files(&command, folder, private, &mut warnings) {
        Ok(values) => {
            let with_default = |flag: Arg| match variable(&flag).and_then(|key| values.get(key)) {
                Some(value) => flag.default_value(value),
                None => flag,
            };
            let command = map_flags(command, &with_default);
            let matches =
                map_flags(command, &without_empty_variable).try_get_matches_from(arguments)?;
            Ok(Settings { matches, warnings })
        }
        // Whoever is mending a broken file needs the help most.
        Err(error) => match command.try_get_matches_from(arguments) {
            Err(help)
                if matches!(help.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) =>
            {
                Err(help.into())
            }
            _ => Err(error),
        },
    }
}

/// Gives each flag its variable.
pub(crate) fn with_variables(command: Command) -> Command {
    map_flags(command, &with_variable)
}

fn read_files(
    command: &Command,
    folder: &Path,
    private: &[&str],
    warnings: &mut Vec<String>,
) -> Result<BTreeMap<String, String>, Error> {
    let own_file = format!("{}.env", command.get_name());
    let flags = flags_by_variable(command);
    let mut values = BTreeMap::new();
    for (name, shared) in [(SHARED_FILE, true), (own_file.as_str(), false)] {
        let path = folder.join(name);
        let mut in_this_file = BTreeSet::new();
        for Assignment { line, key, value } in file::read(&path)? {
            let mistake = |problem| Error::Line { path: path.clone(), line, problem };
            match flags.get(key.as_str()) {
                Some(_) if shared && private.contains(&key.as_str()) => {}
                Some(_) if value.is_empty() => _ = values.remove(&key),
                Some(flag) => {
                    check(flag, &value).map_err(|why| mistake(format!("{key}: {why}")))?;
                    // A flag that can be repeated can be repeated here too.
                    let repeated = !in_this_file.insert(key.clone());
                    let value = match (flag.get_value_delimiter(), values.get(&key)) {
                        (Some(comma), Some(earlier)) if repeated => {
                            format!("{earlier}{comma}{value}")
                        }
                        _ => value,
                    };
                    values.insert(key, value);
                }
                None if shared && NODE_WIDE.contains(&key.as_str()) => {}
                None if shared => {
                    let problem =
                        format!("ignoring {key}, which {} does not know", command.get_name());
                    warnings.push(mistake(problem).to_string());
                }
                None => {
                    let known = flags.keys().copied().collect::<Vec<_>>().join(", ");
                    return Err(mistake(format!("{key} is not a setting; these are: {known}")));
                }
            }
        }
    }
    Ok(values)
}

/// Tries `value` on the flag's own parser, while we still know which line it came from.
fn check(flag: &Arg, value: &str) -> Result<(), String> {
    let alone = Arg::new("value")
        .long(flag.get_long().unwrap_or("value").to_owned())
        .action(ArgAction::Set)
        .value_parser(flag.get_value_parser().clone())
        .value_delimiter(flag.get_value_delimiter())
        .ignore_case(flag.is_ignore_case_set());
    let argument = format!("--{}={value}", alone.get_long().unwrap_or_default());
    let command = Command::new("check").no_binary_name(true).disable_help_flag(true).arg(alone);
    command.try_get_matches_from([argument]).map(drop).map_err(|error| {
        let text = error.to_string();
        text.trim_start_matches("error: ").split_whitespace().collect::<Vec<_>>().join(" ")
    })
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
mod tests {
    use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

    use super::*;

    #[derive(Debug, Parser)]
    #[command(name = "demo")]
    struct Cli {
        #[arg(long, global = true, default_value_t = 1)]
        slots: u32,
        #[arg(long, value_delimiter = ',')]
        device: Vec<String>,
        #[command(subcommand)]
        verb: Verb,
    }

    #[derive(Debug, PartialEq, Subcommand)]
    enum Verb {
        Run {
            #[arg(long)]
            dry_run: bool,
        },
    }

    fn parse(
        shared: &str,
        own: &str,
        private: &[&str],
        line: &str,
    ) -> Result<(Cli, Vec<String>), Error> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("relight.env"), shared).unwrap();
        std::fs::write(folder.path().join("demo.env"), own).unwrap();
        let settings =
            load(Cli::command(), folder.path(), private, line.split(' ').map(OsString::from))?;
        Ok((Cli::from_arg_matches(&settings.matches)?, settings.warnings))
    }

    #[test]
    fn a_flag_beats_the_own_file_which_beats_the_shared_one() {
        let slots = |shared, own, line| parse(shared, own, &[], line).unwrap().0.slots;
        assert_eq!(slots("", "", "demo run"), 1);
        assert_eq!(slots("RELIGHT_SLOTS=2", "", "demo run"), 2);
        assert_eq!(slots("RELIGHT_SLOTS=2", "RELIGHT_SLOTS=3", "demo run"), 3);
        assert_eq!(slots("RELIGHT_SLOTS=2", "RELIGHT_SLOTS=3", "demo run --slots 4"), 4);
        assert_eq!(slots("RELIGHT_SLOTS=2", "RELIGHT_SLOTS=3", "demo --slots 4 run"), 4);
        assert_eq!(slots("RELIGHT_SLOTS=2", "RELIGHT_SLOTS=", "demo run"), 1);
    }

    #[test]
    fn a_repeated_key_adds_to_a_list_and_replaces_anything_else() {
        let own = "RELIGHT_DEVICE=a,b\nRELIGHT_SLOTS=2\nRELIGHT_DEVICE=c\nRELIGHT_SLOTS=3";
        let (cli, _) = parse("RELIGHT_DEVICE=shared", own, &[], "demo run").unwrap();
        assert_eq!((cli.device.join(" "), cli.slots), ("a b c".into(), 3));
    }

    #[test]
    fn a_file_can_set_a_verbs_switch() {
        let (cli, _) = parse("", "RELIGHT_DRY_RUN=true", &[], "demo run").unwrap();
        assert_eq!(cli.verb, Verb::Run { dry_run: true });
    }

    #[test]
    fn a_private_variable_is_taken_from_the_own_file_alone() {
        let slots =
            |shared, own| parse(shared, own, &["RELIGHT_SLOTS"], "demo run").unwrap().0.slots;
        assert_eq!(slots("RELIGHT_SLOTS=2", ""), 1);
        assert_eq!(slots("", "RELIGHT_SLOTS=3"), 3);
    }

    #[test]
    fn an_unknown_key_warns_in_the_shared_file_and_fails_in_the_own() {
        let (_, warnings) =
            parse("RELIGHT_NODE_NAME=a\nRELIGHT_NEW=1", "", &[], "demo run").unwrap();
        assert_eq!(warnings.len(), 1);
        assert!(warnings[0].contains("relight.env:2: ignoring RELIGHT_NEW"), "{warnings:?}");
        let error = parse("", "\nRELIGHT_NEW=1", &[], "demo run").unwrap_err().to_string();
        assert!(error.contains("demo.env:2: RELIGHT_NEW is not a setting"), "{error}");
    }

    #[test]
    fn a_bad_value_names_its_line() {
        for line in ["RELIGHT_SLOTS=many", "RELIGHT_DRY_RUN=perhaps"] {
            let error = parse("", line, &[], "demo run").unwrap_err().to_string();
            assert!(
                error.contains("demo.env:1: RELIGHT_") && error.contains("invalid value"),
                "{error}"
            );
        }
    }

    #[test]
    fn help_is_shown_despite_a_broken_file() {
        let error = parse("", "nonsense", &[], "demo --help").unwrap_err();
        assert!(matches!(error, Error::Flags(help) if help.kind() == ErrorKind::DisplayHelp));
    }
}
