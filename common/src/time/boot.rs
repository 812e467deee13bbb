//! Reads this boot's ID and uptime from the kernel.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// For this long after power-on the node is busy with starting its pods, and routine work should yield.
pub const BUSY_BOOT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub struct Boot {
    /// What the kubelet reports as the Node's `bootID`.
    pub id: String,
    pub uptime: Duration,
}

impl Boot {
    pub fn now() -> anyhow::Result<Self> {
        Ok(Self {
            id: fs_err::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into(),
            uptime: uptime()?,
        })
    }
}

pub fn uptime() -> nix::Result<Duration> {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map(Duration::from)
}
