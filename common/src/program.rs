//! From `main` to an exit code: settings, logging and the runtime.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::OnceLock;

use clap::{ArgMatches, CommandFactory, FromArgMatches};

use crate::kubelet::Kubelet;
use crate::settings::{self, Source, Values, last_good};
use crate::{
    interface, kubelet_root, logging, metrics, report, safe_mode, service, text, unit_state,
};

/// How a command that did its job ends. An error is exit code 1, and bad usage 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// Exit code 0.
    Fine,
    /// Exit code 3.
    NeedsAttention,
}

impl Outcome {
    pub fn attention_if(needed: bool) -> Self {
        if needed { Self::NeedsAttention } else { Self::Fine }
    }
}

/// A mistake in the configuration that shows only after parsing. It ends in exit code 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

const FAILED: u8 = 1;
const USAGE: u8 = 2;
const ATTENTION: u8 = 3;

/// The kind of files that [`last_good`] keeps for the `.env` files.
const SETTINGS: &str = "settings";

static NAME: OnceLock<String> = OnceLock::new();

/// This program's own name, whatever its file is called.
pub fn name() -> Option<&'static str> {
    NAME.get().map(String::as_str)
}

/// Parses the command line `C`, and runs `command` on a one-thread runtime.
///
/// `private` names the variables that this program never takes from the shared settings file.
pub fn main<C: CommandFactory + FromArgMatches>(
    private: &[&str],
    command: impl AsyncFnOnce(C) -> anyhow::Result<Outcome>,
) -> ExitCode {
    let definition = C::command().arg(logging::flag()).mut_subcommands(|verb| {
        if verb.get_name() == "run" { verb.arg(metrics::flag()) } else { verb }
    });
    if std::env::args_os().skip(1).eq([interface::FLAG]) {
        return interface::print(settings::with_variables(definition));
    }
    let name = NAME.get_or_init(|| definition.get_name().to_owned());
    // First, as reading the settings can hang too.
    if let Err(error) = service::limit_start() {
        return fail(name, &error.into(), FAILED);
    }
    let sources = Source::read_both(&settings::folder(), name);
    let earlier = last_good::load(SETTINGS);
    let (matches, values) =
        settings::load(definition, &sources, &earlier, private, std::env::args_os())
            .unwrap_or_else(|error| error.exit());
    let cli = C::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let is_daemon = matches.subcommand_name() == Some("run") && service::under_unit();
    let mistakes = (!values.mistakes.is_empty()).then(|| summarize(&values.mistakes));
    if let Some(mistakes) = mistakes.as_ref().filter(|_| !is_daemon) {
        return fail(name, &anyhow::Error::msg(mistakes.clone()), USAGE);
    }

    logging::init(name, logging::level(&matches));
    for warning in &values.warnings {
        tracing::warn!("{warning}");
    }
    if is_daemon {
        last_good::save(SETTINGS, &values.last_good);
        dry_run_problem(&values).inspect(|problem| tracing::warn!("{problem}"));
    }
    if let Some(mistakes) = mistakes {
        safe_mode::enter(mistakes, move || sources.iter().any(Source::has_changed));
    }
    if matches.subcommand_name() == Some("status") {
        report::GENERAL_ATTENTION.get_or_init(|| general_problems(name, &matches, &values));
    }

    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => return fail(name, &error.into(), FAILED),
    };
    if let Some(address) = matches.subcommand_matches("run").and_then(metrics::address) {
        runtime.spawn(metrics::enable(name, address));
    }
    if is_daemon && let Ok(kubelet) = Kubelet::from_arg_matches(&matches) {
        runtime.spawn(kubelet_root::watch(kubelet));
    }
    let result = runtime.block_on(command(cli));
    // Work that is stuck on a dead disk must not hold up the exit. The next start finishes it.
    runtime.shutdown_background();

    match result {
        Ok(Outcome::Fine) => ExitCode::SUCCESS,
        Ok(Outcome::NeedsAttention) => ExitCode::from(ATTENTION),
        Err(error) if error.is::<UsageError>() => fail(name, &error, USAGE),
        Err(error) => fail(name, &error, FAILED),
    }
}

/// The first few, as a file that is not a settings file at all has one on every line.
fn summarize(mistakes: &[String]) -> String {
    let (first, rest) = mistakes.split_at(mistakes.len().min(3));
    match rest.len() {
        0 => first.join("; "),
        more => format!("{}; and {more} more", first.join("; ")),
    }
}

/// What keeps any daemon from its job, whatever that is.
fn general_problems(name: &str, matches: &ArgMatches, values: &Values) -> Vec<String> {
    let root = Kubelet::from_arg_matches(matches).ok().and_then(|it| kubelet_root::problem(&it));
    [unit_state::problem(name), root, dry_run_problem(values)].into_iter().flatten().collect()
}

fn dry_run_problem(values: &Values) -> Option<String> {
    let value = values.by_key.get("RELIGHT_DRY_RUN").filter(|value| value.text == "true")?;
    Some(format!(
        "RELIGHT_DRY_RUN is set in {}, so the daemon only says what it would repair or delete; \
         remove that line, and restart it",
        value.place
    ))
}

fn fail(name: &str, error: &anyhow::Error, code: u8) -> ExitCode {
    let denied = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::PermissionDenied);
    let hint = if denied && !nix::unistd::geteuid().is_root() { "; run it as root" } else { "" };
    // journald reads this prefix as the line's priority.
    let priority = if logging::stderr_is_journal() { "<3>" } else { "" };
    let message = text::printable(&text::causes(error.as_ref()));
    // With standard error closed there is nobody left to tell.
    let _ = writeln!(io::stderr(), "{priority}{name}: {message}{hint}");
    ExitCode::from(code)
}
