//! The daemon.

use std::cell::RefCell;
use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use common::api::Credential;
use common::grpc;
use common::kubelet::registration::{Plugin, Sockets};
use common::legacy::safe_mode;
use common::report::Outcome;
use common::systemd::{self, Stop};
use proto::csi::GetPluginInfoRequest;
use proto::csi::identity_client::IdentityClient;
use tokio::sync::watch;

use crate::cli::{Run, Settings};
use crate::driver::Driver;
use crate::names::DRIVER;
use crate::{csi, housekeeping, provisioner};

pub async fn run(settings: &Settings, run: &Run) -> anyhow::Result<Outcome> {
    Stop::listen()?.or(work(settings, run)).await.transpose()?;
    let credential = Credential::new(common::legacy::reporter(), &run.own.kubeconfig);
    provisioner::capacity::withdraw_all(&credential, &settings.node_name()?).await;
    Ok(Outcome::Fine)
}

async fn work(settings: &Settings, run: &Run) -> anyhow::Result<Infallible> {
    if run.dry_run {
        safe_mode::enter(
            "this is a dry run; to end it, remove RELIGHT_DRY_RUN or --dry-run and restart".into(),
            || false,
        );
    }
    let driver = Driver::new(settings.node_name()?, settings.location());
    let endpoint = run
        .endpoint
        .clone()
        .unwrap_or_else(|| settings.kubelet.plugin_folder(DRIVER).join("csi.sock"));
    let plugin = Plugin { kind: "CSIPlugin", name: DRIVER, version: "1.0.0", endpoint: &endpoint };
    let sockets = Sockets::bind(common::legacy::reporter(), &settings.kubelet, plugin).await?;
    // Neither the pool nor the API server is needed for this, and either may be long in coming.
    systemd::ready();
    tracing::info!("serving {DRIVER} on {}", endpoint.display());

    let credential = Credential::new(common::legacy::reporter(), &run.own.kubeconfig);
    let (note, notes) = watch::channel(String::from("provisioning is starting"));
    let with_pv = RefCell::default();
    tokio::select! {
        error = sockets.serve(csi::routes(&driver)) => Err(error),
        never = provisioner::run(&driver, &credential, &note, &with_pv) => match never {},
        never = systemd::alive_while(async || answers(&endpoint).await) => match never {},
        never = housekeeping::run(&driver, notes, &with_pv) => match never {},
        never = housekeeping::watch_directories(&driver) => match never {},
        never = housekeeping::notice_stalls(&driver) => match never {},
    }
}

/// Not whether the pool answers: a restart does not mend a disk, and its own error says more.
async fn answers(endpoint: &Path) -> bool {
    let mut identity = IdentityClient::new(grpc::channel(endpoint));
    let call = identity.get_plugin_info(GetPluginInfoRequest::default());
    matches!(tokio::time::timeout(Duration::from_secs(10), call).await, Ok(Ok(_)))
}
