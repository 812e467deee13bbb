//! gRPC over unix sockets.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::service::Routes;
use tonic::transport::{Channel, Endpoint, Server};
use tower::ServiceExt;

use crate::logging::Lasting;
use crate::socket::{self, SocketFile};
use crate::{metrics, service};

const UNIMPLEMENTED: &str = "12";
const REMOVAL_CHECK: Duration = Duration::from_secs(5);
/// Less than a kubelet takes to start.
const ROOM_CHECK: Duration = Duration::from_millis(100);

/// A socket that already queues connections. Dropping it removes the file.
#[derive(Debug)]
pub struct Listener {
    path: PathBuf,
    listener: UnixListener,
    file: SocketFile,
}

impl Listener {
    /// On a full disk it waits for room. A daemon that ended instead might be between two starts
    /// when the room comes, and the kubelet, back first, would fail its pods for good.
    pub async fn bind(path: &Path) -> Result<Self, socket::Error> {
        let mut lasting = Lasting::default();
        loop {
            match socket::bind(path) {
                Err(socket::Error::Io(_, error))
                    if matches!(
                        error.kind(),
                        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
                    ) =>
                {
                    let problem =
                        format!("no room for the socket {}; free some space", path.display());
                    service::status(&format!("waiting: {problem}"));
                    // The boot has no reason to wait for this.
                    service::ready();
                    lasting.set([problem]);
                    service::idle(tokio::time::sleep(ROOM_CHECK)).await;
                }
                result => {
                    let (listener, file) = result?;
                    lasting.set([]);
                    return Ok(Self { path: path.into(), listener, file });
                }
            }
        }
    }

    /// Takes over a socket that an earlier process has bound. `None` if its file has gone.
    pub fn adopt(listener: UnixListener) -> Option<Self> {
        let path = listener.local_addr().ok()?.as_pathname()?.to_owned();
        listener.set_nonblocking(true).ok()?;
        Some(Self { file: SocketFile::adopt(&path)?, path, listener })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Has `answer` serve the socket, and returns only with the reason why it no longer can.
    ///
    /// It makes the socket anew each time that `renew` completes, and if its file is removed.
    /// Connections that are open stay open.
    pub async fn serve(
        mut self,
        mut answer: impl AsyncFnMut(UnixListener) -> anyhow::Error,
        mut renew: impl AsyncFnMut(),
    ) -> anyhow::Error {
        let path = self.path.clone();
        let error = loop {
            let Self { listener, file, .. } = self;
            tokio::select! {
                error = answer(listener) => break error,
                () = renew() => {}
                () = removal(&file) => tracing::warn!("{} was removed; making it again", path.display()),
            }
            drop(file);
            self = match Self::bind(&path).await {
                Ok(next) => next,
                Err(error) => break error.into(),
            };
        };
        error.context(format!("cannot serve {}", path.display()))
    }
}

/// Answers calls on a non-blocking `listener`, and returns only with the reason why it no longer can.
pub async fn answer(listener: UnixListener, routes: Routes) -> anyhow::Error {
    let served = async {
        let incoming = UnixListenerStream::new(tokio::net::UnixListener::from_std(listener)?);
        let routes = routes.prepare();
        let service = tower::service_fn(move |request| call(routes.clone(), request));
        anyhow::Ok(Server::builder().serve_with_incoming(service, incoming).await?)
    };
    served.await.err().unwrap_or_else(|| anyhow!("the socket was closed"))
}

/// Answers calls on one connection until it ends. Once `go_away` completes, the client is told to make
/// its next calls on a new connection, and those under way go on.
pub async fn answer_connection(
    connection: UnixStream,
    routes: Routes,
    go_away: impl Future<Output = ()>,
) {
    let routes = routes.prepare();
    let service = hyper::service::service_fn(move |request: Request<_>| {
        call(routes.clone(), request.map(Body::new))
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

async fn call(routes: Routes, request: Request<Body>) -> Result<Response<Body>, Infallible> {
    let (uri, started) = (request.uri().clone(), Instant::now());
    let response = routes.oneshot(request).await?;
    // A method that we do not have must not become a label.
    if response.headers().get("grpc-status").is_none_or(|code| code != UNIMPLEMENTED) {
        metrics::served(uri.path().rsplit('/').next().unwrap_or_default(), started.elapsed());
    }
    Ok(response)
}

/// `kubeadm reset` wipes the kubelet's root under a daemon that keeps running.
async fn removal(file: &SocketFile) {
    while !file.is_gone() {
        tokio::time::sleep(REMOVAL_CHECK).await;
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
    let answer = metrics::asked("socket", tokio::time::timeout(limit, call)).await.ok();
    match answer.with_context(|| format!("no answer in {limit:?}"))? {
        Ok(response) => Ok(response.into_inner()),
        Err(status) => {
            Err(anyhow!("{:?}: {}", status.code(), crate::text::brief(status.message())))
        }
    }
}
