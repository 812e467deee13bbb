//! The state of a daemon's systemd unit.

use crate::host::{Failure, Host};

#[derive(Clone, Copy, Debug)]
pub struct Unit {
    /// `cargo install` brings an executable without its unit.
    pub exists: bool,
    pub is_masked: bool,
    pub starts_at_boot: bool,
    pub is_active: bool,
    /// It is neither active, nor on its way up or down, nor failed.
    is_inactive: bool,
}

impl Unit {
    pub fn query(host: &Host, daemon: &str) -> Result<Self, Failure> {
        let wanted = "--property=LoadState,ActiveState,WantedBy,RequiredBy";
        let properties = host.run("systemctl", &["show", wanted, daemon])?;
        let property = |name: &str| {
            let mut lines = properties.lines();
            lines.find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
        };
        Ok(Self {
            exists: property("LoadState") != "not-found",
            is_masked: property("LoadState") == "masked",
            // `UnitFileState` would miss a unit that is wanted by a drop-in of the kubelet's unit.
            starts_at_boot: !property("WantedBy").is_empty() || !property("RequiredBy").is_empty(),
            is_active: property("ActiveState") == "active",
            is_inactive: property("ActiveState") == "inactive",
        })
    }

    /// Whether the operator does without this daemon: it does not run, and no boot would start it.
    pub fn is_off(self) -> bool {
        self.is_inactive && (self.is_masked || !self.starts_at_boot)
    }
}
