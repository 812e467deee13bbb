//! `run`: registers each device with the kubelet, and keeps it registered.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::kubelet::registration::{self, RegistrationState, Sockets};
use common::report::{Outcome, Reporter};
use common::systemd::{self, Stop};
use futures::future::select_all;
use tokio::signal::unix::SignalKind;
use tokio::sync::watch;

use crate::cli::Settings;
use crate::device::Device;
use crate::handover::{self, DeviceSockets, InheritedStream, StoredSockets};
use crate::health::Monitor;
use crate::host::Host;
use crate::plugin::Plugin;
use crate::pod_resources::KubeletDevices;

/// How long a kubelet gets to open its stream after registering the plugin, or to exit after closing it.
const STREAM_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a restart waits for the calls that are under way.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn run(reporter: &Reporter, settings: &Settings) -> anyhow::Result<Outcome> {
    let restarting = watch::Sender::new(false);
    let mut work = Box::pin(serve_all(reporter, settings, &restarting));
    match Stop::listen()?.or_signal(&mut work).await {
        Ok(Err(error)) => return Err(error),
        // The unit is stopped with SIGINT, so after any SIGTERM systemd starts the next process.
        Err(signal) if signal == SignalKind::terminate() && systemd::under_unit() => {
            // Dropping it would remove the sockets, which the next process takes over.
            std::mem::forget(work);
            restarting.send_replace(true);
            if tokio::time::timeout(DRAIN_TIMEOUT, restarting.closed()).await.is_err() {
                tracing::warn!("a client has not finished its calls in {DRAIN_TIMEOUT:?}");
            }
        }
        Err(_) => {}
    }
    Ok(Outcome::Fine)
}

async fn serve_all(
    reporter: &Reporter,
    settings: &Settings,
    restarting: &watch::Sender<bool>,
) -> anyhow::Result<Infallible> {
    let mut stored = StoredSockets::receive(reporter);
    let devices: Vec<_> =
        settings.devices().into_iter().map(|device| (stored.take(device.kind), device)).collect();
    // This withdraws the devices that are no longer configured.
    drop(stored);

    let host = Host::at(&settings.host_root);
    let mut monitor = Monitor::new(reporter, host.clone());
    let mut servers = Vec::new();
    for (stored, device) in devices {
        let works = device.check(&host).is_ok();
        let resumed = resume(reporter, settings, &device, stored.filter(|_| works)).await?;
        let (sockets, stream) = match resumed {
            Some((sockets, stream)) => (Some(sockets), Some(stream)),
            // On a full disk this waits for room, which the device's copy needs too.
            None if works => (Some(bind(reporter, settings, &device).await?), None),
            None => (None, None),
        };
        let plugin = Plugin::new(device.clone(), settings.slots, monitor.add(device));
        servers.push(Box::pin(serve(reporter, settings, sockets, stream, plugin, restarting)));
    }

    // No call is answered before this, so the kubelet's first list is correct.
    monitor.first_check().await;
    systemd::ready();
    tokio::select! {
        (result, ..) = select_all(servers) => result,
        never = monitor.run() => match never {},
    }
}

fn endpoint(settings: &Settings, device: &Device) -> PathBuf {
    settings.kubelet.plugin_folder(&settings.domain).join(format!("{}.sock", device.kind.name()))
}

fn plugin_info<'a>(device: &'a Device, endpoint: &'a Path) -> registration::Plugin<'a> {
    let name = &device.resource;
    registration::Plugin { kind: "DevicePlugin", name, version: "v1beta1", endpoint }
}

async fn bind(
    reporter: &Reporter,
    settings: &Settings,
    device: &Device,
) -> anyhow::Result<Sockets> {
    let endpoint = endpoint(settings, device);
    Sockets::bind(reporter, &settings.kubelet, plugin_info(device, &endpoint)).await
}

/// Takes over the last process's registration, if the kubelet has exactly the slots that this one would list.
async fn resume(
    reporter: &Reporter,
    settings: &Settings,
    device: &Device,
    stored: Option<DeviceSockets>,
) -> anyhow::Result<Option<(Sockets, InheritedStream)>> {
    let Some(DeviceSockets { service, registration, stream }) = stored else { return Ok(None) };
    let endpoint = endpoint(settings, device);
    let has_our_slots = |kubelet: KubeletDevices| {
        kubelet.allocatable(&device.resource) == usize::from(settings.slots)
    };
    if service.path() != endpoint
        || !KubeletDevices::ask(&settings.kubelet).await.is_ok_and(has_our_slots)
    {
        return Ok(None);
    }
    tracing::info!("took over the registration of {} from the last process", device.resource);
    let info = plugin_info(device, &endpoint);
    let sockets = Sockets::resume(reporter, info, service, registration, stream.kubelet())?;
    Ok(Some((sockets, stream)))
}

/// Serves one device. Without `sockets`, it makes them only when the device has become healthy.
///
/// A registered plugin with no healthy device looks just like one whose registration was lost, and
/// plugin-watcher would try to repair it.
async fn serve(
    reporter: &Reporter,
    settings: &Settings,
    sockets: Option<Sockets>,
    stream: Option<InheritedStream>,
    plugin: Plugin,
    restarting: &watch::Sender<bool>,
) -> anyhow::Result<Infallible> {
    let kind = plugin.device.kind;
    let sockets = match sockets {
        Some(sockets) => sockets,
        None => {
            plugin.healthy.clone().wait_for(|healthy| *healthy).await?;
            bind(reporter, settings, &plugin.device).await?
        }
    };
    let state = sockets.state();
    let watch_streams = async {
        if let Some(stream) = stream {
            // No new list can be sent on an inherited stream. So if the device fails, the stream is
            // dropped, which tells the kubelet that there are no devices.
            let mut healthy = plugin.healthy.clone();
            tokio::select! {
                _ = stream.ended() => {}
                _ = healthy.wait_for(|healthy| !healthy) => {}
            }
        }
        notice_ended_streams(state, plugin.open_streams.clone()).await
    };
    let answer = async |listener| {
        let Err(error) = handover::serve(reporter, listener, &plugin, restarting).await;
        error.into()
    };
    tokio::select! {
        error = sockets.serve_with(answer, |socket| handover::store_registration(kind, socket)) => Err(error),
        never = watch_streams => match never {},
    }
}

/// Marks the registration as lost when the `ListAndWatch` stream ends, so that the plugin registers again.
///
/// The kubelet never reopens a stream. It would keep the registration, and have no devices.
async fn notice_ended_streams(
    state: watch::Sender<RegistrationState>,
    open_streams: watch::Sender<()>,
) -> Infallible {
    let mut changes = state.subscribe();
    loop {
        // This function holds a sender, so these waits cannot fail.
        let _ = changes.wait_for(|now| matches!(now, RegistrationState::Registered { .. })).await;
        open_streams.closed().await;
        changes.mark_unchanged();
        if tokio::time::timeout(STREAM_TIMEOUT, changes.changed()).await.is_err()
            && open_streams.is_closed()
        {
            state.send_modify(|now| {
                if let RegistrationState::Registered { kubelet } = *now {
                    *now = RegistrationState::Lost { kubelet, why: "has stopped listening".into() };
                }
            });
        }
    }
}
