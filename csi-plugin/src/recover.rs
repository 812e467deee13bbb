//! The `recover` verb, which prints a PV and a claim for a volume that has lost its own.

use anyhow::Context as _;
use common::program::Context;
use common::report::{self, Outcome};
use common::text;
use serde_json::json;

use crate::cli::Settings;
use crate::pool::{Pools, VolumeId};
use crate::provisioner::objects;
use crate::quantity;

pub fn print(context: &Context, settings: &Settings, volume: &str) -> anyhow::Result<Outcome> {
    let node = settings.node_name()?;
    let pools = Pools::inspect(&settings.config(context));
    let id = VolumeId::parse(volume)
        .with_context(|| format!("{volume:?} is not a volume; `csi-plugin status` lists them"))?;
    let pool = pools.holding(&id)?;
    let volume = pool.get(&id)?;

    let mut claim = volume.record.claim.clone().unwrap_or_default();
    // The new claim will have a UID of its own. With the old one the PV would count as released.
    claim.uid.clear();
    for (field, default) in [
        (&mut claim.namespace, "default"),
        (&mut claim.name, id.as_str()),
        (&mut claim.storage_class, "relight-local"),
    ] {
        if field.is_empty() {
            *field = default.into();
        }
    }
    if claim.access_modes.is_empty() {
        claim.access_modes.push("ReadWriteOnce".into());
    }
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [
        // The policy is Retain, so that a mistake during the recovery deletes nothing.
        objects::persistent_volume(&volume, &claim, "Retain", pool.id, &node),
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {
                "namespace": claim.namespace,
                "name": claim.name,
                "annotations": {objects::SELECTED_NODE: node},
            },
            "spec": {
                "volumeName": id.as_str(),
                "storageClassName": claim.storage_class,
                "accessModes": claim.access_modes,
                "volumeMode": objects::volume_mode(&volume),
                "resources": {"requests": {"storage": quantity::exact(volume.record.capacity_bytes)}},
            },
        },
    ]});
    report::print(&text::printable_json(&format!("{list:#}\n")))?;
    Ok(Outcome::Fine)
}
