//! Marks a volume that is mounted while the provisioner's watches do not work.
//!
//! Its PV may then have got a new claim that the record does not know. If etcd were restored, the old PV
//! could delete the new claim's data. The mark prevents that, until the provisioner has seen the PV in use again.
//!
//! If a marked volume's claim is deleted, a person must accept the deletion. That should not follow from an ordinary
//! boot, in which the kubelet often reaches the API server before the watches do. So the PV is read first, and no mark
//! is set if it matches the record. Any other mark is taken back if the watches start soon.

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
    let is_seen = driver.sees_cluster() || pv.is_some_and(|pv| pv.is_known_to(&volume.record));
    if is_seen || volume.record.pv_uid.is_none() {
        return Ok(false);
    }
    match volume.folder.set_mark(Mark::UnseenUse, true) {
        // A pod can add no data to a pool that is read-only.
        Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => Ok(false),
        result => Ok(result?),
    }
}

/// Takes a new mark back if the watches start within [`WATCH_START_TIMEOUT`].
pub async fn unmark_if_watches_start(driver: Driver, id: VolumeId) {
    if tokio::time::timeout(WATCH_START_TIMEOUT, driver.until_cluster_is_seen()).await.is_ok() {
        // If this fails, the provisioner clears the mark when it next compares the PV.
        let _ = driver
            .change(&id, |pool, id| Ok(pool.get(id)?.folder.set_mark(Mark::UnseenUse, false)?))
            .await;
    }
}
