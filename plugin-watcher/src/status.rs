//! `status`: each socket, and what `run` would do with it.

use common::report::{Report, Row};
use common::text;
use serde::Serialize;

use crate::decide::{Verdict, judge};
use crate::look::{Life, Sight};

#[derive(Debug, Serialize)]
pub struct Item {
    socket: String,
    /// Whether a process has it open, or null if that could not be told.
    alive: Option<bool>,
    /// What `run` would do: `none` or `remove`.
    action: &'static str,
}

impl Row for Item {
    const HEADER: &[&str] = &["SOCKET", "STATE", "ACTION"];

    fn cells(&self) -> Vec<String> {
        let state = self.alive.map_or("unknown", |alive| if alive { "live" } else { "dead" });
        vec![self.socket.clone(), state.into(), self.action.into()]
    }
}

pub fn report(sight: &Sight) -> Report<Item> {
    let mut report = Report { summary: summary(sight), ..Report::default() };
    for socket in &sight.sockets {
        let verdict = judge(socket, sight.kubelet_runs);
        report.items.push(Item {
            socket: socket.path.display().to_string(),
            alive: (!matches!(socket.life, Life::Unknown(_))).then_some(socket.life == Life::Live),
            action: if verdict == Verdict::Remove { "remove" } else { "none" },
        });
        if let Verdict::Report(problem) = verdict {
            report.attention.push(problem);
        }
    }
    report
}

pub fn summary(sight: &Sight) -> String {
    let dead = sight.sockets.iter().filter(|socket| socket.life == Life::Dead).count();
    let kubelet = if sight.kubelet_runs { "the kubelet runs" } else { "no kubelet runs" };
    format!("{}, {dead} dead; {kubelet}.", text::count(sight.sockets.len(), "registration socket"))
}
