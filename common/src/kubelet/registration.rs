//! The plugin's side of registration with the kubelet.
//!
//! The kubelet does not retry a registration that fails half way, as a CSI driver's does whenever
//! the API server starts after the kubelet. So the plugin has to offer itself again.

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;
use nix::unistd::Pid;
use proto::registration::registration_server::{Registration, RegistrationServer};
use proto::registration::{self as api, InfoRequest, PluginInfo};
use tokio::sync::watch;
use tonic::metadata::MetadataValue;
use tonic::service::Routes;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Result};

use super::Kubelet;
use super::plugin_info::{self, REFUSAL_HEADER};
use crate::grpc::{self, Listener};
use crate::problem::{CommonCode, Problem};
use crate::report::{OpenProblems, Reporter};
use crate::settings::UsageError;
use crate::time::Backoff;

const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Once a registration has lasted this long, earlier failures no longer count.
const STABLE_AFTER: Duration = Duration::from_secs(30);

/// The problem of our plugin `name`, which the kubelet does not have. `why` continues "the kubelet ...".
fn not_registered(name: &str, why: &str) -> Problem {
    let message = format!("Pods cannot use {name}, because the kubelet {why}.");
    let remedy = "The plugin offers itself again every 10 s at most. Fix the cause, unless it passes by itself.";
    Problem::error(CommonCode::PluginNotRegistered, name, message, remedy).expected_at_boot()
}

/// What the kubelet thinks of the plugin, as far as the plugin can tell. `why` continues "the kubelet ...".
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RegistrationState {
    Waiting,
    Registered { kubelet: Option<Pid> },
    Lost { kubelet: Option<Pid>, why: String },
}

/// What a plugin tells the kubelet about itself.
#[derive(Clone, Copy, Debug)]
pub struct Plugin<'a> {
    /// `CSIPlugin` or `DevicePlugin`.
    pub kind: &'a str,
    pub name: &'a str,
    pub version: &'a str,
    pub endpoint: &'a Path,
}

/// A plugin's two sockets.
#[derive(Debug)]
pub struct Sockets {
    registrar: Registrar,
    service: Listener,
    registration: Listener,
}

impl Sockets {
    pub async fn bind(
        reporter: &Reporter,
        kubelet: &Kubelet,
        plugin: Plugin<'_>,
    ) -> anyhow::Result<Self> {
        let registrar = Registrar::new(reporter, plugin)?;
        // In this order: the kubelet calls the service as soon as it sees the registration socket.
        let service = Listener::bind(reporter, plugin.endpoint).await?;
        let registration =
            Listener::bind(reporter, &kubelet.registration_socket(plugin.name)).await?;
        Ok(Self { registrar, service, registration })
    }

    /// Goes on with the sockets of an earlier process, which `kubelet` still has registered.
    pub fn resume(
        plugin: Plugin<'_>,
        service: Listener,
        registration: Listener,
        kubelet: Option<Pid>,
    ) -> anyhow::Result<Self> {
        let registrar = Registrar::new(&service.reporter, plugin)?;
        registrar.state.send_replace(RegistrationState::Registered { kubelet });
        Ok(Self { registrar, service, registration })
    }

    pub fn state(&self) -> watch::Sender<RegistrationState> {
        self.registrar.state.clone()
    }

    /// Serves both sockets, and returns only with the reason why it no longer can.
    pub async fn serve(self, routes: Routes) -> anyhow::Error {
        let reporter = self.registrar.reporter.clone();
        let answer =
            async |listener| grpc::answer(reporter.clone(), listener, routes.clone()).await;
        self.serve_with(answer, |_| {}).await
    }

    /// Like [`Self::serve`], for a plugin that answers on its service's socket by itself.
    /// `on_registration_socket` sees each one that is made.
    pub async fn serve_with(
        self,
        answer: impl AsyncFnMut(UnixListener) -> anyhow::Error,
        on_registration_socket: impl Fn(&UnixListener),
    ) -> anyhow::Error {
        let reporter = self.registrar.reporter.clone();
        let mut retry = Retry {
            name: self.registrar.info.name.clone(),
            state: self.state(),
            backoff: Backoff::up_to(LONGEST_PAUSE),
            problem: reporter.open_problems(),
        };
        let (state, mut is_first) = (self.state(), true);
        let routes = Routes::new(RegistrationServer::new(self.registrar));
        let register = async |listener| {
            // The kubelet takes each new socket for a new plugin, and will give a new verdict. A retry
            // on the old verdict would make it drop the plugin again, just after registering it.
            if !std::mem::take(&mut is_first) {
                state.send_replace(RegistrationState::Waiting);
            }
            on_registration_socket(&listener);
            grpc::answer(reporter.clone(), listener, routes.clone()).await
        };
        tokio::select! {
            error = self.registration.serve(register, async || retry.due().await) => error,
            error = self.service.serve(answer, std::future::pending) => error,
        }
    }
}

