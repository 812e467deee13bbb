//! The daemon.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use common::api::Credential;
use common::logging::Lasting;
use common::program::Outcome;
use common::registration::{Plugin, Sockets};
use common::service::{self, Stop};
use common::{grpc, metrics, text};
use proto::csi::GetPluginInfoRequest;
use proto::csi::identity_client::IdentityClient;
use tokio::sync::watch;

use crate::cli::{Run, Settings};
use crate::driver::Driver;
use crate::error::Result;
use crate::names::DRIVER;
use crate::pool::Stage;
use crate::volume::delete;
use crate::{csi, provisioner};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
const POOL_RETRY: Duration = Duration::from_secs(5);

pub async fn run(settings: &Settings, run: &Run) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    let driver = Driver::new(settings.node_name()?, settings.location());
    let endpoint = run
        .endpoint
        .clone()
        .unwrap_or_else(|| settings.kubelet.plugin_folder(DRIVER).join("csi.sock"));
    let plugin = Plugin { kind: "CSIPlugin", name: DRIVER, version: "1.0.0", endpoint: &endpoint };
    let sockets = Sockets::bind(&settings.kubelet, plugin)?;
    // Neither the pool nor the API server is needed for this, and either may be long in coming.
    service::ready();
    tracing::info!("serving {DRIVER} on {}", endpoint.display());

    let credential = Credential::new(&run.own.kubeconfig);
    let (note, notes) = watch::channel(String::from("provisioning is starting"));
    let work = async {
        tokio::select! {
            error = sockets.serve(csi::routes(&driver)) => error,
            never = provisioner::run(&driver, &credential, &note) => match never {},
            never = service::alive_while(async || answers(&endpoint).await) => match never {},
            never = keep_house(&driver, notes) => match never {},
        }
    };
    stop.or(work).await.map_or(Ok(Outcome::Fine), Err)
}

/// Not whether the pool answers: a restart does not mend a disk, and its own error says more.
async fn answers(endpoint: &Path) -> bool {
    let mut identity = IdentityClient::new(grpc::channel(endpoint));
    let call = identity.get_plugin_info(GetPluginInfoRequest::default());
    grpc::within(Duration::from_secs(10), call).await.is_ok()
}

/// Opens the pool, finishes what a crash interrupted, and keeps the status line true.
async fn keep_house(driver: &Driver, mut provisioning: watch::Receiver<String>) -> Infallible {
    let mut lasting = Lasting::default();
    loop {
        let (line, pause) = match sweep(driver).await {
            Ok((line, problems)) => {
                lasting.set(problems);
                (line, SWEEP_EVERY)
            }
            Err(error) => {
                lasting.set([error.to_string()]);
                (error.to_string(), POOL_RETRY)
            }
        };
        service::status(&format!("{line}; {}", *provisioning.borrow_and_update()));
        let _ = tokio::time::timeout(pause, provisioning.changed()).await;
    }
}

async fn sweep(driver: &Driver) -> Result<(String, Vec<String>)> {
    let leftovers = driver
        .read(|pool| Ok([pool.ids(Stage::Creating)?, pool.ids(Stage::Deleting)?].concat()))
        .await?;
    let mut problems = Vec::new();
    for id in leftovers {
        // If it is being made right now, its turn comes when that is done and nothing is left.
        let cleared = driver.change(&id, |pool, id| Ok(delete::clear_leftovers(pool, id)?)).await;
        problems.extend(cleared.err().map(|error| error.to_string()));
    }
    let (volumes, space) =
        driver.read(|pool| Ok((pool.ids(Stage::Live)?.len(), pool.space()?))).await?;
    metrics::set("pool_volumes", "Volumes in the pool.", volumes as u64);
    metrics::set("pool_size_bytes", "The size of the pool's filesystem.", space.total);
    metrics::set("pool_available_bytes", "Room for new volumes.", space.available);
    metrics::set("pool_reserved_bytes", "Space that is never given to volumes.", space.reserved);
    metrics::pass_succeeded();
    Ok((
        format!("{}, room for {}", text::count(volumes, "volume"), text::size(space.available)),
        problems,
    ))
}
