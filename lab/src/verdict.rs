//! Reports a test's result and duration. A test that cannot run on this host fails like any other.

use std::time::Instant;

use libtest_mimic::Failed;

/// Runs `test`, and converts its result for `libtest_mimic`.
pub fn of(test: impl FnOnce() -> anyhow::Result<()>) -> Result<(), Failed> {
    let started = Instant::now();
    let result = test();
    // Print the error now, because the final summary can be half an hour away.
    if let Err(error) = &result {
        println!("\n{error:#}");
    }
    print!("{:3} s, ", started.elapsed().as_secs());
    result.map_err(|error| format!("{error:#}").into())
}
