//! A copy of etcd's own executables, from the container in which it runs.
//!
//! With it, a repair needs neither the runtime nor the image, which the same cut may have damaged.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use common::disk::stored::Format;
use common::disk::{self, durable, tree};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::data::process;
use crate::member::Member;
use crate::snapshots::RESERVE_PERCENT;

const FORMAT: Format = Format { version: 1, size_limit: 64 << 10 };
const UPGRADE_TIME: Duration = Duration::from_secs(60);
const RECORD: &str = "tools.json";
/// Some images of 3.5 have only the second, which can restore too.
const RESTORERS: [&str; 2] = ["etcdutl", "etcdctl"];

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Tools {
    pub image: String,
    pub version: String,
}

impl Tools {
    fn folder() -> PathBuf {
        crate::state_folder().join("tools")
    }

    pub fn read() -> io::Result<Option<Self>> {
        durable::missing_is_fine(FORMAT.read(&Self::folder().join(RECORD)))
    }

    /// Copies the executables of the etcd that runs, unless that has been done for its image and `version`.
    pub fn save(member: &Member, version: String) -> anyhow::Result<()> {
        let tools = Self { image: member.image.clone(), version };
        // In an upgrade, the old etcd still answers for a moment after the manifest has changed.
        let is_changing = member.changed.elapsed().is_ok_and(|age| age < UPGRADE_TIME);
        if Self::read().ok().flatten().is_some_and(|saved| saved == tools || is_changing) {
            return Ok(());
        }
        let id = process::users(&member.folder())?.pop().context("cannot find etcd's process")?;
        let etcd = PathBuf::from(format!("/proc/{id}/exe"));
        let inside = fs_err::read_link(&etcd)?;
        let beside = |name| {
            etcd.with_file_name("root")
                .join(inside.strip_prefix("/").unwrap_or(&inside))
                .with_file_name(name)
        };
        let restorer = RESTORERS.map(beside).into_iter().find(|path| path.exists());
        let restorer = restorer.context("etcd's image has neither etcdutl nor etcdctl")?;

        let (folder, new) = (Self::folder(), Self::folder().with_extension("new"));
        tree::remove(&new)?;
        durable::create_folder(&new, 0o700)?;
        let size = fs_err::metadata(&etcd)?.len() + fs_err::metadata(&restorer)?.len();
        ensure!(disk::room(&new, RESERVE_PERCENT)? > size, "the disk has too little room for them");
        for (from, name) in
            [(&etcd, "etcd".as_ref()), (&restorer, restorer.file_name().unwrap_or_default())]
        {
            fs_err::copy(from, new.join(name))?;
            durable::sync(&new.join(name))?;
        }
        let mut trial = std::process::Command::new(new.join("etcd"));
        let ended = trial
            .arg("--version")
            .env_clear()
            .output()
            .context("its copy cannot be run; is the disk mounted noexec?")?;
        ensure!(ended.status.success(), "its copy ends with {}", ended.status);
        FORMAT.write(&new.join(RECORD), &tools)?;
        durable::create_folder(&folder, 0o700)?;
        durable::exchange(&new, &folder)?;
        Ok(tree::remove(&new)?)
    }

    pub fn etcd(&self) -> Command {
        command(&Self::folder().join("etcd"))
    }

    /// The tool that has the verb `snapshot restore`.
    pub fn restorer(&self) -> Command {
        let [first, second] = RESTORERS.map(|name| Self::folder().join(name));
        command(if first.exists() { &first } else { &second })
    }
}

fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    // etcd reads its flags from the environment too, and would tell systemd that this unit is ready.
    command.env_clear().kill_on_drop(true);
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole() {
        crate::testing::check_opens_whole::<Tools>(FORMAT, "tools-format-1.json");
    }
}
