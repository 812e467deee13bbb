//! `status`: each torn file, and what `run` would do with it.

use common::report::{Report, Row};
use common::text;
use serde::Serialize;

use crate::decide::{Verdict, judge};
use crate::look::{Kind, Sight};

#[derive(Debug, Serialize)]
pub struct Item {
    path: String,
    kind: Kind,
    /// What `run` would do: `none` or `remove`.
    action: &'static str,
}

impl Row for Item {
    const HEADER: &[&str] = &["PATH", "KIND", "ACTION"];

    fn cells(&self) -> Vec<String> {
        vec![self.path.clone(), self.kind.name().into(), self.action.into()]
    }
}

pub fn report(sight: &Sight) -> Report<Item> {
    let summary = format!("{} found.", text::count(sight.torn.len(), "torn file"));
    let mut report = Report { summary, attention: sight.errors.clone(), ..Report::default() };
    for torn in &sight.torn {
        let action = match judge(torn, &sight.activity) {
            Verdict::Remove => "remove",
            Verdict::Report(problem) => {
                report.attention.push(problem);
                "none"
            }
        };
        report.items.push(Item { path: torn.path.display().to_string(), kind: torn.kind, action });
    }
    report
}
