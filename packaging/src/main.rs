//! Generates the files that describe Relight's programs from their own types, so that the two agree.
//!
//! `relight-generate install ROOT PROGRAM` writes a man page, shell completions and a settings file.
//! `relight-generate reference` and `relight-generate troubleshooting` print those pages of the manual.

mod interface;
mod manual;
mod program;
mod reference;
mod settings;
mod troubleshooting;

use std::path::Path;

use anyhow::{Context, Result, bail};
use clap_complete::Shell;
use common::report::print;

use crate::program::{Program, is_daemon};

fn main() -> Result<()> {
    let programs = Program::all();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        ["install", root, name] => {
            let mut commands = programs.into_iter().map(|program| program.command);
            let command = commands.find(|command| command.get_name() == *name);
            install(Path::new(root), command.with_context(|| format!("there is no {name}"))?)
        }
        ["reference"] => Ok(print(&reference::page(&programs))?),
        ["troubleshooting"] => Ok(print(&troubleshooting::page(&programs))?),
        _ => bail!("give `install ROOT PROGRAM`, `reference` or `troubleshooting`"),
    }
}

/// Writes the generated files of one program under `root`.
fn install(root: &Path, mut command: clap::Command) -> Result<()> {
    let write = |path: String, content: &[u8]| {
        let path = root.join(path);
        fs_err::create_dir_all(common::disk::durable::parent(&path))?;
        fs_err::write(path, content)
    };
    let name = command.get_name().to_owned();
    write(format!("usr/share/man/man1/{name}.1"), &manual::page(&command)?)?;
    let settings = format!("etc/relight/{name}.env");
    // `make install` on a live node must keep the operator's settings.
    if is_daemon(&command) && root.join(&settings).symlink_metadata().is_err() {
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
