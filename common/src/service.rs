//! Life under systemd: readiness, the status line and the signals to stop.
//!
//! Outside systemd the notifications do nothing.

use std::io;

use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::text;

/// Lets the units that are ordered after this one start.
pub fn ready() {
    notify(NotifyState::Ready);
}

/// Sets the line that `systemctl status` shows.
pub fn status(line: &str) {
    // A line break would begin a new instruction to systemd.
    notify(NotifyState::Status(&text::printable(line)));
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// SIGTERM and SIGINT.
#[derive(Debug)]
pub struct Stop {
    terminate: Signal,
    interrupt: Signal,
}

impl Stop {
    /// Call this before making anything that a clean stop should remove.
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    /// Runs `work` until it ends, or else until a signal comes, which gives `None`.
    pub async fn or<T>(mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            result = work => return Some(result),
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
        tracing::debug!("stopping on a signal");
        None
    }
}
