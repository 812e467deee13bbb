//! Runs `lab/test-plugin.py` on the node under systemd, to stand in for other vendors' plugins.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::manifests::with;
use crate::{Lab, wait};

const PROGRAM: &str = include_str!("../test-plugin.py");
pub const REGISTRY: &str = "/var/lib/kubelet/plugins_registry";

/// Describes a plugin whose socket is called `id` in the kubelet's registry. That socket is also
/// its endpoint.
pub fn plugin(id: &str, kind: &str, name: &str, versions: &[&str]) -> Value {
    json!({"socket": format!("{REGISTRY}/{id}"), "type": kind, "name": name, "versions": versions})
}

pub fn csi(id: &str) -> Value {
    plugin(id, "CSIPlugin", &format!("{id}.example.com"), &["1.0.0"])
}

pub fn device(id: &str) -> Value {
    plugin(id, "DevicePlugin", &format!("example.com/{id}"), &["v1beta1"])
}

/// Makes the plugin misbehave in the way that `lab/test-plugin.py` calls `quirk`.
pub fn quirky(plugin: Value, quirk: &str) -> Value {
    with(plugin, "quirk", json!(quirk))
}

/// Installs `plugins` as `unit`, which starts after the kubelet in every boot and logs to
/// `/run/UNIT.log`.
pub fn enable(lab: &Lab, unit: &str, plugins: &[Value]) -> Result<()> {
    lab.sh_with("cat >/etc/test-plugin.py", PROGRAM)?;
    lab.sh_with(&format!("cat >/etc/{unit}.json"), &json!(plugins).to_string())?;
    let file = format!(
        "[Unit]\nAfter=kubelet.service\nStartLimitIntervalSec=0\n[Install]\nWantedBy=multi-user.target\n\
         [Service]\nExecStart=/usr/bin/python3 /etc/test-plugin.py /etc/{unit}.json\n\
         StandardOutput=append:/run/{unit}.log\nRestart=always\nRestartSec=1\n"
    );
    let script = format!(
        "cat >/etc/systemd/system/{unit}.service; systemctl enable --now {unit}; sync -f /"
    );
    lab.sh_with(&script, &file).map(drop)
}

/// Plugins that run in a transient unit, and so do not come back after a boot.
pub struct Vendor<'a> {
    lab: &'a Lab,
    unit: String,
}

impl<'a> Vendor<'a> {
    pub fn start(lab: &'a Lab, plugins: &[Value]) -> Result<Self> {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let unit = format!("vendor-{}", STARTED.fetch_add(1, Ordering::Relaxed));
        lab.sh_with("cat >/run/test-plugin.py", PROGRAM)?;
        let start = format!(
            "cat >/run/{unit}.json; systemd-run --collect -p LimitNOFILE=8192 -u {unit} /usr/bin/python3 /run/test-plugin.py /run/{unit}.json"
        );
        lab.sh_with(&start, &json!(plugins).to_string())?;
        lab.await_log(&unit, "ready")?;
        Ok(Self { lab, unit })
    }

    /// Returns one line for each call that the plugins have received, as "ID EVENT".
    pub fn log(&self) -> Result<String> {
        self.lab.journal(&self.unit)
    }

    /// Counts the lines of [`Self::log`] that equal `event`.
    pub fn count(&self, event: &str) -> Result<usize> {
        Ok(self.log()?.lines().filter(|line| *line == event).count())
    }

    pub fn await_count(&self, event: &str, times: usize) -> Result<()> {
        wait::until(&format!("{event} has happened {times} times"), || {
            ensure!(self.count(event)? >= times, "{}", self.log()?);
            Ok(())
        })
    }

    /// Stops the plugins, and leaves their dead sockets behind.
    pub fn kill(&self) -> Result<()> {
        self.lab.sh(&format!("systemctl stop {}", self.unit)).map(drop)
    }

    /// Stops the plugins, and removes their sockets.
    pub fn remove(self) -> Result<()> {
        self.kill()?;
        self.lab
            .sh(&format!(
                "grep -o '\"socket\":\"[^\"]*' /run/{}.json | cut -d'\"' -f4 | xargs rm -f",
                self.unit
            ))
            .map(drop)
    }
}
