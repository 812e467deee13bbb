//! The command line behind `make crash-test` and `make crash-controls`. See docs/crash-test.md.
#![allow(clippy::print_stdout, reason = "this is no daemon")]

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use relight_lab::campaign::{Campaign, Disk, Fault, controls, record, report};
use relight_lab::{Lab, NodeKind};

#[derive(Parser)]
enum Verb {
    /// Runs the rounds that have no result yet.
    Run {
        #[arg(long, env = "FIRST", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
        first: u64,
        #[arg(long, env = "ROUNDS", default_value_t = 200)]
        rounds: u64,
        #[arg(long, env = "SEED", default_value_t = 1)]
        seed: u64,
        #[arg(long, env = "DISK", default_value = "honest")]
        disk: Disk,
        /// Run only the rounds with this fault.
        #[arg(long, env = "FAULT")]
        only: Option<Fault>,
        /// Leave out the rounds with this fault.
        #[arg(long, env = "SKIP")]
        skip: Option<Fault>,
        /// Run on a node without Relight, as a baseline.
        #[arg(long, env = "STOCK", value_parser = clap::builder::FalseyValueParser::new())]
        stock: bool,
        /// How long the node has to recover from a fault. The default outlasts every grace period.
        #[arg(long, env = "PATIENCE", default_value = "12m", value_parser = common::settings::flags::duration)]
        patience: Duration,
        /// How long the node is left alone after the last round, before it is checked once more.
        #[arg(long, env = "REST", default_value = "11m", value_parser = common::settings::flags::duration)]
        rest: Duration,
    },
    /// Shows that each check can fail.
    Controls {
        #[arg(default_value = "")]
        only: String,
    },
    /// Prints the table of two files of results. A file that is missing has no rounds.
    Report {
        relight: PathBuf,
        stock: PathBuf,
        /// Also plot the recovery times to this SVG file.
        #[arg(long)]
        plot: Option<PathBuf>,
    },
}

fn main() -> Result<()> {
    match Verb::parse() {
        Verb::Run { first, rounds, seed, disk, only, skip, stock, patience, rest } => {
            let (kind, versions) = (NodeKind::chosen(), Lab::versions()?);
            let results = Lab::stage()?.with_file_name("crash-test");
            let name = format!("{}-{versions}-{disk:?}-seed-{seed}", kind.name()).to_lowercase();
            let folder_of = |node| results.join(&name).join(node);
            let folder = folder_of(if stock { "stock" } else { "relight" });
            println!("Results go to {}. Remove that to start again.", folder.display());
            let records = Campaign {
                kind,
                disk,
                seed,
                rounds: first..=rounds,
                has_relight: !stock,
                only,
                skip,
                patience,
                rest,
                folder,
            }
            .run()?;
            let records_of = |node| record::read(&folder_of(node).join(record::FILE));
            println!("\n{}", report::summary(&records_of("relight")?, &records_of("stock")?));
            let failed = records.iter().filter(|record| !record.has_passed()).count();
            ensure!(stock || failed == 0, "{failed} rounds failed");
            Ok(())
        }
        Verb::Controls { only } => controls::run(&only),
        Verb::Report { relight, stock, plot } => {
            let (relight, stock) = (record::read(&relight)?, record::read(&stock)?);
            println!("{}", report::summary(&relight, &stock));
            plot.map_or(Ok(()), |file| report::plot(&relight, &stock, &file))
        }
    }
}
