//! How a test's result is reported. A test that cannot run here fails like any other.

use std::time::Instant;

use libtest_mimic::Failed;

pub fn of(test: impl FnOnce() -> anyhow::Result<()>) -> Result<(), Failed> {
    let started = Instant::now();
    let result = test();
    print!("{:3} s, ", started.elapsed().as_secs());
    result.map_err(|error| format!("{error:#}").into())
}
