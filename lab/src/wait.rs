//! Polls until a condition holds, so that tests need no fixed sleeps.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Only a failure takes this long, so it is generous enough for the slowest node on a busy host.
pub const TIMEOUT: Duration = Duration::from_secs(240);

/// Repeats `attempt` until it succeeds. Its last error says what was seen instead.
pub fn until<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    within(TIMEOUT, what, attempt)
}

/// Like [`until`], with the given `timeout`.
pub fn within<T>(
    timeout: Duration,
    what: &str,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed() > timeout => {
                return Err(error).context(format!("gave up waiting until {what}"));
            }
            Err(_) => std::thread::sleep(
                (started.elapsed() / 10)
                    .clamp(Duration::from_millis(5), Duration::from_millis(250)),
            ),
        }
    }
}
