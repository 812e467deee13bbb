//! Calls a plugin's `GetInfo`, as the kubelet does. The answer is not trusted.

use std::path::{Path, PathBuf};
use std::time::Duration;

use proto::registration::InfoRequest;
use proto::registration::registration_client::RegistrationClient;
use tonic::{Code, Status};

use crate::{grpc, text};

/// The kubelet's own limit.
const GET_INFO_TIMEOUT: Duration = Duration::from_secs(1);
/// A real answer has a few hundred bytes.
const SIZE_LIMIT_KIB: usize = 8;
/// Our own plugins answer with this header while the kubelet refuses them. The kubelet tells its
/// reason only to the plugin, and this is how `status` learns it.
pub(crate) const REFUSAL_HEADER: &str = "relight-refusal-bin";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Info {
    pub kind: String,
    pub name: String,
    pub versions: Vec<String>,
    /// The registration socket itself, if the plugin named none.
    pub endpoint: PathBuf,
    /// Why the kubelet last refused it. Only Relight's own plugins tell.
    pub refusal: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GetInfoError {
    #[error("it has no registration service")]
    NotAPlugin,
    #[error("its answer to GetInfo is unusable ({0})")]
    Garbled(String),
    #[error("GetInfo failed ({0})")]
    NoAnswer(String),
}

impl From<Status> for GetInfoError {
    fn from(status: Status) -> Self {
        match (status.code(), text::brief(status.message())) {
            (Code::Unimplemented, _) => Self::NotAPlugin,
            (Code::OutOfRange, _) => {
                Self::Garbled(format!("it is larger than {SIZE_LIMIT_KIB} KiB"))
            }
            (Code::Internal, message) if message.contains("decode") => Self::Garbled(message),
            (code, message) => Self::NoAnswer(format!("{code:?}: {message}")),
        }
    }
}

/// The kubelet's message about a refused registration, without its preamble and of bounded length.
pub fn refusal_reason(message: &str) -> String {
    let message = message.trim_start_matches("RegisterPlugin error -- ");
    format!("{:.500}", message.trim_start_matches("plugin registration failed with err: "))
}

pub async fn ask(socket: &Path) -> Result<Info, GetInfoError> {
    let mut client = RegistrationClient::new(grpc::channel(socket))
        .max_decoding_message_size(SIZE_LIMIT_KIB << 10);
    let timed_out = |_| GetInfoError::NoAnswer(format!("no answer in {GET_INFO_TIMEOUT:?}"));
    let call = tokio::time::timeout(GET_INFO_TIMEOUT, client.get_info(InfoRequest {}));
    let (headers, info, _) = call.await.map_err(timed_out)??.into_parts();
    let refusal = headers.get_bin(REFUSAL_HEADER).and_then(|it| it.to_bytes().ok());
    Ok(Info {
        kind: info.r#type,
        name: info.name,
        versions: info.supported_versions,
        endpoint: if info.endpoint.is_empty() { socket.into() } else { info.endpoint.into() },
        refusal: refusal.map(|reason| refusal_reason(&String::from_utf8_lossy(&reason))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubelet::Kubelet;
    use crate::kubelet::registration::{Plugin, Sockets};

    #[tokio::test]
    async fn an_answer_may_have_8_kib() {
        for (length, fits) in [(7 << 10, true), (8 << 10, false)] {
            let root = tempfile::tempdir().unwrap();
            let (kubelet, version) = (Kubelet::at(root.path()), "1".repeat(length));
            let endpoint = &root.path().join("a.sock");
            let plugin = Plugin { kind: "CSIPlugin", name: "a", version: &version, endpoint };
            let sockets = Sockets::bind(&Default::default(), &kubelet, plugin).await.unwrap();
            let socket = kubelet.registration_socket("a");
            let answer = tokio::select! {
                error = sockets.serve(Default::default()) => panic!("{error}"),
                answer = ask(&socket) => answer.map(|info| info.versions),
            };
            let refusal = GetInfoError::Garbled("it is larger than 8 KiB".into());
            assert!(answer == if fits { Ok(vec![version]) } else { Err(refusal) }, "{length}");
        }
    }
}
