//! Runs another program, with a time limit.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::process::Command;
use tokio::time::timeout;

use crate::text;

/// Runs `command`, and returns its standard output if that is piped. An error quotes one line of its errors.
pub async fn output(command: &mut Command, limit: Duration) -> anyhow::Result<String> {
    let program = command.as_std().get_program().display().to_string();
    let child = command.stdin(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true).spawn();
    let ended =
        timeout(limit, child.with_context(|| format!("cannot run {program}"))?.wait_with_output());
    let output = ended.await.with_context(|| format!("{program} has not ended in {limit:?}"))??;
    let errors = String::from_utf8_lossy(&output.stderr);
    // Go's programs end an error with a hint or a stack trace.
    let is_cause = |line: &&str| line.starts_with("error") || line.starts_with("panic:");
    let cause = errors.lines().find(is_cause).or(errors.lines().last()).unwrap_or_default();
    ensure!(output.status.success(), text::shorten(cause, 400));
    Ok(String::from_utf8(output.stdout)?)
}
