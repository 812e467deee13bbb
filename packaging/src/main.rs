//! `relight-generate install ROOT DAEMON` writes the files that are made from a daemon's types, and
//! `relight-generate reference` and `relight-generate troubleshooting` print those pages of the manual.

mod interface;
mod manual;
mod reference;
mod settings;
mod troubleshooting;

use std::path::Path;

use anyhow::{Context, Result, bail};
use clap_complete::Shell;
use common::problem::Code;
use common::program::Daemon;
use common::report::print;

/// A program as its own types describe it.
struct Program {
    command: clap::Command,
    /// The name and the description of each problem that only this program has.
    codes: Vec<(&'static str, &'static str)>,
}

impl Program {
    fn of<D: Daemon>() -> Self {
        Self { command: common::program::command::<D>(), codes: D::Code::catalog() }
    }
}

fn main() -> Result<()> {
    let programs = [
        Program::of::<csi_plugin::Cli>(),
        Program::of::<kvm_device_plugin::Cli>(),
        Program::of::<plugin_watcher::Cli>(),
        Program::of::<orphan_reaper::Cli>(),
        Program::of::<pod_recovery::Cli>(),
    ];
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        ["install", root, name] => {
            let mut commands = programs.into_iter().map(|program| program.command);
            let command = commands.find(|command| command.get_name() == *name);
            install(Path::new(root), command.with_context(|| format!("there is no {name}"))?)
        }
        ["reference"] => Ok(print(&reference::page(&programs))?),
        ["troubleshooting"] => Ok(print(&troubleshooting::page(&programs))?),
        _ => bail!("give `install ROOT DAEMON`, `reference` or `troubleshooting`"),
    }
}

fn install(root: &Path, mut command: clap::Command) -> Result<()> {
    let write = |path: String, content: &[u8]| {
        let path = root.join(path);
        fs_err::create_dir_all(common::disk::durable::parent(&path))?;
        fs_err::write(path, content)
    };
    let name = command.get_name().to_owned();
    write(format!("usr/share/man/man1/{name}.1"), &manual::page(&command)?)?;
    let settings = format!("etc/relight/{name}.env");
    if command.find_subcommand("run").is_some() && root.join(&settings).symlink_metadata().is_err()
    {
        write(settings, settings::file(&command).as_bytes())?;
    }
    for (shell, path) in [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
        (Shell::Zsh, format!("zsh/site-functions/_{name}")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut script);
        write(format!("usr/share/{path}"), &script)?;
    }
    Ok(())
}
