//! Safe mode is what a daemon does about a mistake in its settings: it runs, and deletes nothing.
//!
//! An unattended node must come up whatever its files say. But the line that could not be read may
//! be the one that protects something, so volumes, pods and folders stay until it is corrected.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use crate::problem::{CommonCode, Problem};
use crate::report::Reporter;
use crate::systemd;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Clones share one state. The default is off.
#[derive(Clone, Debug, Default)]
pub struct SafeMode {
    mistakes: Arc<Mutex<Vec<String>>>,
}

impl SafeMode {
    /// Why this daemon may delete no volume, pod or folder, if that is so.
    pub fn reason(&self) -> Option<String> {
        let mistakes = self.mistakes.lock().unwrap_or_else(PoisonError::into_inner);
        (!mistakes.is_empty()).then(|| mistakes.join("; "))
    }

    /// Turns safe mode on for the rest of this process, and stops the process once `files_have_changed`.
    ///
    /// systemd then starts a new one, which reads the files again.
    pub fn enter(
        &self,
        reporter: &Reporter,
        mistake: String,
        files_have_changed: impl Fn() -> bool + Send + 'static,
    ) {
        let mut problem = reporter.open_problems();
        let daemon = reporter.program();
        let message = format!(
            "{daemon} deletes no volume, pod or folder for now, because of a mistake: {mistake}."
        );
        let remedy = format!("Correct that, and {daemon} restarts by itself.");
        problem.set([Problem::error(CommonCode::InvalidSettings, daemon, message, remedy)]);
        self.mistakes.lock().unwrap_or_else(PoisonError::into_inner).push(mistake);

        // This is a thread and not a task, because the files may be on a disk that hangs.
        let watch = move || {
            let _stays_open = problem;
            while !files_have_changed() {
                std::thread::sleep(CHECK_INTERVAL);
            }
            systemd::restart("the settings have changed");
        };
        if let Err(error) = std::thread::Builder::new().spawn(watch) {
            tracing::warn!(
                "cannot watch the settings, so restart the daemon after an edit: {error}"
            );
        }
    }
}
