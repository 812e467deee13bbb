//! `status`: each pod's folder and each leftover, and what `run` would do with it.

use common::legacy::Report;
use common::report::{Outcome, Output, Row};
use common::text;
use serde::Serialize;

use crate::cli::Settings;
use crate::decide::pods::Standing;
use crate::look::Kind;
use crate::look::folder::Volume;
use crate::pass::{Finding, Inspector, Scope};
use crate::problems::Problems;
use crate::quarantine::{Quarantine, verbs};
use crate::verdict::{Problem, Verdict};

#[derive(Debug, Serialize)]
pub struct Item {
    path: String,
    kind: Kind,
    /// `NAMESPACE/NAME`.
    pod: Option<String>,
    volumes: Vec<Volume>,
    verdict: &'static str,
    /// What `run` would do.
    action: &'static str,
    reason: String,
}

impl Row for Item {
    const HEADER: &[&str] = &["PATH", "POD", "VOLUMES", "VERDICT", "ACTION", "REASON"];

    fn cells(&self) -> Vec<String> {
        let name = |volume: &Volume| {
            format!("{}{}", volume.name, if volume.block { "(block)" } else { "" })
        };
        let volumes = self.volumes.iter().map(name).collect::<Vec<_>>().join(",");
        let cells = [
            &self.path,
            self.pod.as_deref().unwrap_or_default(),
            &volumes,
            self.verdict,
            self.action,
            &self.reason,
        ];
        cells.map(|cell| if cell.is_empty() { "-" } else { cell }.into()).into()
    }
}

/// The usual report, and the size of the quarantine.
#[derive(Debug)]
pub struct Status {
    report: Report<Item>,
    quarantine: serde_json::Value,
}

impl Status {
    pub fn print(
        self,
        context: &common::program::Context,
        output: Output,
    ) -> anyhow::Result<Outcome> {
        context.print_status_with(
            self.report.new_style(),
            output,
            serde_json::json!({"quarantine": self.quarantine}),
        )
    }
}

pub async fn report(settings: &Settings) -> anyhow::Result<Status> {
    let mut report = Report::default();
    let (mut attention, mut warnings) = (Problems::default(), Problems::default());
    let handle = async |finding: Finding| {
        match &finding.verdict {
            Verdict::Report(problem) => attention.add(&finding.path, problem),
            Verdict::Warn(problem) => warnings.add(&finding.path, problem),
            _ => {}
        }
        report.items.push(item(finding));
    };
    let gaps = Inspector::new(settings)?.pass(Scope::Status, handle).await;
    for (path, error) in &gaps.unreadable.0 {
        attention.add(path, &Problem::unreadable(error));
    }
    report.attention.extend(gaps.witness.map(|why| format!("orphans cannot be told: {why}")));
    report.attention.extend(attention.lines());
    report.warnings.extend(warnings.lines());

    let held = verbs::list(&Quarantine::new(settings))?;
    let bytes: u64 = held.items.iter().filter_map(|item| item.size_bytes).sum();
    let folders = report.items.iter().filter(|item| item.kind == Kind::PodFolder);
    let orphans =
        folders.clone().filter(|item| matches!(item.verdict, "orphan" | "blocked")).count();
    let folders = folders.count();
    report.summary = format!(
        "{}, of which {orphans} orphaned; {}. {}",
        text::count(folders, "pod folder"),
        text::count(report.items.len() - folders, "torn or stale file"),
        held.summary
    );
    report.warnings.extend(held.warnings);
    Ok(Status {
        report,
        quarantine: serde_json::json!({"items": held.items.len(), "sizeBytes": bytes}),
    })
}

fn item(Finding { kind, path, verdict, pod }: Finding) -> Item {
    let label = match (pod.as_ref().map(|pod| pod.standing), &verdict) {
        (Some(Standing::Kept(_)), _) => "kept",
        (Some(Standing::Unknown), _) => "unknown",
        (Some(Standing::Orphan), Verdict::Report(_)) => "blocked",
        (Some(Standing::Orphan), _) => "orphan",
        (None, _) => "leftover",
    };
    let (action, reason) = match verdict {
        Verdict::Keep(why) => ("none", why),
        Verdict::Wait(_, why) => ("wait", why),
        Verdict::Warn(problem) | Verdict::Report(problem) => ("none", problem.what),
        Verdict::Clear(plan) => {
            let quarantines = plan.steps.iter().any(|step| step.change.quarantines());
            let action = match (plan.detaches(), quarantines) {
                (true, _) => "unmount",
                (_, true) => "quarantine",
                _ => "remove",
            };
            (action, plan.why)
        }
    };
    let (pod, volumes) = pod.map(|pod| (pod.name, pod.volumes)).unwrap_or_default();
    Item { path: path.display().to_string(), kind, pod, volumes, verdict: label, action, reason }
}
