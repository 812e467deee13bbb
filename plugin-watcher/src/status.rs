//! `status`: each socket, its plugin and its state.

use std::time::Duration;

use common::legacy::Report;
use common::report::Row;
use common::text;
use common::text::brief;
use serde::Serialize;

use crate::assess::{State, assess};
use crate::cli::Settings;
use crate::look::{self, Observer};
use crate::repairs::Tally;
use crate::{decide, kubelet_log, walk};

/// What the plugin says of itself is null if it has not said.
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
    way_out: Option<&'static str>,
    repairs: u32,
    /// The table's paths are relative to this.
    #[serde(skip)]
    root: String,
}

impl Row for Item {
    const HEADER: &[&str] = &["SOCKET", "TYPE", "NAME", "VERSIONS", "ENDPOINT", "STATE"];

    fn cells(&self) -> Vec<String> {
        let cell = |text: Option<&str>| {
            text.map_or_else(
                || "-".into(),
                |text| brief(text.strip_prefix(&self.root).unwrap_or(text)),
            )
        };
        let versions = self.versions.as_ref().map(|versions| versions.join(","));
        let plugin = [
            self.r#type.as_deref(),
            self.name.as_deref(),
            versions.as_deref(),
            self.endpoint.as_deref(),
        ];
        [cell(Some(&self.socket))]
            .into_iter()
            .chain(plugin.map(cell))
            .chain([self.state.name().into()])
            .collect()
    }
}

pub async fn report(settings: &Settings) -> anyhow::Result<Report<Item>> {
    let walk = walk::walk(&settings.kubelet, None)?;
    let kubelet = look::kubelet_identity(&settings.kubelet)?;
    let sight =
        Observer::new(settings, Duration::from_millis(1500)).look(walk.sockets, kubelet).await;
    let tally = Tally::load(&settings.run_dir);

    let mut report = Report { attention: walk.errors, ..Report::default() };
    report.warnings.extend(walk.parked.iter().map(|path| {
        format!("{} is left from a repair; `plugin-watcher run` sees to it", path.display())
    }));
    let judged = sight.sockets.iter().zip(assess(&sight)).map(|(socket, finding)| {
        let repairs = tally.of((socket.found.identity, kubelet));
        (socket, decide::correct(finding, repairs), repairs)
    });
    let judged: Vec<_> = judged.collect();
    let unexplained = judged.iter().filter(|(_, finding, _)| finding.is_unexplained());
    let refusals =
        kubelet_log::refusals(&settings.kubelet, unexplained.map(|it| &it.0.found).collect()).await;
    for (socket, finding, repairs) in judged {
        let finding = finding.with_refusal(refusals.get(&socket.found.path));
        let path = socket.found.path.display().to_string();
        match finding.advice(socket) {
            Some(advice) => report.attention.push(advice),
            None if finding.state == State::Unknown => {
                report.warnings.push(format!("{path} is unknown: {}", finding.reason))
            }
            None => {}
        }
        let info = socket.info.as_ref().and_then(|info| info.as_ref().ok());
        report.items.push(Item {
            socket: path,
            r#type: info.map(|info| info.kind.clone()),
            name: info.map(|info| info.name.clone()),
            versions: info.map(|info| info.versions.clone()),
            endpoint: info.map(|info| info.endpoint.display().to_string()),
            state: finding.state,
            reason: finding.reason,
            way_out: finding.way_out,
            repairs: repairs.done,
            root: format!("{}/", settings.kubelet.root().display()),
        });
    }
    report.summary =
        summary(&report.items.iter().map(|item| item.state).collect::<Vec<_>>(), kubelet.is_some());
    Ok(report)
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
