//! Each socket's state, from one look.

use std::cmp::Reverse;
use std::collections::HashMap;

use common::kubelet::plugin_info::{Info, Silence};
use common::text::brief;
use serde::Serialize;

use crate::look::{Sight, Socket, Unknown};
use crate::rules::{self, Accepted, Rules};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Registered,
    Waiting,
    Refused,
    Dead,
    NotAnswering,
    Invalid,
    Duplicate,
    DeprecatedFolder,
    Unknown,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Registered => "registered",
            Self::Waiting => "waiting",
            Self::Refused => "refused",
            Self::Dead => "dead",
            Self::NotAnswering => "not answering",
            Self::Invalid => "invalid",
            Self::Duplicate => "duplicate",
            Self::DeprecatedFolder => "in the deprecated folder",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub state: State,
    pub reason: String,
    /// Present if something is wrong.
    pub way_out: Option<&'static str>,
}

impl Finding {
    fn fine(state: State, reason: impl Into<String>) -> Self {
        Self { state, reason: reason.into(), way_out: None }
    }

    pub fn wrong(state: State, reason: impl Into<String>, way_out: &'static str) -> Self {
        Self { state, reason: reason.into(), way_out: Some(way_out) }
    }

    /// Whether the kubelet lacks a valid plugin, for a reason that only its log can tell.
    pub fn is_unexplained(&self) -> bool {
        self.state == State::Waiting && self.way_out.is_some()
    }

    pub fn with_refusal(self, refusal: Option<&String>) -> Self {
        let Some(refusal) = refusal.filter(|_| self.is_unexplained()) else { return self };
        Self { reason: format!("{}, and the kubelet refused it ({refusal})", self.reason), ..self }
    }

    /// One line for a person, if something is wrong.
    pub fn advice(&self, socket: &Socket) -> Option<String> {
        self.way_out.map(|way_out| {
            format!(
                "{} is {}: {}; {way_out}",
                socket.found.path.display(),
                self.state.name(),
                self.reason
            )
        })
    }
}

pub const READ_ITS_LOG: &str = "read the plugin's log, and restart it";
pub const REPAIR_FOLLOWS: &str = "`plugin-watcher run` has the kubelet register it again";

/// One finding for each of the sight's sockets, in order.
pub fn assess(sight: &Sight) -> Vec<Finding> {
    let candidates: Vec<_> = sight.sockets.iter().map(candidate).collect();
    let mut holders: HashMap<(&str, &str), (&Socket, &Accepted)> = HashMap::new();
    for (socket, (info, accepted)) in sight
        .sockets
        .iter()
        .zip(&candidates)
        .filter_map(|(socket, candidate)| Some((socket, candidate.as_ref().ok()?)))
    {
        let holder = holders.entry((&info.kind, &info.name)).or_insert((socket, accepted));
        if displaces((socket, accepted), *holder) {
            *holder = (socket, accepted);
        }
    }

    let finding = |(socket, candidate): (&Socket, &Result<(&Info, Accepted), Finding>)| {
        let holder = |info: &Info| {
            holders
                .get(&(info.kind.as_str(), info.name.as_str()))
                .map(|(holder, _)| holder.found.path.clone())
        };
        match (candidate, &socket.info) {
            (Err(finding), Some(Ok(info)))
                if finding.state == State::DeprecatedFolder && holder(info).is_some() =>
            {
                Finding::fine(State::DeprecatedFolder, "it has a socket in plugins_registry too")
            }
            (Err(finding), _) => finding.clone(),
            (Ok((info, accepted)), _) => {
                match holder(info).filter(|path| *path != socket.found.path) {
                    // A DRA driver may have several, for an upgrade without a gap.
                    Some(other) if !matches!(accepted, Accepted::Dra(_)) => Finding::wrong(
                        State::Duplicate,
                        format!("{} has the same name", other.display()),
                        "stop one of the two",
                    ),
                    _ => compare(info, accepted, sight),
                }
            }
        }
    };
    sight.sockets.iter().zip(&candidates).map(finding).collect()
}

/// Whether the kubelet has replaced this dead socket's plugin with a live one of the same name.
/// It deregisters by name, so it would take the old socket's removal for the new plugin's.
pub fn is_superseded(dead: &Socket, sight: &Sight) -> bool {
    let Some(Ok(old)) = &dead.info else { return false };
    let mut live = sight.sockets.iter().filter_map(|socket| candidate(socket).ok());
    live.any(|(new, accepted)| {
        new.name == old.name
            && match (accepted, rules::validate(old, Rules::Today, false)) {
                (Accepted::Device, Ok(Accepted::Device)) => true,
                // With no higher version it is refused, until the old one has been seen to go.
                (Accepted::Csi(new), Ok(Accepted::Csi(old))) => new > old,
                _ => false,
            }
    })
}

