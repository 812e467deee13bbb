//! Reading the daemons' settings files.

use std::path::PathBuf;

use common::settings::file;

use crate::host::Host;

/// The name of the settings file that all daemons read.
pub const SHARED: &str = "relight";

pub fn path(host: &Host, name: &str) -> PathBuf {
    host.settings_folder.join(format!("{name}.env"))
}

/// What the first of the files `names` that sets `key` gives it. `None` stands for the default.
pub fn value(host: &Host, names: &[&str], key: &str) -> anyhow::Result<Option<String>> {
    for name in names {
        let text = file::read(&path(host, name))?.unwrap_or_default();
        let lines = file::parse(&text).filter_map(|(_, line)| line.ok());
        if let Some(line) = lines.filter(|line| line.key == key).last() {
            return Ok(Some(line.value.to_owned()).filter(|value| !value.is_empty()));
        }
    }
    Ok(None)
}

/// The node's name in the cluster, as the daemon `name` works it out.
pub fn node_name(host: &Host, name: &str) -> anyhow::Result<String> {
    let name = match value(host, &[name, SHARED], "RELIGHT_NODE_NAME")? {
        Some(name) => name,
        None => host.read_line("/proc/sys/kernel/hostname")?,
    };
    Ok(name.trim().to_lowercase())
}
