//! What may be done with one socket.

use crate::look::{Life, Socket};

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Leave,
    Remove,
    /// With the way out.
    Report(String),
}

pub fn judge(socket: &Socket, kubelet_runs: bool) -> Verdict {
    let path = socket.path.display();
    match &socket.life {
        Life::Live => Verdict::Leave,
        Life::Unknown(error) => Verdict::Report(format!("cannot examine {path}: {error}")),
        // Its plugin may be binding that very path, and other vendors take no lock.
        Life::Dead if kubelet_runs => Verdict::Report(format!(
            "{path} is dead; restart its plugin, or remove the file if that plugin is gone for good"
        )),
        Life::Dead => Verdict::Remove,
    }
}
