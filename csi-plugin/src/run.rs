//! The `run` verb, which starts the CSI services, the provisioner and the housekeeping.

use std::cell::RefCell;
use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use common::api::{self, Credential};
use common::grpc;
use common::kubelet::registration::{Plugin, Sockets};
use common::program::Context;
use common::report::Outcome;
use common::systemd::{self, Stop};
use proto::csi::GetPluginInfoRequest;
use proto::csi::identity_client::IdentityClient;
use tokio::sync::watch;

use crate::cli::{Run, Settings};
use crate::drivers::Drivers;
use crate::names::DRIVER;
use crate::pool::PoolConfig;
use crate::{csi, housekeeping, provisioner, stop_mark};

const WATCHDOG_CALL_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn run(context: &Context, settings: &Settings, run: &Run) -> anyhow::Result<Outcome> {
    let credential = Credential::new(&context.reporter, &run.own.kubeconfig);
    let with_dry_run = |config| PoolConfig { dry_run: run.dry_run, ..config };
    let named = settings.configs(context).into_iter().skip(1).map(with_dry_run);
    let drivers =
        Drivers::new(&settings.node_name()?, with_dry_run(settings.config(context)), named);
    Stop::listen()?.or(serve(context, settings, run, &drivers, &credential)).await.transpose()?;
    for error in drivers.all().filter_map(|it| stop_mark::set(it.config()).err()) {
        tracing::warn!("cannot record that the daemon was stopped: {error}");
    }
    provisioner::capacity::delete_all(&credential, drivers.node()).await;
    Ok(Outcome::Fine)
}

async fn serve(
    context: &Context,
    settings: &Settings,
    run: &Run,
    drivers: &Drivers,
    credential: &Credential,
) -> anyhow::Result<Infallible> {
    let default_endpoint = settings.kubelet.plugin_folder(DRIVER).join("csi.sock");
    let endpoint = run.endpoint.clone().unwrap_or(default_endpoint);
    let plugin = Plugin { kind: "CSIPlugin", name: DRIVER, version: "1.0.0", endpoint: &endpoint };
    let sockets = Sockets::bind(&context.reporter, &settings.kubelet, plugin).await?;
    // The kubelet waits for this, so it must not depend on the pool or the API server, which may be
    // late.
    systemd::ready();
    tracing::info!("serving {DRIVER} on {}", endpoint.display());

    api::report_on_node(context, credential, drivers.node());
    let (note, notes) = watch::channel(String::from("Provisioning is starting."));
    let with_pv = RefCell::default();
    let housekeeping =
        drivers.all().map(|it| Box::pin(housekeeping::run(it, notes.clone(), &with_pv)));
    tokio::select! {
        error = sockets.serve(csi::routes(drivers, credential)) => Err(error),
        never = provisioner::run(drivers, credential, &note, &with_pv) => match never {},
        never = systemd::alive_while(async || answers(&endpoint).await) => match never {},
        (never, ..) = futures::future::select_all(housekeeping) => match never {},
    }
}

/// The watchdog's check. It leaves the pool out, because a restart would not fix a disk.
async fn answers(endpoint: &Path) -> bool {
    let mut identity = IdentityClient::new(grpc::channel(endpoint));
    let call = identity.get_plugin_info(GetPluginInfoRequest::default());
    matches!(tokio::time::timeout(WATCHDOG_CALL_TIMEOUT, call).await, Ok(Ok(_)))
}