/// The plugin, if a kubelet could register it.
fn candidate(socket: &Socket) -> Result<(&Info, Accepted), Finding> {
    let wrong = |state, reason: &str, way_out| Err(Finding::wrong(state, reason, way_out));
    let info = match &socket.info {
        _ if !socket.found.alive && socket.found.is_link => {
            return wrong(
                State::Dead,
                "it links to a socket that no process has",
                "restart the plugin, or remove the link",
            );
        }
        _ if !socket.found.alive => {
            return wrong(
                State::Dead,
                "no process has it",
                "`plugin-watcher run` removes it; restart the plugin if it is needed",
            );
        }
        None => return Err(Finding::fine(State::Waiting, "no kubelet runs")),
        Some(Err(silence @ Silence::NoAnswer(_))) => {
            return wrong(State::NotAnswering, &silence.to_string(), READ_ITS_LOG);
        }
        Some(Err(silence)) => {
            return wrong(
                State::Invalid,
                &silence.to_string(),
                "only registration sockets belong in this folder",
            );
        }
        Some(Ok(_)) if socket.found.deprecated => {
            return wrong(
                State::DeprecatedFolder,
                "no kubelet since 1.16 looks there",
                "point its registrar at plugins_registry",
            );
        }
        Some(Ok(info)) => info,
    };
    let accepted = rules::validate(info, Rules::Today, false).and_then(|accepted| match accepted {
        Accepted::Csi(_) => rules::check_driver_name(&info.name).map(|()| accepted),
        _ => Ok(accepted),
    });
    match accepted {
        Err(why) => wrong(State::Invalid, &why, "upgrade the plugin, or mend its settings"),
        // Registering it again would only be refused, which makes some registrars exit.
        Ok(_) if !socket.endpoint_served => {
            let reason =
                format!("nothing serves its endpoint {}", brief(&info.endpoint.to_string_lossy()));
            wrong(
                State::NotAnswering,
                &reason,
                "check that the plugin runs, and names the path as the host sees it",
            )
        }
        Ok(accepted) => Ok((info, accepted)),
    }
}

/// Of two CSI drivers the kubelet keeps the first, unless the second has a higher version. Of two
/// device plugins it keeps the last.
fn displaces(challenger: (&Socket, &Accepted), holder: (&Socket, &Accepted)) -> bool {
    let (new, old) = (challenger.0.found.identity, holder.0.found.identity);
    match (challenger.1, holder.1) {
        (Accepted::Csi(theirs), Accepted::Csi(ours)) => {
            (theirs, Reverse(new)) > (ours, Reverse(old))
        }
        _ => new > old,
    }
}

fn compare(info: &Info, accepted: &Accepted, sight: &Sight) -> Finding {
    let registered = |reason| Finding::fine(State::Registered, reason);
    let waiting = |reason| Finding::wrong(State::Waiting, reason, REPAIR_FOLLOWS);
    let unknown = |why: Option<&Unknown>| match why {
        Some(unknown) => Finding::wrong(State::Unknown, &unknown.why, "try again once that works"),
        None => Finding::fine(State::Unknown, "the kubelet was not asked"),
    };
    match accepted {
        _ if sight.kubelet.is_none() => Finding::fine(State::Waiting, "no kubelet runs"),
        // Before the CSINode, whose entry may be the last boot's.
        _ if let Some(refusal) = &info.refusal => Finding::wrong(
            State::Refused,
            format!("the kubelet says: {refusal}"),
            common::legacy::WAY_OUT,
        ),
        Accepted::Csi(_) => match &sight.account.drivers {
            Some(Ok(Some(names))) if names.contains(&info.name) => {
                registered("the CSINode lists it")
            }
            Some(Ok(Some(_))) => waiting("the CSINode does not list it"),
            Some(Ok(None)) => waiting(
                "the CSINode is missing, and the kubelet makes it anew only when a driver registers",
            ),
            Some(Err(why)) => unknown(Some(why)),
            None => unknown(None),
        },
        Accepted::Device => match &sight.account.devices {
            Some(Ok(names)) if names.contains(&info.name) => {
                registered("the kubelet has its devices")
            }
            Some(Ok(_)) => waiting("the kubelet has no healthy device of it"),
            Some(Err(why)) => unknown(Some(why)),
            None => unknown(None),
        },
        Accepted::Dra(_) => {
            Finding::fine(State::Unknown, "the kubelet does not tell which DRA plugins it has")
        }
    }
}
