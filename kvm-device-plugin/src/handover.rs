//! Lets the daemon restart without the kubelet noticing.
//!
//! The moment its `ListAndWatch` stream ends, the kubelet has no devices, and fails each pod that
//! arrives for good. So systemd keeps three sockets of each device open between two processes:
//!
//! - The connection with the stream. The kubelet has been told (HTTP/2's GOAWAY) to make no more
//!   calls on it, so the next process needs none of its state, and only holds it open.
//! - The service's listener. An `Allocate` waits in its queue for the next process.
//! - The registration socket, since a new one makes the kubelet drop the plugin for a second.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};

use common::grpc::{self, Listener};
use common::report::Reporter;
use futures::future::{FutureExt, select};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;
use proto::device_plugin::device_plugin_server::DevicePluginServer;
use tokio::sync::watch;
use tonic::service::Routes;

use crate::device_kind::Kind;
use crate::fd_store;
use crate::plugin::Plugin;

const STREAM: &str = "stream";
const SERVICE: &str = "service";
const REGISTRATION: &str = "registration";

fn name(kind: Kind, role: &str) -> String {
    format!("{}-{role}", kind.name())
}

/// The sockets that the last process stored. Dropping this removes the files of those that are left.
pub struct StoredSockets {
    listeners: HashMap<String, Listener>,
    streams: HashMap<String, InheritedStream>,
}

/// The three sockets of one device.
pub struct DeviceSockets {
    pub service: Listener,
    pub registration: Listener,
    pub stream: InheritedStream,
}

/// The kubelet's stream from an earlier process. Dropping it ends the stream.
pub struct InheritedStream(UnixStream);

impl StoredSockets {
    pub fn receive(reporter: &Reporter) -> Self {
        let mut all = Self { listeners: HashMap::new(), streams: HashMap::new() };
        for (name, socket) in fd_store::inherit() {
            if name.ends_with(STREAM) {
                all.streams.insert(name, InheritedStream(socket.into()));
            } else if let Some(listener) = Listener::adopt(reporter, socket.into()) {
                all.listeners.insert(name, listener);
            } else {
                fd_store::remove(&name);
            }
        }
        all
    }

    /// Returns `None` unless all three of the device's sockets are there.
    pub fn take(&mut self, kind: Kind) -> Option<DeviceSockets> {
        Some(DeviceSockets {
            stream: self.streams.remove(&name(kind, STREAM))?,
            service: self.listeners.remove(&name(kind, SERVICE))?,
            registration: self.listeners.remove(&name(kind, REGISTRATION))?,
        })
    }
}

impl InheritedStream {
    /// Completes when the kubelet closes the connection or sends anything on it. This process could not
    /// answer, as it does not have the connection's HTTP/2 state.
    pub async fn ended(&self) -> io::Result<()> {
        self.0.set_nonblocking(true)?;
        let stream = tokio::net::UnixStream::from_std(self.0.try_clone()?)?;
        stream.readable().await
    }

    pub fn kubelet(&self) -> Option<Pid> {
        let peer = getsockopt(&self.0, sockopt::PeerCredentials);
        peer.ok().map(|peer| peer.pid()).filter(|pid| *pid > 0).map(Pid::from_raw)
    }
}

impl Drop for InheritedStream {
    fn drop(&mut self) {
        shut_down(&self.0);
    }
}

/// Closing is not enough, because systemd has the connection too. It drops one that is shut down.
fn shut_down(connection: &UnixStream) {
    // It fails only if the connection has ended already.
    let _ = connection.shutdown(Shutdown::Both);
}

pub fn store_registration(kind: Kind, listener: &UnixListener) {
    fd_store::store(&name(kind, REGISTRATION), listener);
}

/// Answers calls on `listener`, and returns only with the reason why it no longer can.
///
/// Each connection holds a receiver of `restarting` until it has closed or systemd has it. So the
/// process may exit once no receiver is left.
pub async fn serve(
    reporter: &Reporter,
    listener: UnixListener,
    plugin: &Plugin,
    restarting: &watch::Sender<bool>,
) -> io::Result<Infallible> {
    fd_store::store(&name(plugin.device.kind, SERVICE), &listener);
    let listener = tokio::net::UnixListener::from_std(listener)?;
    loop {
        let (connection, _) = listener.accept().await?;
        let duplicate = connection.as_fd().try_clone_to_owned()?.into();
        let plugin = Plugin { has_stream: watch::Sender::new(false), ..plugin.clone() };
        let restarting = restarting.subscribe();
        tokio::spawn(serve_connection(reporter.clone(), connection, duplicate, plugin, restarting));
    }
}

/// `duplicate` is a second descriptor of `connection`, which the HTTP/2 server takes for itself.
async fn serve_connection(
    reporter: Reporter,
    connection: tokio::net::UnixStream,
    duplicate: UnixStream,
    plugin: Plugin,
    restarting: watch::Receiver<bool>,
) {
    // The client must make no new call on a connection that may outlive this process. So it gets a
    // GOAWAY as soon as it opens its stream, or when a restart begins.
    let stream_opens = turns_true(plugin.has_stream.subscribe());
    let restart_begins = turns_true(restarting.clone());
    let go_away = select(Box::pin(stream_opens), Box::pin(restart_begins)).map(drop);
    // This goes on during a restart, because a `ListAndWatch` call may already be on its way.
    let store_stream = async {
        turns_true(plugin.has_stream.subscribe()).await;
        fd_store::store(&name(plugin.device.kind, STREAM), &duplicate);
        drop(restarting);
        std::future::pending().await
    };
    let routes = Routes::new(DevicePluginServer::new(plugin.clone()));
    tokio::select! {
        () = grpc::answer_connection(reporter, connection, routes, go_away) => shut_down(&duplicate),
        () = store_stream => {}
    }
}

/// It also completes if the sender is dropped, which happens only as the process ends.
async fn turns_true(mut flag: watch::Receiver<bool>) {
    let _ = flag.wait_for(|flag| *flag).await;
}
