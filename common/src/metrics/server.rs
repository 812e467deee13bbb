//! `/metrics` over HTTP. Whatever goes wrong here, the daemon's real work goes on.

use std::convert::Infallible;
use std::future::ready;
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio_stream::wrappers::TcpListenerStream;

use crate::backoff::Backoff;
use crate::logging::Lasting;

/// Together they bound what a stranger on the network can make a root daemon hold.
const AT_ONCE: usize = 16;
const PATIENCE: Duration = Duration::from_secs(5);
const BUFFER: usize = 16 << 10;

pub async fn serve(address: SocketAddr) {
    let (mut lasting, mut backoff) = (Lasting::default(), Backoff::up_to(Duration::from_secs(30)));
    // At boot we start before the network has the address.
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(error) => lasting.set([format!("cannot serve metrics on {address} yet: {error}")]),
        }
        tokio::time::sleep(backoff.pause()).await;
    };
    drop(lasting);
    TcpListenerStream::new(listener).for_each_concurrent(AT_ONCE, talk).await;
}

async fn talk(accepted: std::io::Result<TcpStream>) {
    let Ok(stream) = accepted else { return tokio::time::sleep(PATIENCE).await };
    let service =
        hyper::service::service_fn(|request| ready(Ok::<_, Infallible>(answer(&request))));
    let mut http = http1::Builder::new();
    let talk =
        http.keep_alive(false).max_buf_size(BUFFER).serve_connection(TokioIo::new(stream), service);
    // A client's failure is the client's to report.
    let _ = tokio::time::timeout(PATIENCE, talk).await;
}

fn answer(request: &Request<Incoming>) -> Response<String> {
    let page = (request.uri().path() == "/metrics").then(super::render).flatten();
    let status = if page.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
    let mut response =
        Response::new(page.unwrap_or_else(|| "the metrics are at /metrics\n".into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(prometheus::TEXT_FORMAT));
    response
}
