//! What a daemon does about a mistake in its settings: it runs, and deletes nothing.
//!
//! An unattended node must come up whatever its files say. But the line that could not be read may
//! have been the one that protects something, so volumes, pods and folders stay until it is mended.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::logging::Lasting;

const LOOK_EVERY: Duration = Duration::from_secs(2);

static REASONS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Why this daemon may delete no volume, pod or folder, if that is so.
pub fn reason() -> Option<String> {
    let reasons = REASONS.lock().unwrap_or_else(PoisonError::into_inner);
    (!reasons.is_empty()).then(|| reasons.join("; "))
}

/// Turns safe mode on for the rest of this process, and stops the process once `files_have_changed`.
///
/// systemd then starts a new one, which reads the files again. The signal must be SIGTERM, as
/// kvm-device-plugin takes SIGINT for a stop and gives up its devices.
pub fn enter(why: String, files_have_changed: impl Fn() -> bool + Send + 'static) {
    let mut problem = Lasting::default();
    problem.set([describe(&why)]);
    REASONS.lock().unwrap_or_else(PoisonError::into_inner).push(why);

    // A thread, as the files may lie on a disk that hangs.
    let watch = move || {
        let _counted_in_the_metrics = problem;
        while !files_have_changed() {
            std::thread::sleep(LOOK_EVERY);
        }
        tracing::info!("restarting, since the settings have changed");
        kill(Pid::this(), Signal::SIGTERM)
    };
    if let Err(error) = std::thread::Builder::new().spawn(watch) {
        tracing::warn!("cannot watch the settings, so restart the daemon after an edit: {error}");
    }
}

/// How [`describe`] begins. `status` looks for it in the unit's status line.
pub(crate) const HEADLINE: &str = "no volume, pod or folder is deleted for now: ";

pub(crate) fn describe(why: &str) -> String {
    format!("{HEADLINE}{why}")
}
