//! How a test's result is reported. A test that cannot run here fails like any other.

use std::time::Instant;

use libtest_mimic::Failed;

pub fn of(test: impl FnOnce() -> anyhow::Result<()>) -> Result<(), Failed> {
    let started = Instant::now();
    let result = test();
    // The summary repeats it, but that can be half an hour away.
    if let Err(error) = &result {
        println!("\n{error:#}");
    }
    print!("{:3} s, ", started.elapsed().as_secs());
    result.map_err(|error| format!("{error:#}").into())
}
