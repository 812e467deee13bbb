//! The steps that `stand-in` prints.

use std::fmt;
use std::io::{self, Write};
use std::path::Path;

use common::report::Output;
use common::text::{brief, printable, printable_json};
use serde::Serialize;

/// `Refused` means that the plugin was told so, and `Failed` that it could not be asked or told.
#[derive(Debug, Serialize)]
#[serde(tag = "step", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Step {
    Found { deprecated_folder: bool },
    Info { r#type: String, versions: Vec<String>, endpoint: String },
    Validated { version: String },
    NodeInfo { node_id: String },
    Registered,
    Devices { healthy: usize, unhealthy: usize, ids: Vec<String> },
    StreamEnded { reason: String },
    Refused { reason: String },
    Failed { reason: String },
    Ignored { reason: String },
    Deregistered,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Found { deprecated_folder: false } => write!(f, "found"),
            Self::Found { deprecated_folder: true } => write!(f, "found in the deprecated folder"),
            Self::Info { r#type, versions, endpoint } => {
                let (kind, versions) = (brief(r#type), brief(&versions.join(", ")));
                write!(f, "is a {kind} of [{versions}] at {}", brief(endpoint))
            }
            Self::Validated { version } => {
                write!(f, "is valid, and will be spoken to in {version}")
            }
            Self::NodeInfo { node_id } => write!(f, "has the node ID {}", brief(node_id)),
            Self::Registered => write!(f, "registered"),
            Self::Devices { healthy, unhealthy, ids } => {
                let ids = brief(&ids.join(", "));
                write!(f, "lists {healthy} healthy and {unhealthy} unhealthy devices: {ids}")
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

impl Step {
    /// Prints one line about the plugin `name` at `socket`.
    pub fn print(&self, output: Output, socket: &Path, name: Option<&str>) -> io::Result<()> {
        let socket = socket.display().to_string();
        let line = match name {
            _ if output.is_json() => {
                printable_json(&serde_json::to_string(&Line { socket, name, step: self })?)
            }
            Some(name) => printable(&format!("{socket}: {} {self}", brief(name))),
            None => printable(&format!("{socket}: {self}")),
        };
        writeln!(io::stdout(), "{line}")
    }
}
