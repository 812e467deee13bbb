//! The daemon.

use std::convert::Infallible;
use std::time::Duration;

use common::program::Outcome;
use common::registration::{self, Sockets, Standing};
use common::service::{self, Stop};
use futures::future::select_all;
use proto::device_plugin::device_plugin_server::DevicePluginServer;
use tokio::sync::watch;
use tonic::service::Routes;

use crate::cli::Settings;
use crate::health::Monitor;
use crate::host::Host;
use crate::plugin::Plugin;

/// For a kubelet that has registered us to open its stream, or for one that is stopping to be gone.
const STREAM_PATIENCE: Duration = Duration::from_secs(2);

pub async fn run(settings: &Settings) -> anyhow::Result<Outcome> {
    Stop::listen()?.or(work(settings)).await.transpose().map(|_| Outcome::Fine)
}

async fn work(settings: &Settings) -> anyhow::Result<Infallible> {
    let mut monitor = Monitor::new(Host::at(&settings.host_root));
    let mut servers = Vec::new();
    for device in settings.devices() {
        let resource = settings.resource(device.kind);
        let endpoint = settings
            .kubelet
            .plugin_folder(&settings.domain)
            .join(format!("{}.sock", device.kind.name()));
        let identity = registration::Plugin {
            kind: "DevicePlugin",
            name: &resource,
            version: "v1beta1",
            endpoint: &endpoint,
        };
        let sockets = Sockets::bind(&settings.kubelet, identity).await?;
        let healthy = monitor.add(device.clone(), resource);
        let plugin =
            Plugin { device, slots: settings.slots, healthy, listeners: watch::Sender::new(()) };
        servers.push(Box::pin(serve(sockets, plugin)));
    }

    // No call is answered before this, so the kubelet's first list is the truth.
    monitor.settle().await;
    service::ready();
    tokio::select! {
        (error, ..) = select_all(servers) => Err(error),
        never = monitor.follow() => match never {},
    }
}

async fn serve(sockets: Sockets, plugin: Plugin) -> anyhow::Error {
    let guard = notice_ended_streams(sockets.standing(), plugin.listeners.clone());
    tokio::select! {
        error = sockets.serve(Routes::new(DevicePluginServer::new(plugin))) => error,
        never = guard => match never {},
    }
}

/// The kubelet never reopens a `ListAndWatch` stream. It keeps the registration, and has no devices.
async fn notice_ended_streams(
    standing: watch::Sender<Standing>,
    listeners: watch::Sender<()>,
) -> Infallible {
    let mut changes = standing.subscribe();
    loop {
        // We hold a sender, so these waits cannot fail.
        let _ = changes.wait_for(|now| matches!(now, Standing::Registered { .. })).await;
        listeners.closed().await;
        changes.mark_unchanged();
        if tokio::time::timeout(STREAM_PATIENCE, changes.changed()).await.is_err()
            && listeners.is_closed()
        {
            standing.send_modify(|now| {
                if let Standing::Registered { kubelet } = *now {
                    *now = Standing::Lost { kubelet, why: "has stopped listening".into() };
                }
            });
        }
    }
}
