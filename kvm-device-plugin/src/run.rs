//! The daemon.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::kubelet::registration::{self, RegistrationState, Sockets};
use common::report::Outcome;
use common::systemd::{self, Stop};
use futures::future::select_all;
use tokio::signal::unix::SignalKind;
use tokio::sync::watch;

use crate::cli::Settings;
use crate::device::Kind;
use crate::handover::{self, Inheritance, Inherited, InheritedStream};
use crate::health::Monitor;
use crate::host::Host;
use crate::plugin::Plugin;
use crate::status;

/// For a kubelet that has registered us to open its stream, or for one that is stopping to be gone.
const STREAM_TIMEOUT: Duration = Duration::from_secs(2);
/// For the calls under way at a restart.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn run(settings: &Settings) -> anyhow::Result<Outcome> {
    let restarting = watch::Sender::new(false);
    let mut work = Box::pin(work(settings, &restarting));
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

async fn work(settings: &Settings, restarting: &watch::Sender<bool>) -> anyhow::Result<Infallible> {
    let mut inheritance = Inheritance::receive();
    let devices: Vec<_> = settings
        .devices()
        .into_iter()
        .map(|device| (inheritance.take(device.kind), device))
        .collect();
    drop(inheritance);

    let mut monitor = Monitor::new(Host::at(&settings.host_root));
    let mut servers = Vec::new();
    for (inherited, device) in devices {
        let (kind, works) = (device.kind, device.examine(&Host::at(&settings.host_root)).is_ok());
        let healthy = monitor.add(device.clone(), settings.resource(kind));
        let (sockets, stream) = match resume(settings, kind, inherited.filter(|_| works)).await? {
            Some((sockets, stream)) => (Some(sockets), Some(stream)),
            // On a full disk this waits for room, which the device's copy needs too.
            None if works => (Some(bind(settings, kind).await?), None),
            None => (None, None),
        };
        let plugin = Plugin::new(device, settings.slots, healthy);
        servers.push(Box::pin(serve(settings, sockets, stream, plugin, restarting)));
    }

    // No call is answered before this, so the kubelet's first list is the truth.
    monitor.settle().await;
    systemd::ready();
    tokio::select! {
        (result, ..) = select_all(servers) => result,
        never = monitor.follow() => match never {},
    }
}

fn endpoint(settings: &Settings, kind: Kind) -> PathBuf {
    settings.kubelet.plugin_folder(&settings.domain).join(format!("{}.sock", kind.name()))
}

fn identity<'a>(name: &'a str, endpoint: &'a Path) -> registration::Plugin<'a> {
    registration::Plugin { kind: "DevicePlugin", name, version: "v1beta1", endpoint }
}

async fn bind(settings: &Settings, kind: Kind) -> anyhow::Result<Sockets> {
    let (name, endpoint) = (settings.resource(kind), endpoint(settings, kind));
    Sockets::bind(common::legacy::reporter(), &settings.kubelet, identity(&name, &endpoint)).await
}

/// Takes over the last process's registration, if the kubelet has the very devices that we would list.
async fn resume(
    settings: &Settings,
    kind: Kind,
    inherited: Option<Inherited>,
) -> anyhow::Result<Option<(Sockets, InheritedStream)>> {
    let Some(Inherited { service, registration, stream }) = inherited else { return Ok(None) };
    let (name, endpoint) = (settings.resource(kind), endpoint(settings, kind));
    if service.path() != endpoint
        || status::allocatable(&settings.kubelet, &name).await != Some(settings.slots.into())
    {
        return Ok(None);
    }
    tracing::info!("took over the registration of {name} from the last process");
    let sockets = Sockets::resume(
        common::legacy::reporter(),
        identity(&name, &endpoint),
        service,
        registration,
        stream.kubelet(),
    )?;
    Ok(Some((sockets, stream)))
}

/// A device gets its sockets once it has worked. A plugin that is registered with no healthy device
/// looks just like one whose registration was lost, and plugin-watcher would repair it in vain.
async fn serve(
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
            bind(settings, kind).await?
        }
    };
    let state = sockets.state();
    let guard = async {
        if let Some(stream) = stream {
            // No new list can be sent on it. Ending it tells the kubelet that there are no devices.
            let mut healthy = plugin.healthy.clone();
            tokio::select! {
                _ = stream.ended() => {}
                _ = healthy.wait_for(|healthy| !healthy) => {}
            }
        }
        notice_ended_streams(state, plugin.listeners.clone()).await
    };
    let answer = async |listener| {
        let Err(error) = handover::serve(listener, &plugin, restarting).await;
        error.into()
    };
    tokio::select! {
        error = sockets.serve_with(answer, |socket| handover::keep_registration(kind, socket)) => Err(error),
        never = guard => match never {},
    }
}

/// The kubelet never reopens a `ListAndWatch` stream. It keeps the registration, and has no devices.
async fn notice_ended_streams(
    state: watch::Sender<RegistrationState>,
    listeners: watch::Sender<()>,
) -> Infallible {
    let mut changes = state.subscribe();
    loop {
        // We hold a sender, so these waits cannot fail.
        let _ = changes.wait_for(|now| matches!(now, RegistrationState::Registered { .. })).await;
        listeners.closed().await;
        changes.mark_unchanged();
        if tokio::time::timeout(STREAM_TIMEOUT, changes.changed()).await.is_err()
            && listeners.is_closed()
        {
            state.send_modify(|now| {
                if let RegistrationState::Registered { kubelet } = *now {
                    *now = RegistrationState::Lost { kubelet, why: "has stopped listening".into() };
                }
            });
        }
    }
}
