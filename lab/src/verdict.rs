//! How a test's result is reported.

use std::fmt;
use std::time::Instant;

use libtest_mimic::{Completion, Failed};

/// The error with which a test says that it cannot run here. It is listed as ignored, with the reason.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Skip {}

pub fn of(test: impl FnOnce() -> anyhow::Result<()>) -> Result<Completion, Failed> {
    let started = Instant::now();
    let result = test();
    print!("{:3} s, ", started.elapsed().as_secs());
    match result.map_err(anyhow::Error::downcast::<Skip>) {
        Ok(()) => Ok(Completion::Completed),
        Err(Ok(reason)) => Ok(Completion::ignored_with(reason)),
        Err(Err(error)) => Err(format!("{error:#}").into()),
    }
}
