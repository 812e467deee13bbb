//! The `relight` executable. Its code is in the library of the same name.

use clap::Parser;

fn main() -> std::process::ExitCode {
    common::program::exit_code("relight", relight::Cli::parse().execute())
}
