//! The daemon.

use std::time::Duration;

use common::logging::Lasting;
use common::program::Outcome;
use common::registration::{self, Sockets};
use common::service::{self, Stop};
use proto::device_plugin::device_plugin_server::DevicePluginServer;
use tokio::sync::watch;
use tonic::service::Routes;

use crate::cli::{DOMAIN, RESOURCE, Settings};
use crate::device::Device;
use crate::plugin::Plugin;

const RECHECK: Duration = Duration::from_secs(10);

pub async fn run(settings: &Settings) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    let identity = registration::Plugin {
        kind: "DevicePlugin",
        name: RESOURCE,
        version: "v1beta1",
        endpoint: &settings.kubelet.plugin_folder(DOMAIN).join("kvm.sock"),
    };
    let sockets = Sockets::bind(&settings.kubelet, identity)?;

    // Checked before the first call is answered, so that the kubelet's first list is the truth.
    let device = Device::new(settings);
    let mut problems = Lasting::default();
    let (health, healthy) = watch::channel(offer(&device, settings.slots, &mut problems));
    let plugin = Plugin { slots: settings.slots, node: device.copy.clone(), healthy };
    service::ready();

    let recheck = async {
        loop {
            tokio::time::sleep(RECHECK).await;
            // Creating a VM is costly, so a device that worked and is still there is left in peace.
            if !(*health.borrow() && device.host.exists() && device.copy.exists()) {
                let healthy = offer(&device, settings.slots, &mut problems);
                health.send_if_modified(|was| std::mem::replace(was, healthy) != healthy);
            }
        }
    };
    let work = async {
        tokio::select! {
            error = sockets.serve(Routes::new(DevicePluginServer::new(plugin))) => error,
            never = recheck => never,
        }
    };
    stop.or(work).await.map_or(Ok(Outcome::Fine), Err)
}

/// Gets the device ready for pods, and says whether that worked.
fn offer(device: &Device, slots: u16, problems: &mut Lasting) -> bool {
    let result = device.examine().and_then(|number| device.expose(number));
    let line = match &result {
        Ok(()) => format!("offering {} as {slots} of {RESOURCE}", device.host.display()),
        Err(error) => format!("offering nothing: {error:#}"),
    };
    service::status(&line);
    if result.is_ok() {
        tracing::info!("{line}");
    }
    problems.set(result.is_err().then_some(line));
    result.is_ok()
}
