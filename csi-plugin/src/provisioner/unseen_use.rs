//! Marks a volume that is mounted while the provisioner's watches do not work.
//!
//! Its PV may then have got a new claim that the record does not know. If etcd were restored, the old PV
//! could delete the new claim's data. The mark prevents that, until the provisioner has seen the PV in use again.
//!
//! A marked volume whose claim is deleted needs a person. At a boot the kubelet often reaches the API server
//! before the watches do, so the PV is read first, and a mount for the recorded claim leaves no mark.

use std::io;
use std::path::Path;

use common::api::{self, Credential};
use kube::Api;

use super::binding::{Binding, RelatedFacts};
use crate::driver::Driver;
use crate::error::Result;
use crate::pool::{Mark, Pool, VolumeId};

/// The PV that the kubelet mounts at `target`. It is `None` if the watches work, or if the PV cannot be read.
pub async fn read_pv(driver: &Driver, credential: &Credential, target: &str) -> Option<Binding> {
    if driver.sees_cluster() {
        return None;
    }
    // The kubelet names the target's folder after the PV. The characters of an ID are safe in a URL.
    let name = VolumeId::parse(Path::new(target).parent()?.file_name()?.to_str()?)?;
    let pvs = Api::all(credential.client().await.ok()?);
    let pv = api::request(pvs.get(name.as_str())).await.ok()?;
    Binding::of(&pv, driver.node(), RelatedFacts::default())
}

/// Call this before a mount, with the volume locked. `pv` is from [`read_pv`].
pub fn mark(driver: &Driver, pool: &Pool, id: &VolumeId, pv: Option<&Binding>) -> Result<()> {
    let Some(volume) = pool.find(id)? else { return Ok(()) };
    let is_seen = driver.sees_cluster() || pv.is_some_and(|pv| pv.is_bound_as_in(&volume.record));
    if is_seen || volume.record.pv_uid.is_none() {
        return Ok(());
    }
    match volume.folder.set_mark(Mark::UnseenUse, true) {
        // A pod can add no data to a pool that is read-only.
        Err(error) if error.kind() != io::ErrorKind::ReadOnlyFilesystem => Err(error.into()),
        _ => Ok(()),
    }
}
