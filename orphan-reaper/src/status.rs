//! `status`: lists each pod folder and each leftover file, and what `run` would do with it.

use common::program::Context;
use common::report::{Outcome, Output, Report, Row};
use common::text;
use serde::Serialize;

use crate::cli::Settings;
use crate::decide::pods::FolderState;
use crate::look::folder::Volume;
use crate::pass::{Entry, Inspector};
use crate::problem_groups::ProblemGroups;
use crate::quarantine::{Quarantine, verbs};
use crate::scope::Scope;
use crate::verdict::Verdict;

#[derive(Debug, Serialize)]
struct Item {
    path: String,
    kind: &'static str,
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
        let pod = self.pod.as_deref().unwrap_or_default();
        let cells = [&self.path, pod, &volumes, self.verdict, self.action, &self.reason];
        cells.map(|cell| if cell.is_empty() { "-" } else { cell }.into()).into()
    }
}

pub async fn print(
    context: &Context,
    settings: &Settings,
    output: Output,
) -> anyhow::Result<Outcome> {
    let (mut items, mut groups) = (Vec::new(), ProblemGroups::default());
    let handle = async |entry: Entry| {
        if let Verdict::Report(problem) = &entry.verdict {
            groups.add(problem.clone());
        }
        items.push(item(entry));
    };
    let gaps = Inspector::new(context, settings)?.pass(Scope::Status, handle).await;
    gaps.unreadable.into_iter().for_each(|problem| groups.add(problem));

    let held = verbs::list(&Quarantine::new(settings))?;
    let bytes: u64 = held.items.iter().filter_map(|item| item.size_bytes).sum();
    let more = serde_json::json!({"quarantine": {"items": held.items.len(), "sizeBytes": bytes}});
    let folders = items.iter().filter(|item| item.verdict != "leftover").count();
    let orphans = items.iter().filter(|item| matches!(item.verdict, "orphan" | "blocked")).count();
    let summary = format!(
        "{}, of which {orphans} orphaned; {}. {}",
        text::count(folders, "pod folder"),
        text::count(items.len() - folders, "torn or stale file"),
        held.summary
    );
    let problems = gaps.pods_unknown.into_iter().chain(groups.problems()).chain(held.problems);
    context.print_status_with(Report { summary, items, problems: problems.collect() }, output, more)
}

fn item(Entry { kind, path, verdict, pod }: Entry) -> Item {
    let is_blocked = matches!(&verdict, Verdict::Report(problem) if problem.needs_attention());
    let label = match pod.as_ref().map(|pod| pod.state) {
        Some(FolderState::Kept(_)) => "kept",
        Some(FolderState::Unknown) => "unknown",
        Some(FolderState::Orphan) if is_blocked => "blocked",
        Some(FolderState::Orphan) => "orphan",
        None => "leftover",
    };
    let (action, reason) = match verdict {
        Verdict::Keep(why) => ("none", why),
        Verdict::Wait(_, why) => ("wait", why),
        Verdict::Report(problem) => ("none", problem.message),
        Verdict::Clear(plan) if plan.detaches() => ("unmount", plan.why),
        Verdict::Clear(plan) if plan.steps.iter().any(|step| step.change.quarantines()) => {
            ("quarantine", plan.why)
        }
        Verdict::Clear(plan) => ("remove", plan.why),
    };
    let (pod, volumes) = pod.map(|pod| (pod.name, pod.volumes)).unwrap_or_default();
    let (path, kind) = (path.display().to_string(), kind.into());
    Item { path, kind, pod, volumes, verdict: label, action, reason }
}
