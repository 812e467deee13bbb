//! Asks each socket's plugin what it is, and the kubelet which plugins it has.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::grpc::socket;
use common::kubelet::Kubelet;
use common::kubelet::plugin_info::{self, GetInfoError, Info};
use common::kubelet::plugin_registry::{PluginSocket, Scan, SocketId};
use common::problem::Problem;
use futures::StreamExt;
use tokio::time::Instant;

use crate::code::Code;
use crate::kubelet_view::{KubeletClient, KubeletView};

/// This lets many hung plugins time out side by side, and is far below the limit on descriptors.
const MAX_CONCURRENT_CALLS: usize = 128;
const RETRY_INTERVAL: Duration = Duration::from_secs(20);
/// `plugins/` holds all sorts of sockets, and those that are not plugins should rarely be disturbed.
const DEPRECATED_RETRY_INTERVAL: Duration = Duration::from_secs(60 * 60);

#[derive(Debug, Default)]
pub struct Observation {
    /// The result of [`running_kubelet`].
    pub kubelet: Option<SocketId>,
    pub sockets: Vec<Socket>,
    pub view: KubeletView,
}

#[derive(Clone, Debug, Default)]
pub struct Socket {
    pub file: PluginSocket,
    /// The answer to `GetInfo`, or `None` if the plugin was not asked.
    pub info: Option<Result<Info, GetInfoError>>,
    pub is_endpoint_served: bool,
}

impl Socket {
    /// What the plugin said, if it answered.
    pub fn plugin(&self) -> Option<&Info> {
        self.info.as_ref()?.as_ref().ok()
    }

    pub fn is_of_type(&self, kind: &str) -> bool {
        self.plugin().is_some_and(|info| info.kind == kind)
    }
}

/// Identifies the running kubelet by its pod-resources socket, which it makes again at each start.
pub fn running_kubelet(kubelet: &Kubelet) -> io::Result<Option<SocketId>> {
    let id = || kubelet.pod_resources_socket().metadata().map(SocketId::from).unwrap_or_default();
    Ok(kubelet.is_running()?.then(id))
}

pub fn scan_problems(scan: &Scan) -> Vec<Problem> {
    scan.errors.iter().map(|(path, error)| unreadable(path, error)).collect()
}

pub fn unreadable(path: &Path, error: impl Display) -> Problem {
    let path = path.display();
    let message = format!("{path} cannot be read ({error}), so the plugins there are not checked.");
    Problem::error(Code::PluginRegistryUnreadable, path, message, "Check that path and its disk.")
}

/// Each answer has the time from which a plugin that did not answer may be asked again.
type Answers = HashMap<(PathBuf, SocketId), (Instant, Result<Info, GetInfoError>)>;

/// It remembers answers, so that a healthy plugin is asked only once.
pub struct Observer<'a> {
    kubelet: KubeletClient<'a>,
    answers: Answers,
}

impl<'a> Observer<'a> {
    pub fn new(kubelet: KubeletClient<'a>) -> Self {
        Self { kubelet, answers: HashMap::new() }
    }

    pub async fn look(
        &mut self,
        files: Vec<PluginSocket>,
        kubelet: Option<SocketId>,
    ) -> Observation {
        let present: HashSet<_> = files.iter().map(key).collect();
        self.answers.retain(|key, (retry_at, answer)| match answer {
            _ if !present.contains(key) => false,
            // A refusal can end while the socket stays.
            Ok(info) => info.refusal.is_none(),
            Err(GetInfoError::NoAnswer(_)) => Instant::now() < *retry_at,
            Err(_) => true,
        });
        let (mut deprecated, current): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| file.is_deprecated);
        let mut sockets = ask(&mut self.answers, current, RETRY_INTERVAL).await;

        // Most sockets in `plugins/` are the endpoints of those plugins, and need not be asked.
        let endpoints = sockets.iter().filter_map(|it| it.plugin()?.endpoint.canonicalize().ok());
        let endpoints: HashSet<_> = endpoints.collect();
        deprecated.retain(|file| file.is_live && !endpoints.contains(&file.path));

        // A silent plugin may turn out to be a driver, and then it matters whether the API server was up.
        let may_be_driver = |socket: &Socket| {
            socket.is_of_type("CSIPlugin")
                || matches!(socket.info, Some(Err(GetInfoError::NoAnswer(_))))
        };
        let wants_drivers = kubelet.is_some() && sockets.iter().any(may_be_driver);
        let wants_devices =
            kubelet.is_some() && sockets.iter().any(|socket| socket.is_of_type("DevicePlugin"));
        let (view, deprecated) = tokio::join!(
            self.kubelet.view(wants_drivers, wants_devices),
            ask(&mut self.answers, deprecated, DEPRECATED_RETRY_INTERVAL),
        );
        sockets.extend(deprecated.into_iter().filter(|socket| socket.plugin().is_some()));
        Observation { kubelet, sockets, view }
    }
}

/// Calls `GetInfo` on each live socket that is not in `answers` yet.
async fn ask(answers: &mut Answers, files: Vec<PluginSocket>, retry: Duration) -> Vec<Socket> {
    let live = files.iter().filter(|file| file.is_live).map(key);
    let new: Vec<_> = live.filter(|key| !answers.contains_key(key)).collect();
    let calls = futures::stream::iter(new).map(async |key| {
        let answer = plugin_info::ask(&key.0).await;
        (key, (Instant::now() + retry, answer))
    });
    answers.extend(calls.buffer_unordered(MAX_CONCURRENT_CALLS).collect::<Vec<_>>().await);

    let socket = |file: PluginSocket| {
        let info = answers.get(&key(&file)).map(|(_, answer)| answer.clone());
        let is_endpoint_served =
            matches!(&info, Some(Ok(info)) if socket::is_served(&info.endpoint).unwrap_or(false));
        Socket { file, info, is_endpoint_served }
    };
    files.into_iter().map(socket).collect()
}

/// Tells a socket from every other, and from a later one at the same path.
pub fn key(file: &PluginSocket) -> (PathBuf, SocketId) {
    (file.path.clone(), file.id)
}
