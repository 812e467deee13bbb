//! `/metrics` over HTTP. Whatever goes wrong here, the daemon's real work goes on.

use std::future::ready;
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::{Request, Response, StatusCode, http};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio_stream::wrappers::TcpListenerStream;

use super::Reporter;
use crate::problem::{CommonCode, Problem};
use crate::time::Backoff;

/// These three limits bound what a stranger on the network can make a root daemon hold.
const MOST_CONNECTIONS: usize = 16;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
const BUFFER_SIZE: usize = 16 << 10;

pub async fn serve_metrics(reporter: Reporter, address: SocketAddr) {
    let (mut problem, mut backoff) =
        (reporter.open_problems(), Backoff::up_to(Duration::from_secs(30)));
    // At boot, a daemon starts before the network has the address.
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(error) => problem.set([Problem::warning(
                CommonCode::MetricsUnavailable,
                address,
                format!("The daemon cannot serve metrics on {address} yet ({error})."),
                "It keeps trying. Free the address, or change RELIGHT_METRICS_ADDRESS.",
            )]),
        }
        tokio::time::sleep(backoff.pause()).await;
    };
    drop(problem);
    let connections = TcpListenerStream::new(listener);
    connections.for_each_concurrent(MOST_CONNECTIONS, |it| serve_connection(&reporter, it)).await;
}

async fn serve_connection(reporter: &Reporter, accepted: std::io::Result<TcpStream>) {
    let Ok(stream) = accepted else { return tokio::time::sleep(CONNECTION_TIMEOUT).await };
    let service = hyper::service::service_fn(|request| ready(answer(reporter, &request)));
    let mut http = http1::Builder::new();
    http.keep_alive(false).max_buf_size(BUFFER_SIZE);
    let connection = http.serve_connection(TokioIo::new(stream), service);
    // A client that fails or stalls is no problem of the daemon's.
    let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
}

fn answer(reporter: &Reporter, request: &Request<Incoming>) -> http::Result<Response<String>> {
    let metrics = reporter.metrics().filter(|_| request.uri().path() == "/metrics");
    let page = metrics.and_then(|metrics| metrics.render(&reporter.problems()).ok());
    let status = if page.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
    let body = page.unwrap_or_else(|| "the metrics are at /metrics\n".into());
    Response::builder().status(status).header(CONTENT_TYPE, prometheus::TEXT_FORMAT).body(body)
}
