//! Marks a volume that is mounted while the provisioner's watches do not work.
//!
//! Its PV may then have got a new claim that the record does not know. If etcd were restored, the old PV
//! could delete the new claim's data. The mark prevents that, until the provisioner has seen the PV in use again.
//!
//! If a marked volume's claim is deleted, a person must accept the deletion. That should not follow from an ordinary
//! boot, in which the kubelet often reaches the API server before the watches do. So the PV is read first, and no mark
//! is set if it matches the record. Any other mark is taken back if the watches start soon, and the PV matches by then.

use std::io;
use std::path::Path;
use std::time::Duration;

use common::api::{self, Credential};
use kube::Api;

use super::binding::{Binding, RelatedFacts};
use crate::driver::Driver;
use crate::error::Result;
use crate::pool::{Mark, Pool, VolumeId};

/// At a boot, the provisioner's watches reach the API server up to 10 s after the kubelet does.
const WATCH_START_TIMEOUT: Duration = Duration::from_secs(15);

/// Reads the PV that the kubelet is about to mount at `target`, unless the watches work.
pub async fn read_pv(driver: &Driver, credential: &Credential, target: &str) -> Option<Binding> {
    if driver.sees_cluster() {
        return None;
    }
    read(driver, credential, target).await
}

async fn read(driver: &Driver, credential: &Credential, target: &str) -> Option<Binding> {
    // The kubelet names the target's folder after the PV. A name that would do as a volume's ID is safe in a URL.
    let name = VolumeId::parse(Path::new(target).parent()?.file_name()?.to_str()?)?;
    let read =
        async { api::request(Api::all(credential.client().await?).get(name.as_str())).await };
    let pv = read.await.inspect_err(|error| tracing::debug!("cannot read the PV {name}: {error}"));
    Binding::of(&pv.ok()?, driver.node(), RelatedFacts::default())
}

/// Call this before a mount, with the volume locked. `pv` is from [`read_pv`]. Returns whether it has newly marked the volume.
pub fn mark(driver: &Driver, pool: &Pool, id: &VolumeId, pv: Option<&Binding>) -> Result<bool> {
    let Some(volume) = pool.find(id)? else { return Ok(false) };
    let is_seen =
        pv.map_or(driver.sees_cluster(), |pv| pv.is_bound && pv.is_known_to(&volume.record));
    if is_seen || volume.record.pv_uid.is_none() {
        return Ok(false);
    }
    match volume.folder.set_mark(Mark::UnseenUse, true) {
        // A pod can add no data to a pool that is read-only.
        Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => Ok(false),
        result => Ok(result?),
    }
}

/// Takes a new mark back if the watches start within [`WATCH_START_TIMEOUT`], and the PV then matches the record.
/// It may be released by then. Otherwise the mark stays until the provisioner has recorded the PV.
pub async fn unmark_if_watches_start(
    driver: Driver,
    credential: Credential,
    id: VolumeId,
    target: String,
) {
    if tokio::time::timeout(WATCH_START_TIMEOUT, driver.until_cluster_is_seen()).await.is_err() {
        return;
    }
    let Some(pv) = read(&driver, &credential, &target).await else { return };
    let unmark = driver.change(&id, move |pool, id| {
        let volume = pool.get(id)?;
        if pv.is_known_to(&volume.record) {
            volume.folder.set_mark(Mark::UnseenUse, false)?;
        }
        Ok(())
    });
    if let Err(error) = unmark.await {
        tracing::debug!("{id} stays marked until its PV is next compared: {error}");
    }
}
