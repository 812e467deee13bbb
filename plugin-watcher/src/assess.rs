//! Gives each socket its state, from one observation.

use std::cmp::Reverse;
use std::collections::HashMap;

use common::kubelet::plugin_info::{GetInfoError, Info};
use common::problem::Problem;
use common::text::brief;
use serde::Serialize;

use crate::code::Code;
use crate::kubelet_view::QueryError;
use crate::look::{Observation, Socket};
use crate::rules::{self, Accepted, Rules};

/// The names are public, in the JSON and the table of `status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Registered,
    Waiting,
    Refused,
    Dead,
    #[strum(to_string = "not answering")]
    NotAnswering,
    Invalid,
    Duplicate,
    #[strum(to_string = "in the deprecated folder")]
    DeprecatedFolder,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assessment {
    pub state: State,
    /// Why the socket has that state.
    pub reason: String,
    pub problem: Option<Problem>,
}

impl Assessment {
    pub fn fine(state: State, reason: &str) -> Self {
        Self { state, reason: reason.into(), problem: None }
    }

    /// `reason` continues "because".
    pub fn failing(socket: &Socket, code: Code, reason: impl Into<String>, remedy: &str) -> Self {
        let state = match code {
            Code::RegistrationRefused => State::Refused,
            Code::PluginSocketDead => State::Dead,
            Code::PluginNotAnswering => State::NotAnswering,
            Code::PluginInvalid => State::Invalid,
            Code::PluginDuplicate => State::Duplicate,
            Code::PluginInDeprecatedFolder => State::DeprecatedFolder,
            _ => State::Waiting,
        };
        let (path, reason) = (socket.file.path.display(), reason.into());
        let message = format!("Pods cannot use the plugin at {path}, because {reason}.");
        let problem = Problem::error(code, path, message, remedy);
        // The kubelet refuses every CSI driver until the API server is up.
        let problem = if state == State::Refused { problem.expected_at_boot() } else { problem };
        Self { state, reason, problem: Some(problem) }
    }

    /// The kubelet lacks a valid plugin.
    pub fn lost(socket: &Socket, reason: &str) -> Self {
        let remedy = "`plugin-watcher run` has the kubelet register it again.";
        Self::failing(socket, Code::RegistrationLost, reason, remedy)
    }

    /// Whether the kubelet lacks a valid plugin. Only the kubelet's log can say why.
    pub fn is_lost(&self) -> bool {
        self.state == State::Waiting && self.problem.is_some()
    }

    /// Adds the refusal that was found in the kubelet's log.
    pub fn with_refusal(mut self, refusal: Option<&String>) -> Self {
        if let (State::Waiting, Some(problem), Some(refusal)) =
            (self.state, &mut self.problem, refusal)
        {
            self.reason += &format!(", and the kubelet refused it ({refusal})");
            problem.message += &format!(" The kubelet refused it ({refusal}).");
        }
        self
    }
}

/// Returns one assessment for each of the observation's sockets, in order.
pub fn assess(observation: &Observation) -> Vec<Assessment> {
    let checked: Vec<_> = observation.sockets.iter().map(|it| (it, check_plugin(it))).collect();
    // For each type and name, the socket that the kubelet uses.
    let mut winners: HashMap<(&str, &str), (&Socket, &Accepted)> = HashMap::new();
    for (socket, result) in &checked {
        let Ok((info, accepted)) = result else { continue };
        let winner = winners.entry((&info.kind, &info.name)).or_insert((socket, accepted));
        if displaces((socket, accepted), *winner) {
            *winner = (socket, accepted);
        }
    }

    let assessments = checked.iter().map(|(socket, result)| {
        let winner = socket.plugin().and_then(|info| winners.get(&(&*info.kind, &*info.name)));
        let rival = winner.map(|(it, _)| &it.file.path).filter(|path| **path != socket.file.path);
        match (result, rival) {
            (Err(failed), Some(_)) if failed.state == State::DeprecatedFolder => {
                Assessment::fine(failed.state, "it has a socket in plugins_registry too")
            }
            (Err(failed), _) => (**failed).clone(),
            // A DRA driver may have several sockets, for an upgrade without a gap.
            (Ok((_, Accepted::Csi(_) | Accepted::Device)), Some(rival)) => {
                let reason = format!("{} has the same name", rival.display());
                Assessment::failing(socket, Code::PluginDuplicate, reason, "Stop one of the two.")
            }
            (Ok((info, accepted)), _) => check_registration(socket, info, accepted, observation),
        }
    });
    assessments.collect()
}

/// Whether the kubelet has replaced this dead socket's plugin with a live one of the same name.
///
/// The kubelet deregisters by name, so it would drop the new plugin if it saw the old socket go.
pub fn is_superseded(dead: &Socket, observation: &Observation) -> bool {
    let Some(old) = dead.plugin() else { return false };
    let mut live = observation.sockets.iter().filter_map(|socket| check_plugin(socket).ok());
    live.any(|(new, accepted)| {
        new.name == old.name
            && match (accepted, rules::validate(old, Rules::Current, false)) {
                (Accepted::Device, Ok(Accepted::Device)) => true,
                // Without a higher version the new driver is refused until the kubelet sees the old one go.
                (Accepted::Csi(new), Ok(Accepted::Csi(old))) => new > old,
                _ => false,
            }
    })
}

