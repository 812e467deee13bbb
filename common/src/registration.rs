//! The plugin's side of registration with the kubelet.
//!
//! The kubelet does not retry a registration that fails half way, as a CSI driver's does whenever
//! the API server starts after the kubelet. So the plugin has to offer itself again.

use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;
use nix::unistd::Pid;
use proto::registration::registration_server::{Registration, RegistrationServer};
use proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
};
use tokio::sync::watch;
use tonic::service::Routes;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Result};

use crate::backoff::Backoff;
use crate::grpc::Listener;
use crate::kubelet::Kubelet;
use crate::logging::{self, Lasting};
use crate::program::UsageError;

const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A registration that has lasted this long has ended the trouble before it.
const STEADY: Duration = Duration::from_secs(30);

/// What the kubelet thinks of the plugin, as far as the plugin can tell.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Waiting,
    Registered {
        kubelet: Option<Pid>,
    },
    /// `why` continues "the kubelet ...".
    Lost {
        kubelet: Option<Pid>,
        why: String,
    },
}

/// A plugin as it introduces itself.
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
    info: PluginInfo,
    service: Listener,
    registration: Listener,
    standing: watch::Sender<Standing>,
}

impl Sockets {
    pub async fn bind(kubelet: &Kubelet, plugin: Plugin<'_>) -> anyhow::Result<Self> {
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
        // In this order: the kubelet calls the service as soon as it sees the registration socket.
        let service = Listener::bind(plugin.endpoint).await?;
        let registration = Listener::bind(&kubelet.registration_socket(plugin.name)).await?;
        Ok(Self { info, service, registration, standing: watch::Sender::new(Standing::Waiting) })
    }

    pub fn standing(&self) -> watch::Sender<Standing> {
        self.standing.clone()
    }

    /// Serves both sockets, and returns only with the reason why it no longer can.
    pub async fn serve(self, routes: Routes) -> anyhow::Error {
        let mut retry = Retry {
            name: self.info.name.clone(),
            standing: self.standing.clone(),
            backoff: Backoff::up_to(LONGEST_PAUSE),
            lasting: Lasting::default(),
        };
        let registrar = Registrar { info: self.info, standing: self.standing };
        let registrar = Routes::new(RegistrationServer::new(registrar));
        tokio::select! {
            error = self.registration.serve(registrar, async || retry.due().await) => error,
            error = self.service.serve(routes, std::future::pending) => error,
        }
    }
}

/// Decides when to make the registration socket anew, which the kubelet takes for a new plugin.
struct Retry {
    name: String,
    standing: watch::Sender<Standing>,
    backoff: Backoff,
    lasting: Lasting,
}

impl Retry {
    async fn due(&mut self) {
        let mut changes = self.standing.subscribe();
        loop {
            let standing = changes.borrow_and_update().clone();
            let pause = match &standing {
                Standing::Waiting => Duration::MAX,
                Standing::Registered { .. } => STEADY,
                // The next kubelet finds the socket by itself, and a new one would make it drop the
                // plugin for a second, just as it admits its pods.
                Standing::Lost { kubelet, .. } if has_gone(*kubelet) => Duration::MAX,
                Standing::Lost { why, .. } => {
                    self.lasting.set_with_waits(
                        [],
                        [format!("the kubelet {why}; offering {} again", self.name)],
                    );
                    self.backoff.pause()
                }
            };
            if tokio::time::timeout(pause, changes.changed()).await.is_ok() {
                continue;
            }
            if let Standing::Lost { kubelet, .. } = standing {
                if !has_gone(kubelet) {
                    self.standing.send_replace(Standing::Waiting);
                    return;
                }
            } else {
                self.backoff.reset();
                self.lasting.set([]);
                // `self` holds a sender, so this cannot fail.
                let _ = changes.changed().await;
            }
        }
    }
}

fn has_gone(kubelet: Option<Pid>) -> bool {
    kubelet.is_some_and(|pid| nix::sys::signal::kill(pid, None) == Err(Errno::ESRCH))
}

struct Registrar {
    info: PluginInfo,
    standing: watch::Sender<Standing>,
}

#[tonic::async_trait]
impl Registration for Registrar {
    /// It changes nothing, since others than the kubelet ask too.
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>> {
        Ok(Response::new(self.info.clone()))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>> {
        let peer =
            request.extensions().get::<UdsConnectInfo>().and_then(|peer| peer.peer_cred?.pid());
        // Zero is a process in another PID namespace.
        let kubelet = peer.filter(|pid| *pid > 0).map(Pid::from_raw);
        let verdict = request.into_inner();
        self.standing.send_replace(if verdict.plugin_registered {
            let name = &self.info.name;
            logging::change(
                "register",
                "kubelet-asked",
                name,
                format!("the kubelet registered {name}"),
            );
            Standing::Registered { kubelet }
        } else {
            Standing::Lost { kubelet, why: format!("refused it ({:.500})", verdict.error) }
        });
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn refusals_back_off_and_a_kubelet_that_has_gone_gets_no_new_socket() {
        let standing = watch::Sender::new(Standing::Waiting);
        let mut retry = Retry {
            name: String::new(),
            standing: standing.clone(),
            backoff: Backoff::up_to(LONGEST_PAUSE),
            lasting: Lasting::default(),
        };
        let mut pause_after = async |kubelet| {
            standing.send_replace(Standing::Lost { kubelet: Some(kubelet), why: String::new() });
            let started = Instant::now();
            tokio::time::timeout(STEADY, retry.due()).await.ok().map(|()| started.elapsed())
        };
        let mut pauses = Vec::new();
        for _ in 0..8 {
            pauses.push(pause_after(Pid::this()).await.unwrap());
        }
        assert!(pauses[0] < Duration::from_secs(1) && pauses[7] >= LONGEST_PAUSE / 2, "{pauses:?}");
        assert_eq!(pause_after(Pid::from_raw(i32::MAX)).await, None);
    }
}
