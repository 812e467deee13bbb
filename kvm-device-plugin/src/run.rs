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
        let works = device.examine(&Host::at(&settings.host_root)).is_ok();
        let healthy = monitor.add(device.clone(), settings.resource(device.kind));
        let plugin =
            Plugin { device, slots: settings.slots, healthy, listeners: watch::Sender::new(()) };
        // On a full disk this waits for room, which the device's copy needs too.
        let sockets = if works { Some(bind(settings, &plugin).await?) } else { None };
        servers.push(Box::pin(serve(settings, sockets, plugin)));
    }

    // No call is answered before this, so the kubelet's first list is the truth.
    monitor.settle().await;
    service::ready();
    tokio::select! {
        (result, ..) = select_all(servers) => result,
        never = monitor.follow() => match never {},
    }
}

async fn bind(settings: &Settings, plugin: &Plugin) -> anyhow::Result<Sockets> {
    let kind = plugin.device.kind;
    let identity = registration::Plugin {
        kind: "DevicePlugin",
        name: &settings.resource(kind),
        version: "v1beta1",
        endpoint: &settings
            .kubelet
            .plugin_folder(&settings.domain)
            .join(format!("{}.sock", kind.name())),
    };
    Sockets::bind(&settings.kubelet, identity).await
}

/// A device gets its sockets once it has worked. A plugin that is registered with no healthy device
/// looks just like one whose registration was lost, and plugin-watcher would repair it in vain.
async fn serve(
    settings: &Settings,
    sockets: Option<Sockets>,
    plugin: Plugin,
) -> anyhow::Result<Infallible> {
    let sockets = match sockets {
        Some(sockets) => sockets,
        None => {
            plugin.healthy.clone().wait_for(|healthy| *healthy).await?;
            bind(settings, &plugin).await?
        }
    };
    let guard = notice_ended_streams(sockets.standing(), plugin.listeners.clone());
    tokio::select! {
        error = sockets.serve(Routes::new(DevicePluginServer::new(plugin))) => Err(error),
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