/// Returns the plugin if a kubelet could register it, and otherwise why none could.
fn check_plugin(socket: &Socket) -> Result<(&Info, Accepted), Box<Assessment>> {
    let fail =
        |code, reason: &str, remedy| Err(Assessment::failing(socket, code, reason, remedy).into());
    let info = match &socket.info {
        _ if !socket.file.is_live && socket.file.is_link => {
            let reason = "it is a link to a socket that no process has open";
            return fail(Code::PluginSocketDead, reason, "Restart the plugin, or remove the link.");
        }
        _ if !socket.file.is_live => {
            let remedy = "`plugin-watcher run` removes it. Restart the plugin if it is needed.";
            return fail(Code::PluginSocketDead, "no process has its socket open", remedy);
        }
        None => return Err(Assessment::fine(State::Waiting, "no kubelet runs").into()),
        Some(Err(error @ GetInfoError::NoAnswer(_))) => {
            let remedy = "Read the plugin's log, and restart it. `ss -xlp` shows which process has that socket.";
            return fail(Code::PluginNotAnswering, &error.to_string(), remedy);
        }
        Some(Err(error)) => {
            let remedy = "Keep only registration sockets in this folder.";
            return fail(Code::PluginInvalid, &error.to_string(), remedy);
        }
        Some(Ok(_)) if socket.file.is_deprecated => {
            let (reason, remedy) =
                ("no kubelet since 1.16 looks there", "Point its registrar at plugins_registry.");
            return fail(Code::PluginInDeprecatedFolder, reason, remedy);
        }
        Some(Ok(info)) => info,
    };
    let accepted = rules::validate(info, Rules::Current, false).and_then(|it| match it {
        Accepted::Csi(_) => rules::check_driver_name(&info.name).map(|()| it),
        _ => Ok(it),
    });
    match accepted {
        Err(why) => fail(Code::PluginInvalid, &why, "Upgrade the plugin, or correct its settings."),
        // A repair would only get it refused, which makes some registrars exit.
        Ok(_) if !socket.is_endpoint_served => {
            let endpoint = brief(&info.endpoint.to_string_lossy());
            let reason = format!("nothing serves its endpoint {endpoint}");
            let remedy =
                "Check that the plugin runs, and that it names the path as the host sees it.";
            fail(Code::PluginNotAnswering, &reason, remedy)
        }
        Ok(accepted) => Ok((info, accepted)),
    }
}

/// Of two CSI drivers the kubelet keeps the first, unless the second has a higher version. Of two
/// device plugins it keeps the last.
fn displaces(challenger: (&Socket, &Accepted), winner: (&Socket, &Accepted)) -> bool {
    let (challenger_id, winner_id) = (challenger.0.file.id, winner.0.file.id);
    match (challenger.1, winner.1) {
        (Accepted::Csi(challenger), Accepted::Csi(winner)) => {
            (challenger, Reverse(challenger_id)) > (winner, Reverse(winner_id))
        }
        _ => challenger_id > winner_id,
    }
}

/// Whether the kubelet has a plugin that passed [`check_plugin`].
fn check_registration(
    socket: &Socket,
    info: &Info,
    accepted: &Accepted,
    observation: &Observation,
) -> Assessment {
    let registered = |reason| Assessment::fine(State::Registered, reason);
    let lost = |reason| Assessment::lost(socket, reason);
    let unknown = |QueryError { problem, .. }: &QueryError| Assessment {
        state: State::Unknown,
        reason: problem.message.clone(),
        problem: Some(problem.clone()),
    };
    let not_asked = || Assessment::fine(State::Unknown, "the kubelet was not asked");
    match accepted {
        _ if observation.kubelet.is_none() => Assessment::fine(State::Waiting, "no kubelet runs"),
        // This outranks the CSINode, whose entry may be from the last boot.
        _ if let Some(refusal) = &info.refusal => Assessment::failing(
            socket,
            Code::RegistrationRefused,
            format!("the kubelet refused it ({refusal})"),
            "The plugin tries again every 10 s at most. Fix the cause, unless it passes by itself.",
        ),
        Accepted::Csi(_) => match &observation.view.drivers {
            Some(Ok(Some(names))) if names.contains(&info.name) => {
                registered("the CSINode lists it")
            }
            Some(Ok(Some(_))) => lost("the CSINode does not list it"),
            Some(Ok(None)) => lost(
                "the CSINode is missing, and the kubelet makes one only when a driver registers",
            ),
            Some(Err(error)) => unknown(error),
            None => not_asked(),
        },
        Accepted::Device => match &observation.view.devices {
            Some(Ok(names)) if names.contains(&info.name) => {
                registered("the kubelet has its devices")
            }
            Some(Ok(_)) => lost("the kubelet has no healthy device from it"),
            Some(Err(error)) => unknown(error),
            None => not_asked(),
        },
        Accepted::Dra(_) => {
            Assessment::fine(State::Unknown, "the kubelet does not say which DRA plugins it has")
        }
    }
}