/// Decides when to make the registration socket again, which the kubelet takes for a new plugin.
struct Retry {
    name: String,
    state: watch::Sender<RegistrationState>,
    backoff: Backoff,
    problem: OpenProblems,
}

impl Retry {
    async fn due(&mut self) {
        let mut changes = self.state.subscribe();
        loop {
            let state = changes.borrow_and_update().clone();
            let pause = match &state {
                RegistrationState::Waiting => Duration::MAX,
                RegistrationState::Registered { .. } => STABLE_AFTER,
                // The next kubelet finds the socket by itself, and a new one would make it drop the
                // plugin for a second, just as it admits its pods.
                RegistrationState::Lost { kubelet, .. } if has_gone(*kubelet) => Duration::MAX,
                RegistrationState::Lost { why, .. } => {
                    self.problem.set([not_registered(&self.name, why)]);
                    self.backoff.pause()
                }
            };
            if tokio::time::timeout(pause, changes.changed()).await.is_ok() {
                continue;
            }
            if let RegistrationState::Lost { kubelet, .. } = state {
                if !has_gone(kubelet) {
                    self.state.send_replace(RegistrationState::Waiting);
                    return;
                }
            } else {
                self.backoff.reset();
                self.problem.clear();
                // `self` holds a sender, so this cannot fail.
                let _ = changes.changed().await;
            }
        }
    }
}

fn has_gone(kubelet: Option<Pid>) -> bool {
    kubelet.is_some_and(|pid| nix::sys::signal::kill(pid, None) == Err(Errno::ESRCH))
}

/// For `status`: why the kubelet refuses our plugin `name`, if that runs and is refused.
pub async fn refusal(kubelet: &Kubelet, name: &str) -> Option<Problem> {
    let socket = kubelet.registration_socket(name);
    let answer = match plugin_info::ask(&socket).await {
        Ok(info) => info,
        // A plugin that is refused makes its socket again, and may have done so this instant.
        Err(_) => plugin_info::ask(&socket).await.ok()?,
    };
    Some(not_registered(name, &format!("refused it ({})", answer.refusal?)))
}

/// Answers on the registration socket.
#[derive(Debug)]
struct Registrar {
    reporter: Reporter,
    info: PluginInfo,
    state: watch::Sender<RegistrationState>,
    /// The kubelet that refused the plugin and its reason, until one registers it.
    refusal: watch::Sender<Option<(Option<Pid>, String)>>,
}

impl Registrar {
    fn new(reporter: &Reporter, plugin: Plugin<'_>) -> Result<Self, UsageError> {
        let endpoint = plugin.endpoint.to_str().ok_or_else(|| {
            let path = plugin.endpoint.display();
            UsageError(format!("the kubelet needs a socket path in UTF-8, which {path} is not"))
        })?;
        let info = PluginInfo {
            r#type: plugin.kind.into(),
            name: plugin.name.into(),
            endpoint: endpoint.into(),
            supported_versions: vec![plugin.version.into()],
        };
        let state = watch::Sender::new(RegistrationState::Waiting);
        Ok(Self { reporter: reporter.clone(), info, state, refusal: watch::Sender::new(None) })
    }
}

#[tonic::async_trait]
impl Registration for Registrar {
    /// It changes nothing, since others than the kubelet ask too.
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>> {
        let mut response = Response::new(self.info.clone());
        let refusal = self.refusal.borrow();
        if let Some((_, reason)) = refusal.as_ref().filter(|(kubelet, _)| !has_gone(*kubelet)) {
            let reason = MetadataValue::from_bytes(reason.as_bytes());
            response.metadata_mut().insert_bin(REFUSAL_HEADER, reason);
        }
        Ok(response)
    }

