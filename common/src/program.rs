//! From `main` to an exit code: settings, logging and the runtime.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::OnceLock;

use clap::{CommandFactory, FromArgMatches};

use crate::settings::{self, Settings};
use crate::{interface, logging, metrics, service, text};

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
    // Five daemons cannot share one address.
    let private = &[private, &["RELIGHT_METRICS_ADDRESS"]].concat();
    let name = NAME.get_or_init(|| definition.get_name().to_owned());
    // First, as reading the settings can hang too.
    if let Err(error) = service::limit_start() {
        return fail(name, &error.into(), FAILED);
    }
    let (cli, Settings { matches, warnings }) = match parse::<C>(definition, private) {
        Ok(parsed) => parsed,
        Err(settings::Error::Flags(error)) => error.exit(),
        Err(error) => return fail(name, &error.into(), USAGE),
    };
    logging::init(name, logging::level(&matches));
    for warning in warnings {
        tracing::warn!("{warning}");
    }

    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => return fail(name, &error.into(), FAILED),
    };
    if let Some(address) = matches.subcommand_matches("run").and_then(metrics::address) {
        runtime.spawn(metrics::enable(name, address));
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

fn parse<C: FromArgMatches>(
    definition: clap::Command,
    private: &[&str],
) -> Result<(C, Settings), settings::Error> {
    let settings = settings::load(definition, &settings::folder(), private, std::env::args_os())?;
    Ok((C::from_arg_matches(&settings.matches)?, settings))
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
