//! Restarting without the kubelet noticing.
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
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use common::grpc::{self, Listener};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;
use proto::device_plugin::device_plugin_server::DevicePluginServer;
use tokio::sync::{Notify, watch};
use tonic::service::Routes;

use crate::device::Kind;
use crate::fd_store;
use crate::plugin::Plugin;

const STREAM: &str = "stream";
const SERVICE: &str = "service";
const REGISTRATION: &str = "registration";

fn name(kind: Kind, role: &str) -> String {
    format!("{}-{role}", kind.name())
}

/// What the last process left.
pub struct Inheritance {
    listeners: HashMap<String, Listener>,
    streams: HashMap<String, InheritedStream>,
}

/// The three sockets of one device.
pub struct Inherited {
    pub service: Listener,
    pub registration: Listener,
    pub stream: InheritedStream,
}

/// The kubelet's stream from an earlier process. Dropping it ends the stream.
pub struct InheritedStream(UnixStream);

impl Inheritance {
    /// Dropping it removes the socket files that nobody has taken.
    pub fn receive() -> Self {
        let mut all = Self { listeners: HashMap::new(), streams: HashMap::new() };
        for (name, socket) in fd_store::inherit() {
            if name.ends_with(STREAM) {
                all.streams.insert(name, InheritedStream(socket.into()));
            } else if let Some(listener) =
                Listener::adopt(common::legacy::reporter(), socket.into())
            {
                all.listeners.insert(name, listener);
            } else {
                fd_store::forget(&name);
            }
        }
        all
    }

    /// `None` unless all three are there.
    pub fn take(&mut self, kind: Kind) -> Option<Inherited> {
        Some(Inherited {
            stream: self.streams.remove(&name(kind, STREAM))?,
            service: self.listeners.remove(&name(kind, SERVICE))?,
            registration: self.listeners.remove(&name(kind, REGISTRATION))?,
        })
    }
}

impl InheritedStream {
    /// Completes when the kubelet closes the connection or sends anything on it, which nobody can answer.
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
        end(&self.0);
    }
}

/// Closing is not enough, as systemd has the connection too. It lets go of one that has ended.
fn end(connection: &UnixStream) {
    // It fails only if the connection has ended already.
    let _ = connection.shutdown(Shutdown::Both);
}

pub fn keep_registration(kind: Kind, listener: &UnixListener) {
    fd_store::keep(&name(kind, REGISTRATION), listener);
}

/// Answers calls on `listener`, and returns only with the reason why it no longer can.
///
/// Each connection with calls on it holds a receiver of `restarting`. When that turns true, it
/// finishes its calls and lets go.
pub async fn serve(
    listener: UnixListener,
    plugin: &Plugin,
    restarting: &watch::Sender<bool>,
) -> io::Result<Infallible> {
    fd_store::keep(&name(plugin.device.kind, SERVICE), &listener);
    let listener = tokio::net::UnixListener::from_std(listener)?;
    loop {
        let (connection, _) = listener.accept().await?;
        let copy = connection.as_fd().try_clone_to_owned()?;
        tokio::spawn(answer(connection, copy, plugin.clone(), restarting.subscribe()));
    }
}

async fn answer(
    connection: tokio::net::UnixStream,
    copy: OwnedFd,
    plugin: Plugin,
    mut restarting: watch::Receiver<bool>,
) {
    let (kind, stream_opened) = (plugin.device.kind, Arc::new(Notify::new()));
    let plugin = Plugin { stream_opened: stream_opened.clone(), ..plugin };
    let routes = Routes::new(DevicePluginServer::new(plugin));
    let (calls_end, copy) = (Notify::new(), UnixStream::from(copy));
    let keep_stream = async {
        let is_open = tokio::select! {
            () = stream_opened.notified() => true,
            _ = restarting.wait_for(|restarting| *restarting) => false,
        };
        calls_end.notify_one();
        if !is_open {
            stream_opened.notified().await;
        }
        fd_store::keep(&name(kind, STREAM), &copy);
        drop(restarting);
        std::future::pending().await
    };
    tokio::select! {
        () = grpc::answer_connection(common::legacy::reporter().clone(), connection, routes, calls_end.notified()) => end(&copy),
        () = keep_stream => {}
    }
}
