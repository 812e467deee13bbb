//! Serves and calls gRPC over unix sockets.

pub mod socket;

use std::convert::Infallible;
use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::service::Routes;
use tonic::transport::{Channel, Endpoint, Server};
use tower::ServiceExt;

use self::socket::SocketFile;
use crate::problem::{CommonCode, Problem};
use crate::report::Reporter;
use crate::{systemd, text};

const UNIMPLEMENTED: &str = "12";
const REMOVAL_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// This is less than a kubelet takes to start.
const SPACE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A socket that already queues connections. Dropping it removes the file.
#[derive(Debug)]
pub struct Listener {
    pub(crate) reporter: Reporter,
    listener: UnixListener,
    file: SocketFile,
}

impl Listener {
    /// Binds `path`. On a full disk it waits for space.
    ///
    /// If the daemon exited instead, the kubelet could come back before it once there is space, and
    /// would reject the pods that need the plugin.
    pub async fn bind(reporter: &Reporter, path: &Path) -> Result<Self, socket::Error> {
        let (mut problem, name) = (reporter.open_problems(), path.display());
        let (listener, file) = loop {
            match socket::bind(path) {
                Err(socket::Error::Io(_, why))
                    if matches!(why.kind(), StorageFull | QuotaExceeded) => {}
                result => break result?,
            }
            let message = format!("There is no room for the socket {name}.");
            reporter.set_status(&format!("waiting: {message}"));
            // The boot has no reason to wait for this.
            systemd::ready();
            let remedy = "Free some space on that disk.";
            problem.set([Problem::error(CommonCode::NoRoomForSocket, &name, message, remedy)]);
            systemd::idle(tokio::time::sleep(SPACE_CHECK_INTERVAL)).await;
        };
        if file.replaced_dead_socket {
            let message = format!("Replaced the dead socket {name}.");
            let repair = Problem::repaired(CommonCode::DeadSocket, name, message);
            reporter.repaired("remove", "dead-socket", repair);
        }
        Ok(Self { reporter: reporter.clone(), listener, file })
    }

    /// Takes over a socket that an earlier process has bound. `None` if its file has gone.
    pub fn adopt(reporter: &Reporter, listener: UnixListener) -> Option<Self> {
        let path = listener.local_addr().ok()?.as_pathname()?.to_owned();
        listener.set_nonblocking(true).ok()?;
        Some(Self { reporter: reporter.clone(), file: SocketFile::adopt(path)?, listener })
    }

    pub fn path(&self) -> &Path {
        &self.file.path
    }

    /// Has `answer` serve the socket, and returns only with the reason why it no longer can.
    ///
    /// It makes the socket again each time that `renew` completes, and if its file is removed.
    /// Connections that are open stay open.
    pub async fn serve(
        mut self,
        mut answer: impl AsyncFnMut(UnixListener) -> anyhow::Error,
        mut renew: impl AsyncFnMut(),
    ) -> anyhow::Error {
        let path = self.path().to_owned();
        let error = loop {
            let Self { reporter, listener, file } = self;
            tokio::select! {
                error = answer(listener) => break error,
                () = renew() => {}
                () = removal(&file) => tracing::warn!("{} was removed; making it again", path.display()),
            }
            drop(file);
            self = match Self::bind(&reporter, &path).await {
                Ok(next) => next,
                Err(error) => break error.into(),
            };
        };
        error.context(format!("cannot serve {}", path.display()))
    }
}

/// Answers calls on a non-blocking `listener`, and returns only with the reason why it no longer can.
pub async fn answer(reporter: Reporter, listener: UnixListener, routes: Routes) -> anyhow::Error {
    let served = async {
        let incoming = UnixListenerStream::new(tokio::net::UnixListener::from_std(listener)?);
        let routes = routes.prepare();
        let service =
            tower::service_fn(move |request| call(reporter.clone(), routes.clone(), request));
        anyhow::Ok(Server::builder().serve_with_incoming(service, incoming).await?)
    };
    served.await.err().unwrap_or_else(|| anyhow!("the socket was closed"))
}

/// Answers calls on one connection until it ends. Once `go_away` completes, the client is told to make
/// its next calls on a new connection, and those under way go on.
pub async fn answer_connection(
    reporter: Reporter,
    connection: UnixStream,
    routes: Routes,
    go_away: impl Future<Output = ()>,
) {
    let routes = routes.prepare();
    let service = hyper::service::service_fn(move |request: Request<_>| {
        call(reporter.clone(), routes.clone(), request.map(Body::new))
    });
    let builder = http2::Builder::new(TokioExecutor::new());
    let mut connection =
        std::pin::pin!(builder.serve_connection(TokioIo::new(connection), service));
    let ended = tokio::select! {
        biased;
        () = go_away => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
        ended = &mut connection => ended,
    };
    if let Err(error) = ended {
        tracing::debug!("a connection has failed: {error}");
    }
}

async fn call(
    reporter: Reporter,
    routes: Routes,
    request: Request<Body>,
) -> Result<Response<Body>, Infallible> {
    let (uri, started) = (request.uri().clone(), Instant::now());
    let response = routes.oneshot(request).await?;
    // A client chooses the name of an unknown method, so that must not become a metric label.
    if let Some(metrics) = reporter.metrics()
        && response.headers().get("grpc-status").is_none_or(|code| code != UNIMPLEMENTED)
    {
        let method = uri.path().rsplit('/').next().unwrap_or_default();
        metrics.served_calls.with_label_values(&[method]).observe(started.elapsed().as_secs_f64());
    }
    Ok(response)
}

/// Returns when the socket's file has gone, as it does when `kubeadm reset` wipes the kubelet's root.
async fn removal(file: &SocketFile) {
    while !file.is_gone() {
        tokio::time::sleep(REMOVAL_CHECK_INTERVAL).await;
    }
}

/// A channel to the socket at `path`, which connects when it is first used.
pub fn channel(path: &Path) -> Channel {
    let path = path.to_owned();
    let connector = tower::service_fn(move |_| {
        let path = path.clone();
        async move { UnixStream::connect(path).await.map(TokioIo::new) }
    });
    Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector)
}

/// The answer to one call, unless it takes longer than `limit`.
pub async fn within<T>(
    limit: Duration,
    call: impl Future<Output = tonic::Result<tonic::Response<T>>>,
) -> anyhow::Result<T> {
    let answer = tokio::time::timeout(limit, call).await.ok();
    let answer = answer.with_context(|| format!("no answer in {limit:?}"))?;
    let failed = |status: Status| anyhow!("{:?}: {}", status.code(), text::brief(status.message()));
    answer.map(tonic::Response::into_inner).map_err(failed)
}
