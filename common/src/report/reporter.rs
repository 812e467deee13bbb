//! The handle through which a daemon says what is wrong and what it has done.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::watch;

use super::OpenProblems;
use super::history::{self, Recorder};
use super::metrics::{Metrics, Timer};
use crate::problem::{CommonCode, Problem};
use crate::{systemd, text};

/// Clones share one state. The default has no metrics and no history, and is for tests.
#[derive(Clone, Debug, Default)]
pub struct Reporter(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    program: String,
    metrics: Option<Metrics>,
    history: Option<Recorder>,
    state: watch::Sender<State>,
}

#[derive(Debug, Default)]
pub(crate) struct State {
    /// The problems that each [`OpenProblems`] holds, by its number. The oldest comes first.
    pub(super) open: BTreeMap<u64, Vec<Problem>>,
    /// Whether the daemon has looked at everything once. Until then, "no problem" means nothing.
    pub(crate) has_passed: bool,
    /// Whether the API server has confirmed the node's name.
    pub(crate) has_found_node: bool,
}

impl Reporter {
    /// A reporter that keeps its history of repairs in `state_folder`.
    pub(crate) fn new(program: &str, state_folder: &Path, metrics: Option<Metrics>) -> Self {
        let state = watch::Sender::<State>::default();
        let history = Recorder::new(history::path(state_folder, program), state.clone());
        Self(Arc::new(Shared { program: program.into(), metrics, history: Some(history), state }))
    }

    /// The program's name, whatever its file is called.
    pub fn program(&self) -> &str {
        &self.0.program
    }

    /// Starts an empty list of problems, for one part of the daemon to keep up to date.
    pub fn open_problems(&self) -> OpenProblems {
        OpenProblems::new(self.0.state.clone())
    }

    /// The problems that all parts of the daemon have now.
    pub fn problems(&self) -> Vec<Problem> {
        // Two parts of a daemon may have found the same problem.
        let (state, mut seen) = (self.0.state.borrow(), BTreeSet::new());
        state.open.values().flatten().filter(|problem| seen.insert(*problem)).cloned().collect()
    }

    /// Logs and counts a routine change, such as a new volume.
    ///
    /// `action` and `reason` are metric labels, so they come from a small set of kebab-case words.
    pub fn changed(
        &self,
        action: &'static str,
        reason: &str,
        object: impl Display,
        message: impl Display,
    ) {
        self.log_change(action, reason, None, &object.to_string(), &message.to_string());
    }

    /// Like [`Self::changed`], for a [`Problem::repaired`]. It also goes into the history on disk, and
    /// from there to the Node as an event.
    pub fn repaired(&self, action: &'static str, reason: &str, repair: Problem) {
        self.log_change(action, reason, Some(&repair.code), &repair.object, &repair.to_string());
        if let Some(metrics) = self.metrics() {
            metrics.repairs.with_label_values(&[&repair.code]).inc();
        }
        if let Some(history) = self.history() {
            history.record(repair);
        }
    }

    fn log_change(&self, action: &str, reason: &str, code: Option<&str>, object: &str, text: &str) {
        let object = text::printable(object);
        tracing::info!(action, reason, code, object, "{}", text::printable(text));
        if let Some(metrics) = self.metrics() {
            metrics.actions.with_label_values(&[action, reason]).inc();
        }
    }

    /// Records that the daemon has just looked at everything that it is responsible for.
    pub fn pass_succeeded(&self) {
        self.0.state.send_if_modified(|state| !std::mem::replace(&mut state.has_passed, true));
        if let Some(metrics) = self.metrics() {
            let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            metrics.last_success.set(now.as_secs().try_into().unwrap_or(i64::MAX));
        }
    }

    /// Records that the API server has a Node of the name that the daemon uses.
    pub fn node_found(&self) {
        self.0.state.send_if_modified(|state| !std::mem::replace(&mut state.has_found_node, true));
    }

    /// Sets the line that `systemctl status` shows. A mistake in the settings is put before it.
    pub fn set_status(&self, line: &str) {
        match self.problems().iter().find(|problem| problem.is(CommonCode::InvalidSettings)) {
            Some(mistake) => systemd::set_status(&format!("{} {line}", mistake.message)),
            None => systemd::set_status(line),
        }
    }

    /// Whether metrics are served. If not, a figure that is costly to find can be skipped.
    pub fn has_metrics(&self) -> bool {
        self.metrics().is_some()
    }

    /// Sets the gauge `relight_NAME`.
    pub fn set_gauge(&self, name: &'static str, help: &str, value: u64) {
        if let Some(metrics) = self.metrics() {
            metrics.set_gauge(name, help, value);
        }
    }

    /// Awaits a call to the kubelet, the runtime or a plugin, and records how long it took.
    pub async fn time_socket_call<T>(&self, call: impl Future<Output = T>) -> T {
        let _timer = self.start_timer("socket");
        call.await
    }

    pub(crate) fn start_timer(&self, peer: &str) -> Option<Timer> {
        Some(self.metrics()?.requests.with_label_values(&[peer]).start_timer())
    }

    pub(crate) fn metrics(&self) -> Option<&Metrics> {
        self.0.metrics.as_ref()
    }

    pub(crate) fn history(&self) -> Option<&Recorder> {
        self.0.history.as_ref()
    }

    /// Wakes up when a problem comes or goes, after the first pass, and when a repair is on the disk.
    pub(crate) fn subscribe(&self) -> watch::Receiver<State> {
        self.0.state.subscribe()
    }
}
