//! Everything between `main` and a program's own code: settings, logging, the runtime and the exit code.

mod context;
mod host_name;
mod rejected;
mod run_record;

use std::env::args_os;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context as _;
use clap::{ArgMatches, Args, Command, CommandFactory, FromArgMatches};

pub use self::context::Context;
use self::rejected::Rejected;
use self::run_record::RunRecord;
use crate::kubelet::{Kubelet, root_check};
use crate::problem::{Code, CommonCode, Problem};
use crate::report::history::{self, History};
use crate::report::logging::{self, LogLevel};
use crate::report::metrics::{Metrics, MetricsAddress};
use crate::report::{self, Outcome, Output, Reporter};
use crate::settings::{self, Source, UsageError, Values, last_good};
use crate::{disk, systemd, text};

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;
const NEEDS_ATTENTION: u8 = 3;

/// It outlasts the minute between a daemon's periodic passes, which would otherwise each start a thread.
const THREAD_KEEP_ALIVE: Duration = Duration::from_secs(90);

/// The name under which [`last_good`] keeps the `.env` files.
const SETTINGS: &str = "settings";

/// A daemon's command line, and what it does.
///
/// The generator of man pages and of the reference reads the same types.
pub trait Daemon: CommandFactory + FromArgMatches {
    /// The problems that only this daemon has.
    type Code: Code;

    /// The problems that `status` finds just as the daemon does, from the same facts.
    ///
    /// `status` also shows all other problems that the running daemon has. Those can outlast their
    /// cause by one pass.
    const FOUND_BY_STATUS: &[Self::Code] = &[];

    /// The variables that this daemon never takes from the shared settings file.
    const PRIVATE_VARIABLES: &[&str] = &[];

    /// The verbs that only print a stored history. Like `repairs`, they work whatever the settings say.
    const HISTORY_VERBS: &[&str] = &[];

    fn execute(self, context: &Context) -> impl Future<Output = anyhow::Result<Outcome>>;
}

/// The whole command line of `D`, with the flags, the variables and the verb that all daemons have.
pub fn command<D: Daemon>() -> Command {
    let repairs = Output::augment_args(Command::new("repairs"))
        .about("Show the daemon's recent repairs, in this boot and earlier ones");
    let command =
        LogLevel::augment_args(D::command()).subcommand(repairs).mut_subcommands(|verb| {
            if verb.get_name() == "run" { MetricsAddress::augment_args(verb) } else { verb }
        });
    settings::with_variables(command)
}

/// Reads the settings and the command line, and executes `D` on a runtime with one thread.
pub fn main<D: Daemon>() -> ExitCode {
    let command = command::<D>();
    let name = command.get_name().to_owned();
    exit_code(&name, run::<D>(&name, command))
}

fn run<D: Daemon>(name: &str, command: Command) -> anyhow::Result<Outcome> {
    // This comes first, because reading the settings can hang too.
    systemd::limit_start()?;
    let mut sources = Source::read_both(&settings::folder(), name);
    if systemd::under_unit() {
        Rejected::mark(name, &mut sources);
    }
    let earlier = last_good::load(name, SETTINGS);
    let loaded =
        settings::load(command.clone(), &sources, &earlier, D::PRIVATE_VARIABLES, args_os());
    let (matches, values) = loaded.unwrap_or_else(|error| error.exit());
    if let Some(repairs) = matches.subcommand_matches("repairs") {
        return print_repairs(name, Output::from_arg_matches(repairs)?);
    }
    let daemon = D::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let run = matches.subcommand_matches("run");
    // The daemon under its unit must come up whatever the files say. A command by hand must not.
    let is_unit = run.is_some() && systemd::under_unit();
    let is_history = matches.subcommand_name().is_some_and(|it| D::HISTORY_VERBS.contains(&it));
    let mistakes = values.summarize_mistakes().filter(|_| !is_history);
    if let Some(mistakes) = mistakes.clone().filter(|_| !is_unit) {
        return Err(UsageError(mistakes).into());
    }
    logging::init(name, LogLevel::from_arg_matches(&matches)?.log_level);

    // The service is the long-running daemon, with or without systemd. A single pass, or a dry run by
    // hand, runs beside it and must not write its metrics or its condition.
    let is_set = |run: &ArgMatches, flag| matches!(run.try_get_one(flag), Ok(Some(true)));
    let service = run.filter(|run| !is_set(run, "once") && (is_unit || !is_set(run, "dry_run")));
    let metrics_address =
        service.and_then(|run| MetricsAddress::from_arg_matches(run).ok()?.metrics_address);
    let metrics = metrics_address.map(|_| Metrics::new(name)).transpose()?;
    let reporter = Reporter::new(name, &disk::state_folder(), metrics);
    let has_kubelet = matches!(matches.try_contains_id("kubelet_root"), Ok(true));
    let kubelet = has_kubelet.then(|| Kubelet::from_arg_matches(&matches)).transpose()?;

    let is_service = service.is_some();
    let mut context = Context { reporter: reporter.clone(), is_service, ..Context::default() };
    if let Some(mistakes) = mistakes {
        let has_changed = move || sources.iter().any(Source::has_changed);
        context.safe_mode.enter(&reporter, mistakes, has_changed);
    }
    values.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let mut dry_run = reporter.open_problems();
    if is_unit {
        last_good::save(name, SETTINGS, &values.last_good);
        dry_run.set(dry_run_problem(name, &values));
    }
    if matches.subcommand_name() == Some("status") {
        context.shared_problems = shared_problems::<D>(name, kubelet.as_ref(), &values);
    }

    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().thread_keep_alive(THREAD_KEEP_ALIVE).build()?;
    if let Some(address) = metrics_address {
        runtime.spawn(report::serve_metrics(reporter.clone(), address));
    }
    if is_unit {
        if host_name::is_node_name(&command, &matches) {
            runtime.spawn(host_name::restart_on_change(&reporter));
        }
        runtime.spawn(RunRecord::keep(reporter.clone(), values.texts()));
        kubelet.map(|kubelet| runtime.spawn(root_check::watch(kubelet, reporter.open_problems())));
    }
    let result = runtime.block_on(daemon.execute(&context));
    // Work that is stuck on a dead disk must not hold up the exit. The next start finishes it.
    runtime.shutdown_background();
    reporter.history().inspect(|history| history.flush());
    if let Err(error) = &result
        && let Some(rejected) = Rejected::after(error, &values.last_good, &earlier)
        && is_unit
    {
        last_good::save(name, SETTINGS, &earlier);
        rejected.save(name)?;
    }
    result
}

