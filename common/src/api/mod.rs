//! Talks to the API server: credentials, watches, events and the report on the Node.

mod client_certificate;
mod credential;
mod event;
mod mirror;
mod node_report;
pub mod pod;
pub mod pods;

use std::path::PathBuf;
use std::time::Duration;

pub use self::client_certificate::cryptography;
pub use self::credential::Credential;
pub use self::event::Event;
pub use self::mirror::Mirror;
pub use self::node_report::{condition_type, report_on_node};
use crate::problem::{CommonCode, Problem};
use crate::text;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} does not exist", .0.display())]
    NoCredential(PathBuf),
    #[error("cannot use the kubeconfig {}: {problem}", path.display())]
    BadCredential { path: PathBuf, problem: String },
    #[error("the API server answered {code}: {message}")]
    Refused { code: u16, message: String },
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
}

impl Error {
    /// Whether an API server that is still starting gives this error. It refuses all clients for a moment.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Refused { .. } | Self::Unreachable(_))
    }

    /// This error as a problem. `effect` continues "..., so", as in "no pod is restarted".
    ///
    /// Its remedy is for the kubelet's credential. A daemon with its own credential replaces it.
    pub fn problem(&self, effect: &str) -> Problem {
        let (code, object, cause, remedy) = match self {
            Self::NoCredential(path) => (
                CommonCode::CredentialMissing,
                path.display().to_string(),
                self.to_string(),
                "If the node has joined, set RELIGHT_KUBECONFIG in relight.env to the kubelet's kubeconfig.",
            ),
            Self::BadCredential { path, problem } => (
                CommonCode::CredentialInvalid,
                path.display().to_string(),
                format!("The kubeconfig {} cannot be used ({problem})", path.display()),
                "Restore that file.",
            ),
            Self::Refused { code, message } => (
                CommonCode::ApiRequestRefused,
                "api-server".into(),
                format!("The API server answered {code} ({message})"),
                "If it lasts, check RELIGHT_NODE_NAME and RELIGHT_KUBECONFIG in relight.env.",
            ),
            Self::Unreachable(why) => (
                CommonCode::ApiServerUnreachable,
                "api-server".into(),
                format!("The API server cannot be reached ({why})"),
                "Check the control plane and the network. The work goes on when it is back.",
            ),
        };
        let problem = Problem::error(code, object, format!("{cause}, so {effect}."), remedy);
        if self.is_transient() { problem.expected_at_boot() } else { problem }
    }

    /// The HTTP status, if the API server answered at all.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            return Self::Unreachable(text::causes(&error));
        };
        // The server's own message for a 401 is the one word "Unauthorized".
        let unauthorized =
            "it does not accept the credential, which may have expired or been revoked";
        let message = if status.code == 401 { unauthorized.into() } else { status.message };
        Self::Refused { code: status.code, message }
    }
}

/// The problem of a daemon whose Node, `name`, does not exist.
pub fn node_not_found(name: &str) -> Problem {
    let message = format!("There is no Node {name}, so the daemon cannot see this node's objects.");
    let remedy = "If this machine has joined, set RELIGHT_NODE_NAME in relight.env to its name in the cluster.";
    Problem::error(CommonCode::NodeNotFound, name, message, remedy)
}

/// Awaits one request, with a time-out. kube's own time-outs are set for watches, and are too long.
pub async fn request<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    match tokio::time::timeout(REQUEST_TIMEOUT, call).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(Error::Unreachable(format!("no answer in {REQUEST_TIMEOUT:?}"))),
    }
}
