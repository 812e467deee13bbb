//! Logs go to journald under systemd, and to standard error anywhere else.

use std::io;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use tracing::Level;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format;
use tracing_subscriber::prelude::*;

use crate::text;

const LEVELS: [&str; 5] = ["error", "warn", "info", "debug", "trace"];

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct LogLevel {
    /// How much to log
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(LEVELS).try_map(|it| it.parse::<Level>()))]
    pub log_level: Level,
}

pub fn init(program: &str, level: Level) {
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
    let Ok(stderr) = nix::sys::stat::fstat(io::stderr()) else { return false };
    std::env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", stderr.st_dev, stderr.st_ino))
}
