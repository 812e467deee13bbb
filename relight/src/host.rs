//! The machine that `relight` works on: its files, and running its programs with a time limit.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use common::problem::{CommonCode, Problem};
use common::systemd::Unit;
use common::text;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::code::Code;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const OUTPUT_LIMIT: u64 = 64 << 20;

#[derive(Clone, Debug)]
pub struct Host {
    /// `/`, except in tests.
    pub root: PathBuf,
    pub settings_folder: PathBuf,
    /// The folders with programs, in the form of `PATH`.
    pub search_path: OsString,
    pub timeout: Duration,
}

/// A command that gave no usable answer.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("`{command}` did not end within {}", humantime::format_duration(*timeout))]
    TimedOut { command: String, timeout: Duration },
    /// A daemon's exit code 2.
    #[error("{why}")]
    BadSettings { why: String },
    #[error("`{command}` failed: {why}")]
    Failed { command: String, why: String },
}

impl Host {
    pub fn this_machine(timeout: Duration) -> Self {
        Self {
            root: "/".into(),
            settings_folder: common::settings::folder(),
            search_path: std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into()),
            timeout,
        }
    }

    /// Where the absolute `path` is on this host.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    /// A one-line file of the kernel's.
    pub fn read_line(&self, path: &str) -> io::Result<String> {
        Ok(fs_err::read_to_string(self.path(path))?.trim().into())
    }

    /// Like a shell, but it ignores relative folders: root must not run what lies in its working folder.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        let mut paths = std::env::split_paths(&self.search_path).map(|folder| folder.join(name));
        paths.find(|path| path.is_absolute() && path.is_file())
    }

    /// The standard output of a command that has to exit 0.
    pub fn run(&self, program: &str, arguments: &[&str]) -> Result<String, Failure> {
        self.execute(program, arguments)?.output_if(&[0])
    }

    pub fn unit(&self, daemon: &str) -> Result<Unit, Failure> {
        Ok(Unit::parse(&self.run("systemctl", &["show", Unit::PROPERTIES, daemon])?))
    }

    /// Runs a command to its end, whatever its exit code.
    pub fn execute(&self, program: &str, arguments: &[&str]) -> Result<Finished, Failure> {
        let command = [&[program], arguments].concat().join(" ");
        match self.spawn_and_wait(program, arguments) {
            Ok(Some((status, [stdout, stderr]))) => {
                // Relight's programs begin an error with their own name, which the command has already.
                let error = stderr.strip_prefix(&format!("{program}: ")).unwrap_or(&stderr);
                Ok(Finished { command, status, stdout, stderr: error.trim().into() })
            }
            Ok(None) => Err(Failure::TimedOut { command, timeout: self.timeout }),
            Err(error) => Err(Failure::Failed { command, why: error.to_string() }),
        }
    }

    /// `None` after the time limit.
    fn spawn_and_wait(
        &self,
        program: &str,
        arguments: &[&str],
    ) -> io::Result<Option<(ExitStatus, [String; 2])>> {
        let path = self.find_program(program).ok_or(io::Error::other("it is not installed"))?;
        // Unlike a pipe, a file in memory needs no reader, and it works when the disk is full.
        let capture = || memfd_create(program, MemfdFlags::CLOEXEC).map(File::from);
        let (stdout, stderr) = (capture()?, capture()?);
        let mut child = Command::new(path)
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()?;
        let started = Instant::now();
        while started.elapsed() < self.timeout {
            if let Some(status) = child.try_wait()? {
                return Ok(Some((status, [read_back(stdout)?, read_back(stderr)?])));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        // It is not waited for, because a process that is stuck on a dead disk outlasts SIGKILL.
        child.kill()?;
        Ok(None)
    }
}

fn read_back(mut file: File) -> io::Result<String> {
    let mut content = Vec::new();
    file.rewind()?;
    file.take(OUTPUT_LIMIT).read_to_end(&mut content)?;
    Ok(text::decode(&content))
}

#[derive(Debug)]
pub struct Finished {
    pub command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The standard output, if the exit code is one of `codes`.
    pub fn output_if(self, codes: &[i32]) -> Result<String, Failure> {
        if self.status.code().is_some_and(|code| codes.contains(&code)) {
            return Ok(self.stdout);
        }
        let words = self.stderr.split_whitespace().collect::<Vec<_>>().join(" ");
        let why = if words.is_empty() { self.status.to_string() } else { words };
        Err(Failure::Failed { command: self.command, why: text::shorten(&why, 1000) })
    }
}

impl Failure {
    /// This failure as an error of `object`. `effect` continues "..., so", as in "its state is unknown".
    pub fn problem(&self, object: &str, effect: &str) -> Problem {
        match self {
            Self::TimedOut { .. } => Problem::error(
                Code::CommandTimedOut,
                object,
                format!("{self}, so {effect}."),
                "Look for a disk that hangs. If the node is only slow, give a longer --timeout.",
            )
            .with_command("dmesg --level=err,warn"),
            // It names no daemon, so that a mistake in the shared file is the same problem for all.
            Self::BadSettings { why } => Problem::error(
                CommonCode::InvalidSettings,
                "settings",
                format!("The settings have a mistake: {why}."),
                "Correct it. Until then, the daemons that read it delete nothing.",
            ),
            Self::Failed { command, why } => Problem::error(
                Code::CommandFailed,
                object,
                format!("`{command}` failed ({why}), so {effect}."),
                "Correct the cause, and try again.",
            ),
        }
    }
}

/// Calls `work` for all `items` at once, so that the time limits of several commands do not add up.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results.map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}
