//! Logs go to journald under systemd, and to standard error anywhere else.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgMatches};
use tracing::Level;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format;
use tracing_subscriber::prelude::*;

use crate::{boot, metrics, text};

const FLAG: &str = "log-level";

pub(crate) fn flag() -> Arg {
    let levels = PossibleValuesParser::new(["error", "warn", "info", "debug", "trace"]);
    Arg::new(FLAG)
        .long(FLAG)
        .global(true)
        .value_name("LEVEL")
        .value_parser(levels.try_map(|level| level.parse::<Level>()))
        .ignore_case(true)
        .default_value("info")
        .help("How much to log")
}

pub(crate) fn level(matches: &ArgMatches) -> Level {
    matches.get_one(FLAG).copied().unwrap_or(Level::INFO)
}

pub(crate) fn init(program: &str, level: Level) {
    // Libraries stay silent: we report their errors ourselves, once, and their traces hold
    // whole requests, credentials included.
    let ours = Targets::new()
        .with_target(program.replace('-', "_"), level)
        .with_target(env!("CARGO_CRATE_NAME"), level);
    let registry = tracing_subscriber::registry().with(ours);

    if let Some(journal) = stderr_is_journal().then(tracing_journald::layer).and_then(Result::ok) {
        let priorities = PriorityMappings {
            info: Priority::Informational,
            debug: Priority::Debug,
            ..PriorityMappings::new()
        };
        let journal = journal.with_field_prefix(Some("RELIGHT".into()));
        registry.with(journal.with_priority_mappings(priorities)).init();
    } else {
        let fields = format::debug_fn(|line, field, value| match field.name() {
            "message" => line.write_str(&text::printable(&format!("{value:?}"))),
            // They repeat the message, for the journal's filters.
            _ => Ok(()),
        });
        let terminal = tracing_subscriber::fmt::layer()
            .with_writer(io::stderr)
            .with_target(false)
            .log_internal_errors(false)
            .fmt_fields(fields);
        registry.with(terminal).init();
    }
}

/// The variable alone is no proof: a shell that a service started inherits it.
pub(crate) fn stderr_is_journal() -> bool {
    let (Ok(stream), Ok(stderr)) =
        (std::env::var("JOURNAL_STREAM"), nix::sys::stat::fstat(io::stderr()))
    else {
        return false;
    };
    stream == format!("{}:{}", stderr.st_dev, stderr.st_ino)
}

/// Logs and counts a change that a daemon has made.
///
/// `action` and `reason` are metric labels, and so come from a small set of kebab-case words.
pub fn change(action: &'static str, reason: &str, object: impl Display, message: impl Display) {
    let (object, message) =
        (text::printable(&object.to_string()), text::printable(&message.to_string()));
    tracing::info!(action, reason, object, "{message}");
    metrics::count_action(action, reason);
}

/// How many problems all the [`Lasting`] hold.
pub(crate) static PROBLEMS: AtomicUsize = AtomicUsize::new(0);

/// On a one-node cluster the API server is a pod, which a slow box can take minutes to start.
const BOOT_PERIOD: Duration = Duration::from_secs(5 * 60);

/// Logs a problem when it appears, and not again for as long as it lasts.
#[derive(Debug, Default)]
pub struct Lasting {
    problems: BTreeSet<String>,
    /// The waits that have been logged in the boot period.
    waits: BTreeSet<String>,
}

impl Lasting {
    /// Takes all the problems that there are now.
    pub fn set(&mut self, problems: impl IntoIterator<Item = String>) {
        for problem in self.replace(problems) {
            tracing::warn!("{}", text::printable(&problem));
        }
    }

    /// Like [`Self::set`], with `waits` for the API server, the kubelet or the runtime. Every boot has
    /// those, so in its first minutes they are only information. Later they are problems too, so call
    /// this again for as long as they last.
    pub fn set_with_waits(
        &mut self,
        problems: impl IntoIterator<Item = String>,
        waits: impl IntoIterator<Item = String>,
    ) {
        let uptime = boot::uptime().unwrap_or(Duration::MAX);
        let overdue = self.sort_waits(waits, uptime);
        self.set(problems.into_iter().chain(overdue));
    }

    /// Returns the waits that count as problems, and logs the others if they are new.
    fn sort_waits(
        &mut self,
        waits: impl IntoIterator<Item = String>,
        uptime: Duration,
    ) -> BTreeSet<String> {
        let waits: BTreeSet<_> = waits.into_iter().collect();
        if uptime >= BOOT_PERIOD {
            return waits;
        }
        for wait in waits.difference(&self.waits) {
            tracing::info!("{}", text::printable(wait));
        }
        self.waits = waits;
        BTreeSet::new()
    }

    fn replace(&mut self, problems: impl IntoIterator<Item = String>) -> Vec<String> {
        let before = std::mem::replace(&mut self.problems, problems.into_iter().collect());
        PROBLEMS.fetch_add(self.problems.len(), Ordering::Relaxed);
        PROBLEMS.fetch_sub(before.len(), Ordering::Relaxed);
        self.problems.difference(&before).cloned().collect()
    }
}

impl Drop for Lasting {
    fn drop(&mut self) {
        self.replace([]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_problem_is_news_once_and_again_after_it_went_away() {
        let mut lasting = Lasting::default();
        assert_eq!(lasting.replace(["a".into()]), ["a"]);
        assert_eq!(lasting.replace(["a".into(), "b".into()]), ["b"]);
        assert!(lasting.replace([]).is_empty());
        assert_eq!(lasting.replace(["a".into()]), ["a"]);
    }

    #[test]
    fn a_wait_is_a_problem_only_once_the_boot_is_five_minutes_old() {
        let mut lasting = Lasting::default();
        let mut problems_at =
            |seconds| lasting.sort_waits(["no API".into()], Duration::from_secs(seconds)).len();
        assert_eq!([0, 299, 300].map(&mut problems_at), [0, 0, 1]);
    }
}