    async fn notify_registration_status(
        &self,
        request: Request<api::RegistrationStatus>,
    ) -> Result<Response<api::RegistrationStatusResponse>> {
        let peer =
            request.extensions().get::<UdsConnectInfo>().and_then(|peer| peer.peer_cred?.pid());
        // Zero is a process in another PID namespace.
        let kubelet = peer.filter(|pid| *pid > 0).map(Pid::from_raw);
        let verdict = request.into_inner();
        let reason = plugin_info::refusal_reason(&verdict.error);
        self.refusal.send_replace((!verdict.plugin_registered).then(|| (kubelet, reason.clone())));
        self.state.send_replace(if verdict.plugin_registered {
            let message = format!("the kubelet registered {}", self.info.name);
            self.reporter.changed("register", "kubelet-asked", &self.info.name, message);
            RegistrationState::Registered { kubelet }
        } else {
            RegistrationState::Lost { kubelet, why: format!("refused it ({reason})") }
        });
        Ok(Response::new(api::RegistrationStatusResponse {}))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn refusals_back_off_and_a_kubelet_that_has_gone_gets_no_new_socket() {
        let state = watch::Sender::new(RegistrationState::Waiting);
        let mut retry = Retry {
            name: String::new(),
            state: state.clone(),
            backoff: Backoff::up_to(LONGEST_PAUSE),
            problem: Reporter::default().open_problems(),
        };
        let mut pause_after = async |kubelet| {
            state.send_replace(RegistrationState::Lost {
                kubelet: Some(kubelet),
                why: String::new(),
            });
            let started = Instant::now();
            tokio::time::timeout(STABLE_AFTER, retry.due()).await.ok().map(|()| started.elapsed())
        };
        let mut pauses = Vec::new();
        for _ in 0..8 {
            pauses.push(pause_after(Pid::this()).await.unwrap());
        }
        assert!(pauses[0] < Duration::from_secs(1) && pauses[7] >= LONGEST_PAUSE / 2, "{pauses:?}");
        assert_eq!(pause_after(Pid::from_raw(i32::MAX)).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_socket_that_replaces_a_removed_one_is_left_alone_until_the_kubelet_answers() {
        let root = tempfile::tempdir().unwrap();
        let (kubelet, endpoint) = (Kubelet::at(root.path()), &root.path().join("a.sock"));
        let plugin = Plugin { kind: "DevicePlugin", name: "a", version: "v1beta1", endpoint };
        let sockets = Sockets::bind(&Reporter::default(), &kubelet, plugin).await.unwrap();
        let (state, made) = (sockets.state(), &watch::Sender::new(0));
        let registered = RegistrationState::Registered { kubelet: None };
        state.send_replace(registered.clone());
        let check = async {
            made.subscribe().wait_for(|made| *made == 1).await.unwrap();
            assert_eq!(*state.borrow(), registered);
            std::fs::remove_file(kubelet.registration_socket("a")).unwrap();
            made.subscribe().wait_for(|made| *made == 2).await.unwrap();
            assert_eq!(*state.borrow(), RegistrationState::Waiting);
        };
        let answer = async |_| std::future::pending().await;
        tokio::select! {
            error = sockets.serve_with(answer, |_| made.send_modify(|it| *it += 1)) => panic!("{error}"),
            () = check => {}
        }
    }

    #[tokio::test]
    async fn the_kubelets_reason_is_told_until_it_registers_the_plugin() {
        use proto::registration::registration_client::RegistrationClient;

        let root = tempfile::tempdir().unwrap();
        let (kubelet, endpoint) = (Kubelet::at(root.path()), &root.path().join("a.sock"));
        let plugin = Plugin { kind: "CSIPlugin", name: "a", version: "1.0.0", endpoint };
        let sockets = Sockets::bind(&Reporter::default(), &kubelet, plugin).await.unwrap();
        let socket = kubelet.registration_socket("a");
        let notify = async |plugin_registered, error: &str| {
            let status = api::RegistrationStatus { plugin_registered, error: error.into() };
            let mut client = RegistrationClient::new(grpc::channel(&socket));
            client.notify_registration_status(status).await.unwrap();
        };
        let check = async {
            assert_eq!(refusal(&kubelet, "a").await, None);
            let made = || socket.metadata().and_then(|socket| socket.modified()).ok();
            let first = made();
            notify(false, "RegisterPlugin error -- topology collision").await;
            while made() == first {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            assert!(refusal(&kubelet, "a").await.unwrap().message.contains("(topology collision)"));
            notify(true, "").await;
            assert_eq!(refusal(&kubelet, "a").await, None);
        };
        tokio::select! {
            error = sockets.serve(Routes::default()) => panic!("{error}"),
            () = check => {}
        }
    }
}
