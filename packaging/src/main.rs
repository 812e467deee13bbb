//! `relight-generate install ROOT DAEMON` writes the files that are made from a daemon's interface,
//! and `relight-generate reference DAEMON...` prints `docs/reference.md`.

mod manual;
mod reference;
mod settings;

use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail, ensure};
use clap_complete::Shell;
use common::interface::{self, Verb};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        ["install", root, daemon] => install(Path::new(root), &describe(daemon)?),
        ["reference", daemons @ ..] => {
            let daemons =
                daemons.iter().map(|daemon| describe(daemon)).collect::<Result<Vec<_>>>()?;
            Ok(common::report::print(&reference::page(&daemons))?)
        }
        _ => bail!("give `install ROOT DAEMON` or `reference DAEMON...`"),
    }
}

fn describe(executable: &str) -> Result<Verb> {
    let output = Command::new(executable).arg(interface::FLAG).output()?;
    ensure!(output.status.success(), "{executable} does not describe itself");
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn install(root: &Path, daemon: &Verb) -> Result<()> {
    let write = |path: String, content: &[u8]| {
        let path = root.join(path);
        fs_err::create_dir_all(common::durable::parent(&path))?;
        fs_err::write(path, content)
    };
    let name = &daemon.name;
    write(format!("usr/share/man/man1/{name}.1"), &manual::page(daemon)?)?;
    for (shell, path) in [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
        (Shell::Zsh, format!("zsh/site-functions/_{name}")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut manual::command(daemon), name, &mut script);
        write(format!("usr/share/{path}"), &script)?;
    }
    let settings = format!("etc/relight/{name}.env");
    if root.join(&settings).symlink_metadata().is_err() {
        write(settings, settings::file(daemon).as_bytes())?;
    }
    Ok(())
}
