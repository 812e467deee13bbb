//! `status`: lists each socket with its plugin and its state.

use std::time::Duration;

use common::api::Credential;
use common::kubelet::plugin_registry;
use common::report::{Report, Row};
use common::text::{self, brief};
use serde::Serialize;

use crate::assess::{Assessment, State, assess};
use crate::cli::Settings;
use crate::kubelet_view::KubeletClient;
use crate::look::{self, Observer};
use crate::repair_counts::RepairCounts;
use crate::{act, decide, kubelet_log};

/// A busy one-node cluster can take seconds to answer, and that is no outage.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);

/// The plugin's own fields are null if it has not answered.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Item {
    socket: String,
    r#type: Option<String>,
    name: Option<String>,
    versions: Option<Vec<String>>,
    endpoint: Option<String>,
    state: State,
    reason: String,
    #[serde(rename = "wayOut")]
    remedy: Option<String>,
    repairs: u32,
    /// The table's paths are relative to this.
    #[serde(skip)]
    root: String,
}

impl Row for Item {
    const HEADER: &[&str] = &["SOCKET", "TYPE", "NAME", "VERSIONS", "ENDPOINT", "STATE"];

    fn cells(&self) -> Vec<String> {
        let cell = |text: &Option<String>| match text {
            Some(text) => brief(text.strip_prefix(&self.root).unwrap_or(text)),
            None => "-".into(),
        };
        let (socket, state) = (Some(self.socket.clone()), Some(self.state.to_string()));
        let versions = self.versions.as_ref().map(|versions| versions.join(","));
        [&socket, &self.r#type, &self.name, &versions, &self.endpoint, &state].map(cell).into()
    }
}

pub async fn report(settings: &Settings, api: &Credential) -> anyhow::Result<Report<Item>> {
    let scan = plugin_registry::scan_all(&settings.kubelet, None)?;
    let mut problems = look::scan_problems(&scan);
    problems.extend(act::parked(&scan).map(|path| act::left_renamed(path)));
    let kubelet = look::running_kubelet(&settings.kubelet)?;
    let client = KubeletClient::new(settings, api, QUERY_TIMEOUT);
    let observation = Observer::new(client).look(scan.sockets, kubelet).await;

    let counts = RepairCounts::load(&settings.run_dir);
    let mut assessed = Vec::new();
    for (socket, assessment) in observation.sockets.iter().zip(assess(&observation)) {
        let repairs = counts.of((socket.file.id, kubelet));
        assessed.push((socket, decide::apply_repairs(socket, assessment, repairs), repairs));
    }
    let lost = assessed.iter().filter(|(_, it, _)| it.is_lost()).map(|(socket, ..)| &socket.file);
    let refusals = kubelet_log::refusals(&settings.kubelet, lost.collect()).await;

    let mut items = Vec::new();
    for (socket, assessment, repairs) in assessed {
        let Assessment { state, reason, problem } =
            assessment.with_refusal(refusals.get(&socket.file.path));
        let info = socket.plugin();
        items.push(Item {
            socket: socket.file.path.display().to_string(),
            r#type: info.map(|info| info.kind.clone()),
            name: info.map(|info| info.name.clone()),
            versions: info.map(|info| info.versions.clone()),
            endpoint: info.map(|info| info.endpoint.display().to_string()),
            state,
            reason,
            remedy: problem.as_ref().map(|problem| problem.remedy.clone()),
            repairs: repairs.done,
            root: format!("{}/", settings.kubelet.root().display()),
        });
        // An API server that is down is one problem, however many drivers it affects.
        problems.extend(problem.filter(|problem| !problems.contains(problem)));
    }
    let states: Vec<_> = items.iter().map(|item| item.state).collect();
    Ok(Report { summary: summary(&states, kubelet.is_some()), items, problems })
}

pub fn summary(states: &[State], kubelet_runs: bool) -> String {
    let registered = states.iter().filter(|state| **state == State::Registered).count();
    let sockets = text::count(states.len(), "socket");
    if kubelet_runs {
        format!("{sockets}, {registered} registered.")
    } else {
        format!("{sockets}; no kubelet runs.")
    }
}
