//! The cluster and its one node.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::command::{self, Output};
use crate::wait;

pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab");
pub const NODE: &str = "node1";
pub const DAEMONS: [&str; 5] =
    ["csi-plugin", "kvm-device-plugin", "plugin-watcher", "orphan-reaper", "pod-recovery"];

/// A running lab. Dropping it takes it down; if this process is killed, `lab session` does.
#[derive(Debug)]
pub struct Lab(());

impl Lab {
    /// A stock node.
    pub fn up() -> Result<Self> {
        lab(&["up"])?;
        Ok(Self(()))
    }

    /// Where `make` has laid Relight out.
    pub fn stage() -> Result<PathBuf> {
        std::env::var_os("RELIGHT_LAB_STAGE")
            .map(PathBuf::from)
            .context("run this through make, which builds what it needs")
    }

    /// Copies Relight's files to the node, and starts nothing.
    pub fn put_relight(&self) -> Result<()> {
        lab(&["install", &Self::stage()?.to_string_lossy()]).map(drop)
    }

    /// Installs and starts Relight, as the README tells a user to.
    pub fn install(&self) -> Result<()> {
        self.put_relight()?;
        self.start_relight()
    }

    pub(crate) fn start_relight(&self) -> Result<()> {
        self.sh("csi-plugin setup --kubeconfig /etc/kubernetes/admin.conf")?;
        self.sh(&format!("systemctl enable --now {} && sync -f /", DAEMONS.join(" ")))?;
        wait::until("the scheduler knows the pool's capacity", || {
            ensure!(!self.list("csistoragecapacities -A")?.is_empty(), "there is none");
            Ok(())
        })
    }

    /// Runs `script` on the node, as root. It has to succeed.
    pub fn sh(&self, script: &str) -> Result<String> {
        lab(&["run", "sh", "-ec", script])
    }

    /// Runs `script` on the node, with `input` on its standard input.
    pub fn sh_with(&self, script: &str, input: &str) -> Result<String> {
        command::run(Command::new(SCRIPT).args(["run", "sh", "-ec", script]), input.as_bytes())
    }

    pub fn try_sh(&self, script: &str) -> Result<Output> {
        command::attempt(Command::new(SCRIPT).args(["run", "sh", "-ec", script]), b"")
    }

    pub fn put(&self, file: &Path, to: &str) -> Result<()> {
        lab(&["put", &file.to_string_lossy(), to]).map(drop)
    }

    /// Runs kubectl with `line`, which is split at spaces.
    pub fn kubectl(&self, line: &str) -> Result<String> {
        self.kubectl_with(&line.split(' ').collect::<Vec<_>>(), b"")
    }

    pub fn kubectl_with(&self, arguments: &[&str], input: &[u8]) -> Result<String> {
        // `kubectl delete` would wait for ever on a finalizer.
        command::run(
            Command::new("timeout")
                .args(["--foreground", "300", SCRIPT, "kubectl"])
                .args(arguments),
            input,
        )
    }

    pub fn get(&self, what: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))?)?)
    }

    pub fn list(&self, what: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(what)?["items"].take())?)
    }

    /// What `unit` has logged in this boot.
    pub fn journal(&self, unit: &str) -> Result<String> {
        self.sh(&format!("journalctl --sync; journalctl -q -b $(tr -d - </proc/sys/kernel/random/boot_id) -o cat _SYSTEMD_UNIT={unit}.service"))
    }

    pub fn await_log(&self, unit: &str, words: &str) -> Result<String> {
        wait::until(&format!("{unit} logs {words:?}"), || {
            let journal = self.journal(unit)?;
            let line = journal.lines().find(|line| line.contains(words));
            line.map(String::from)
                .with_context(|| format!("its last line is {:?}", journal.lines().last()))
        })
    }

    /// Cuts the power: unsynced writes, mounts and processes are lost.
    pub fn cut(&self) -> Result<()> {
        lab(&["cut"]).map(drop)
    }

    /// With the node off, runs `script` in the root folder of its disk.
    pub fn on_disk(&self, script: &str) -> Result<String> {
        lab(&["disk", "sh", "-ec", script])
    }

    pub fn boot(&self) -> Result<()> {
        self.boot_without(&[])
    }

    /// Boots with `units` masked, for this one boot.
    pub fn boot_without(&self, units: &[&str]) -> Result<()> {
        lab(&[&["boot"], units].concat()).map(drop)
    }

    /// Takes every block that is free, as a log that runs away would.
    pub fn fill_disk(&self) -> Result<()> {
        let script = "file=/var/tmp/filler; : >>$file
            for step in 1G 64M 4M 256K 16K 4K; do
                while fallocate -o $(stat -c %s $file) -l $step $file 2>/dev/null; do :; done
            done";
        self.sh(script).map(drop)
    }

    pub fn free_disk(&self) -> Result<()> {
        self.sh("rm /var/tmp/filler").map(drop)
    }

    pub fn set_api(&self, up: bool) -> Result<()> {
        lab(&["api", if up { "start" } else { "stop" }]).map(drop)
    }

    /// Waits until the kubelet of this boot has told the API server that the node is Ready.
    pub fn await_node(&self) -> Result<()> {
        let boot = self.sh("cat /proc/sys/kernel/random/boot_id")?;
        wait::until("the Node is Ready in this boot", || {
            let node = self.get(&format!("node/{NODE}"))?;
            ensure!(
                node["status"]["nodeInfo"]["bootID"] == boot.as_str(),
                "it has the last boot's ID"
            );
            ensure!(crate::pods::has_condition(&node, "Ready"), "it is not Ready");
            Ok(())
        })
    }

    /// Cuts the power once the node's own files are on its disk, and boots.
    pub fn power_cycle(&self) -> Result<()> {
        self.sh("sync -f /")?;
        self.cut()?;
        self.boot()
    }

    /// Saves the journal of every boot, and the cluster's objects, whether the node is on or off.
    pub fn save_evidence(&self, name: &str) -> Result<PathBuf> {
        let folder = Self::stage()?.with_file_name("lab-failures").join(name.replace("::", "-"));
        self.save_evidence_in(&folder)?;
        Ok(folder)
    }

    pub fn save_evidence_in(&self, folder: &Path) -> Result<()> {
        fs_err::create_dir_all(folder)?;
        let journal = self
            .sh("journalctl --merge -o short-precise")
            .or_else(|_| self.on_disk("journalctl -D var/log/journal -o short-precise"));
        let objects = self.kubectl(
            "get nodes,pods,pvc,pv,csistoragecapacities,events -A -o wide --request-timeout=10s",
        );
        for (file, content) in [("journal.txt", journal), ("objects.txt", objects)] {
            fs_err::write(folder.join(file), content.unwrap_or_else(|error| format!("{error:#}")))?;
        }
        Ok(())
    }

    /// With the node off, copies its disk.
    pub fn save_disk(&self, file: &Path) -> Result<()> {
        lab(&["save-disk", &file.to_string_lossy()]).map(drop)
    }

    pub fn kubernetes_version() -> Result<String> {
        lab(&["version"])
    }

    /// Why KVM cannot be tried on this machine, if it cannot.
    pub fn why_no_kvm() -> Option<String> {
        fs_err::File::open("/dev/kvm")
            .err()
            .map(|error| format!("this machine has no usable KVM ({error})"))
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if let Err(error) = lab(&["down"]) {
            println!("cannot take the lab down: {error:#}");
        }
    }
}

pub(crate) fn lab(arguments: &[&str]) -> Result<String> {
    command::run(Command::new(SCRIPT).args(arguments), b"")
}
