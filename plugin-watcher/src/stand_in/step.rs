//! The steps that `stand-in` prints.

use std::cell::Cell;
use std::fmt;
use std::io::Write;
use std::path::Path;

use common::report::Output;
use common::text::{brief, printable, printable_json};
use serde::Serialize;

#[derive(Debug, Serialize)]
#[serde(tag = "step", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Step {
    Found {
        deprecated_folder: bool,
    },
    Info {
        r#type: String,
        versions: Vec<String>,
        endpoint: String,
    },
    Validated {
        version: String,
    },
    NodeInfo {
        node_id: String,
    },
    Registered,
    Devices {
        healthy: usize,
        unhealthy: usize,
        ids: Vec<String>,
    },
    StreamEnded {
        reason: String,
    },
    /// The plugin was told that it is refused.
    Refused {
        reason: String,
    },
    /// The plugin could not be asked, or could not be told.
    Failed {
        reason: String,
    },
    Ignored {
        reason: String,
    },
    Deregistered,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Found { deprecated_folder: false } => write!(f, "found"),
            Self::Found { deprecated_folder: true } => write!(f, "found in the deprecated folder"),
            Self::Info { r#type, versions, endpoint } => {
                write!(
                    f,
                    "is a {} of [{}] at {}",
                    brief(r#type),
                    brief(&versions.join(", ")),
                    brief(endpoint)
                )
            }
            Self::Validated { version } => {
                write!(f, "is valid, and will be spoken to in {version}")
            }
            Self::NodeInfo { node_id } => write!(f, "has the node ID {}", brief(node_id)),
            Self::Registered => write!(f, "registered"),
            Self::Devices { healthy, unhealthy, ids } => {
                write!(
                    f,
                    "lists {healthy} healthy and {unhealthy} unhealthy devices: {}",
                    brief(&ids.join(", "))
                )
            }
            Self::StreamEnded { reason } => {
                write!(f, "ended its stream ({reason}), which a kubelet never reopens")
            }
            Self::Refused { reason } => write!(f, "refused: {reason}"),
            Self::Failed { reason } => write!(f, "failed: {reason}"),
            Self::Ignored { reason } => write!(f, "ignored: {reason}"),
            Self::Deregistered => write!(f, "deregistered: a socket of that name has gone"),
        }
    }
}

#[derive(Serialize)]
struct Line<'a> {
    socket: String,
    name: Option<&'a str>,
    #[serde(flatten)]
    step: &'a Step,
}

pub struct Printer {
    output: Output,
    closed: Cell<bool>,
}

impl Printer {
    pub fn new(output: Output) -> Self {
        Self { output, closed: Cell::new(false) }
    }

    pub fn print(&self, socket: &Path, name: Option<&str>, step: &Step) {
        let socket = socket.display().to_string();
        let line = match name {
            _ if self.output.is_json() => printable_json(
                &serde_json::to_string(&Line { socket, name, step }).unwrap_or_default(),
            ),
            Some(name) => printable(&format!("{socket}: {} {step}", brief(name))),
            None => printable(&format!("{socket}: {step}")),
        };
        self.closed.set(writeln!(std::io::stdout(), "{line}").is_err());
    }

    /// Whether the reader has gone, so that there is no point in going on.
    pub fn is_closed(&self) -> bool {
        self.closed.get()
    }
}
