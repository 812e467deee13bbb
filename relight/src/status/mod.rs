//! `relight status`: each installed daemon's verdict, and their problems as one list.

mod causes;
mod filesystems;

use common::problem::Problem;
use common::report::{Report, Row};
use common::text;
use serde::Serialize;

use crate::code::Code;
use crate::daemon::{self, CSI_PLUGIN, Status};
use crate::host::{Host, in_parallel};

#[derive(Debug, Serialize)]
pub struct Verdict {
    daemon: &'static str,
    state: State,
    /// The daemon's own summary.
    summary: String,
    /// All that this daemon reports, before it is merged with the others.
    problems: Vec<Problem>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum State {
    Ok,
    /// It reports at least one error.
    Problem,
    /// It is installed, and neither enabled nor running.
    Disabled,
    /// Its `status` failed or hung.
    Unknown,
}

impl Row for Verdict {
    const HEADER: &[&str] = &["DAEMON", "STATE", "SUMMARY"];

    fn cells(&self) -> Vec<String> {
        vec![self.daemon.into(), self.state.to_string(), self.summary.clone()]
    }
}

/// The report, and the problems that it leaves out because one of its own can explain them.
pub fn report(host: &Host) -> (Report<Verdict>, Vec<Problem>) {
    let items = in_parallel(&daemon::installed(host), |name| verdict(host, name));
    let reported = items.iter().flat_map(|verdict| verdict.problems.clone());
    let (mut problems, effects) =
        causes::separate(filesystems::damaged(host).into_iter().chain(reported));
    if items.iter().all(|verdict| verdict.state == State::Disabled) {
        problems.push(not_protected(!items.is_empty()));
    }
    (Report { summary: summary(&problems, &effects), items, problems }, effects)
}

fn verdict(host: &Host, daemon: &'static str) -> Verdict {
    // If systemd does not answer, the daemon's own status reports that.
    if host.unit(daemon).is_ok_and(|unit| unit.is_off()) {
        let summary = "It is installed, and not enabled.".into();
        let problems = (daemon == CSI_PLUGIN).then(|| unserved_volumes(host)).flatten();
        return Verdict {
            daemon,
            state: State::Disabled,
            summary,
            problems: Vec::from_iter(problems),
        };
    }
    match daemon::query::<Status>(host, daemon, "status") {
        Ok(Status { summary, problems, .. }) => {
            let has_error = problems.iter().any(Problem::needs_attention);
            let state = if has_error { State::Problem } else { State::Ok };
            Verdict { daemon, state, summary, problems }
        }
        Err(failure) => Verdict {
            daemon,
            state: State::Unknown,
            summary: "It gave no status.".into(),
            problems: vec![failure.problem(daemon, "its state is unknown")],
        },
    }
}

/// A node can do without csi-plugin only if it has no volumes.
fn unserved_volumes(host: &Host) -> Option<Problem> {
    let volumes = daemon::query::<Status>(host, CSI_PLUGIN, "status").ok()?.items.len();
    let message = format!(
        "csi-plugin is not enabled, so no pod can mount its {}.",
        text::count(volumes, "volume")
    );
    let remedy = "Enable it. If you no longer need the volumes, remove its package instead.";
    let problem = Problem::error(Code::VolumesNotServed, CSI_PLUGIN, message, remedy);
    (volumes > 0).then(|| problem.with_command("systemctl enable --now csi-plugin"))
}

pub fn not_protected(has_daemons: bool) -> Problem {
    let (lack, remedy) = if has_daemons {
        ("enabled", "Set the node up.")
    } else {
        ("installed", "Install the daemons' packages, and then set the node up.")
    };
    let message = format!("No daemon is {lack}, so nothing repairs this node after a power cut.");
    Problem::error(Code::NodeNotProtected, "node", message, remedy).with_command("relight setup")
}

fn summary(problems: &[Problem], effects: &[Problem]) -> String {
    let errors = problems.iter().filter(|problem| problem.needs_attention()).count();
    if errors == 0 {
        return "The node is protected, and nothing needs attention.".into();
    }
    let mut codes: Vec<_> = effects.iter().map(|effect| effect.code.as_str()).collect();
    codes.dedup();
    let errors = text::count(errors, "problem");
    if codes.is_empty() {
        format!("The node has {errors}.")
    } else {
        format!("The node has {errors}. Left out as likely effects: {}.", codes.join(", "))
    }
}

#[cfg(test)]
mod tests;
