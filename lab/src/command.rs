//! Runs commands and captures their output.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

#[derive(Debug)]
pub struct Output {
    /// The exit code, or `None` if a signal ended the command.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Fails unless the command exited with `code` and printed `words` on either stream.
    pub fn expect(self, code: i32, words: &str) -> Result<Self> {
        let has_words = self.stdout.contains(words) || self.stderr.contains(words);
        ensure!(
            self.code == Some(code) && has_words,
            "expected exit code {code} and {words:?}, and got {self:#?}"
        );
        Ok(self)
    }
}

/// Runs a command with `input` on its standard input. Any exit code is accepted.
pub fn attempt(command: &mut Command, input: &[u8]) -> Result<Output> {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().with_context(|| format!("cannot run {piped:?}"))?;
    let stdin = child.stdin.take();
    let output = std::thread::scope(|scope| {
        // A write error is ignored: if the command stopped reading, its own output says why.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
        child.wait_with_output()
    })?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    Ok(Output {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    })
}

/// Runs a command that must exit with 0, and returns its standard output.
pub fn run(command: &mut Command, input: &[u8]) -> Result<String> {
    let output = attempt(command, input)?;
    let arguments: Vec<_> = command.get_args().collect();
    ensure!(
        output.code == Some(0),
        "{arguments:?} ended with {:?}:\n{}\n{}",
        output.code,
        output.stdout,
        output.stderr
    );
    Ok(output.stdout)
}

/// Runs `script` with `sh -e` where this process runs, which may be the host or the node.
pub fn sh(script: &str) -> Result<String> {
    run(Command::new("sh").args(["-ec", script]), b"")
}
