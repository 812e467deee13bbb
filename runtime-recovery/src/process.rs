//! containerd's own process: its executable, and the settings with which it reaches registries.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use common::child;
use tokio::net::UnixStream;
use tokio::process::Command;
use toml::{Table, Value};

/// Where containerd 2 looks for the mirrors and certificates of registries, unless it is told otherwise.
const DEFAULT_HOSTS_FOLDERS: &str = "/etc/containerd/certs.d:/etc/docker/certs.d";
const DUMP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Process {
    /// `/proc/PID`.
    folder: PathBuf,
    pub program: PathBuf,
}

impl Process {
    /// The process that serves `socket`, if it is containerd.
    pub async fn behind(socket: &Path) -> Option<Self> {
        let id = UnixStream::connect(socket).await.ok()?.peer_cred().ok()?.pid()?;
        let folder = PathBuf::from(format!("/proc/{id}"));
        let executable = fs_err::read_link(folder.join("exe")).ok()?;
        // In k3s, `containerd` is a link to an executable of another name, which lies beside it.
        let program = executable.with_file_name("containerd");
        // After an upgrade, the kernel gives the name of the file that was replaced as "NAME (deleted)".
        let name = executable.to_str()?.trim_end_matches(" (deleted)");
        (program.canonicalize().ok()? == Path::new(name)).then_some(Self { folder, program })
    }

    /// The `ctr` that lies beside containerd, with containerd's environment and so with its proxy.
    pub fn ctr(&self) -> anyhow::Result<Command> {
        let ctr = self.program.with_file_name("ctr");
        ensure!(ctr.exists(), "there is no {}", ctr.display());
        self.command(&ctr)
    }

    /// The folder with the mirrors and certificates that containerd would use for the registry `host`.
    pub async fn hosts_folder(&self, host: &str) -> anyhow::Result<PathBuf> {
        let mut dump = self.command(&self.program)?;
        dump.args(self.list("cmdline")?.iter().skip(1)).args(["config", "dump"]);
        let settings = child::output(dump.stdout(Stdio::piped()), DUMP_TIMEOUT).await?;
        hosts_folder(&settings.parse().context("cannot read containerd's settings")?, host)
    }

    fn command(&self, program: &Path) -> anyhow::Result<Command> {
        let mut command = Command::new(program);
        command.env_clear().current_dir(self.folder.join("cwd"));
        let environment = self.list("environ")?;
        command.envs(environment.iter().filter_map(|it| it.to_str()?.split_once('=')));
        Ok(command)
    }

    /// One of the files in which the kernel ends each item with a NUL.
    fn list(&self, file: &str) -> io::Result<Vec<OsString>> {
        let content = fs_err::read(self.folder.join(file))?;
        let items = content.strip_suffix(&[0]).unwrap_or(&content).split(|byte| *byte == 0);
        Ok(items.map(|item| OsString::from_vec(item.into())).collect())
    }
}

/// Fails if `ctr` would go past a mirror that containerd uses.
fn hosts_folder(settings: &Table, host: &str) -> anyhow::Result<PathBuf> {
    let registry = ["io.containerd.cri.v1.images", "io.containerd.grpc.v1.cri"]
        .iter()
        .find_map(|plugin| settings.get("plugins")?.get(plugin)?.get("registry"));
    let mirrors = registry.and_then(|it| it.get("mirrors"));
    ensure!(
        mirrors.is_none_or(|mirrors| mirrors.get(host).or(mirrors.get("*")).is_none()),
        "its mirror is set in containerd's `registry.mirrors`, which ctr cannot use"
    );
    let folders = registry.and_then(|it| it.get("config_path")).and_then(Value::as_str);
    let folders = folders.filter(|it| !it.is_empty()).unwrap_or(DEFAULT_HOSTS_FOLDERS);
    let folders: Vec<_> = folders.split(':').map(Path::new).collect();
    // containerd takes the first that has an entry for the host. It also accepts HOST_PORT_ for HOST:PORT.
    let entries = [host, &format!("{}_", host.replace(':', "_")), "_default"];
    let first = folders.iter().find(|folder| entries.iter().any(|it| folder.join(it).exists()));
    Ok(first.or(folders.first()).context("`config_path` is empty")?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ctr_gets_the_mirrors_that_containerd_uses_or_does_not_run() {
        let second = tempfile::tempdir().unwrap();
        fs_err::create_dir(second.path().join("a.test_5000_")).unwrap();
        let settings = format!(
            "[plugins.'io.containerd.grpc.v1.cri'.registry]\nconfig_path = '/first:{}'\nmirrors.'c.test'.endpoint = []",
            second.path().display()
        );
        let folder = |host| hosts_folder(&settings.parse().unwrap(), host);
        assert_eq!(folder("a.test:5000").unwrap(), second.path());
        assert_eq!(folder("b.test").unwrap(), Path::new("/first"));
        assert!(folder("c.test").unwrap_err().to_string().contains("registry.mirrors"));
    }
}