/// For `status`: what can be wrong with any daemon, and what the running one reports of itself.
fn shared_problems<D: Daemon>(
    name: &str,
    kubelet: Option<&Kubelet>,
    values: &Values,
) -> Vec<Problem> {
    let probed = [
        CommonCode::ApiServerUnreachable,
        CommonCode::KubeletUnreachable,
        CommonCode::NodeBootIdMismatch,
        CommonCode::PluginNotRegistered,
        CommonCode::RuntimeUnreachable,
        CommonCode::UnitNotEnabled,
        CommonCode::WrongKubeletRoot,
    ];
    let is_found_by_status = |problem: &Problem| {
        probed.iter().any(|code| problem.is(*code))
            || D::FOUND_BY_STATUS.iter().any(|code| problem.is(*code))
    };
    let (main_pid, unit_problem) = systemd::check_unit(name);
    let record = main_pid.and_then(|pid| RunRecord::read(name, pid));
    let reported = record.into_iter().flat_map(|record| record.problems(name, &values.texts()));
    let found =
        [unit_problem, kubelet.and_then(root_check::problem), dry_run_problem(name, values)];
    found.into_iter().flatten().chain(reported.filter(|it| !is_found_by_status(it))).collect()
}

fn print_repairs(name: &str, output: Output) -> anyhow::Result<Outcome> {
    let path = history::path(&disk::state_folder(), name);
    History::read(&path).with_context(|| format!("cannot read {}", path.display()))?.print(output)
}

fn dry_run_problem(name: &str, values: &Values) -> Option<Problem> {
    let value = values.by_key.get("RELIGHT_DRY_RUN").filter(|value| value.text == "true")?;
    let message = format!(
        "RELIGHT_DRY_RUN is set in {}, so {name} only says what it would repair or delete.",
        value.place
    );
    let remedy = "Remove that line, and restart the daemon.";
    let problem = Problem::error(CommonCode::DryRun, &value.place, message, remedy);
    Some(problem.with_command(format!("systemctl restart {name}")))
}

/// Turns the result of the program `name` into its exit code, and prints the error if there is one.
pub fn exit_code(name: &str, result: anyhow::Result<Outcome>) -> ExitCode {
    let error = match result {
        Ok(Outcome::Fine) => return ExitCode::SUCCESS,
        Ok(Outcome::NeedsAttention) => return ExitCode::from(NEEDS_ATTENTION),
        Err(error) => error,
    };
    let mut io_errors = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    let is_denied = io_errors.any(|cause| cause.kind() == io::ErrorKind::PermissionDenied);
    let hint = if is_denied && !nix::unistd::geteuid().is_root() { "; run it as root" } else { "" };
    // journald reads this prefix as the line's priority.
    let priority = if logging::stderr_is_journal() { "<3>" } else { "" };
    let message = text::printable(&text::causes(error.as_ref()));
    // If standard error is closed, there is no other way to report.
    let _ = writeln!(io::stderr(), "{priority}{name}: {message}{hint}");
    ExitCode::from(if error.is::<UsageError>() { BAD_USAGE } else { FAILED })
}
