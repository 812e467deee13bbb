//! Reads and sets the kernel's clock.

use std::io;
use std::time::{SystemTime, UNIX_EPOCH};

use nix::errno::Errno;
use nix::libc;
use nix::time::{ClockId, clock_settime};
use rustix::thread::{CapabilitySet, capabilities};

/// The kernel's estimate of its own error has this value, in microseconds, unless a time service lowers it.
const UNKNOWN_ERROR: libc::c_long = 16_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub now: SystemTime,
    pub is_synchronized: bool,
}

/// This is a trait so that no test has to touch the real clock.
pub trait Clock {
    fn read(&self) -> io::Result<Reading>;
    fn can_be_set(&self) -> io::Result<bool>;
    fn set(&self, time: SystemTime) -> io::Result<()>;
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn read(&self) -> io::Result<Reading> {
        // timedatectl uses the same test. The flag STA_UNSYNC would not do, because chrony leaves it
        // set unless it has `rtcsync`.
        let is_synchronized = maximum_error()? < UNKNOWN_ERROR;
        Ok(Reading { now: SystemTime::now(), is_synchronized })
    }

    fn can_be_set(&self) -> io::Result<bool> {
        Ok(capabilities(None)?.effective.contains(CapabilitySet::SYS_TIME))
    }

    fn set(&self, time: SystemTime) -> io::Result<()> {
        let since_epoch = time.duration_since(UNIX_EPOCH).map_err(io::Error::other)?;
        Ok(clock_settime(ClockId::CLOCK_REALTIME, since_epoch.into())?)
    }
}

#[allow(unsafe_code, reason = "neither nix nor rustix wraps adjtimex")]
fn maximum_error() -> nix::Result<libc::c_long> {
    // SAFETY: The struct has only integers, so all zeros is a valid value.
    let mut state: libc::timex = unsafe { std::mem::zeroed() };
    // SAFETY: The pointer is valid for the call. As `modes` is zero, the kernel changes nothing.
    Errno::result(unsafe { libc::adjtimex(&raw mut state) })?;
    Ok(state.maxerror)
}
