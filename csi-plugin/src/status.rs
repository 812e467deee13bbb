//! `status`: the pool's volumes. The API server is asked for one thing only: which of them have a PV.

use common::api::{self, Credential};
use common::report::{Report, Row};
use common::text;
use serde::Serialize;

use crate::cli::{OwnKubeconfig, Settings};
use crate::housekeeping;
use crate::pool::{self, Backend, Pool, Stage, VolumeId};
use crate::provisioner::findings::NodePvs;
use crate::volume::health;
use crate::volume::mounts::Mounts;

/// Null means unknown.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Item {
    volume: String,
    namespace: Option<String>,
    claim: Option<String>,
    backend: Option<&'static str>,
    /// An image's: `ext4`, `xfs`, or `none` for raw block.
    filesystem: Option<&'static str>,
    size_bytes: Option<u64>,
    used_bytes: Option<u64>,
    mounts: Vec<String>,
    has_pv: Option<bool>,
    problem: Option<String>,
}

impl Row for Item {
    const HEADER: &[&str] =
        &["VOLUME", "NAMESPACE", "CLAIM", "BACKEND", "SIZE", "USED", "MOUNTS", "PV"];

    fn cells(&self) -> Vec<String> {
        let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
        let backend = self.backend.map(|backend| match self.filesystem {
            Some("none") => format!("{backend} (block)"),
            Some(filesystem) => format!("{backend} ({filesystem})"),
            None => backend.into(),
        });
        vec![
            self.volume.clone(),
            or_dash(self.namespace.clone()),
            or_dash(self.claim.clone()),
            or_dash(backend),
            or_dash(self.size_bytes.map(text::size)),
            or_dash(self.used_bytes.map(text::size)),
            self.mounts.len().to_string(),
            self.has_pv.map_or("unknown", |has| if has { "yes" } else { "missing" }).into(),
        ]
    }
}

pub async fn report(settings: &Settings, own: &OwnKubeconfig) -> anyhow::Result<Report<Item>> {
    let location = settings.location();
    let mut report = Report::default();
    report
        .attention
        .extend(common::registration::refusal(&settings.kubelet, crate::names::DRIVER).await);
    let Some(pool) = Pool::inspect(&location)? else {
        report.summary = format!(
            "There is no pool in {} yet; `csi-plugin run` starts one.",
            location.path.display()
        );
        return Ok(report);
    };
    let (ids, space, mounts) = (pool.ids(Stage::Live)?, pool.space()?, Mounts::read()?);
    let [available, total, reserved] =
        [space.available, space.total, space.reserved].map(text::size);
    report.summary = format!(
        "{} in {}. Room for {available} more, of {total} with {reserved} in reserve.",
        text::count(ids.len(), "volume"),
        pool.path().display(),
    );

    if ids.is_empty() {
        report.attention.extend(pool::others_with_volumes(&location)?.iter().map(|other| {
            format!("this pool is empty, and the node's earlier one in {other} has volumes; set RELIGHT_POOL to that, or remove it")
        }));
    }

    let with_pv = match NodePvs::list(&Credential::new(&own.kubeconfig), &settings.node_name()?)
        .await
    {
        Ok(pvs) => {
            report.attention.extend(pvs.problems(|id| pool.find(id)));
            Some(pvs.volumes())
        }
        Err(error @ api::Error::NoCredential(_)) => {
            report.summary +=
                &format!(" Claims are not provisioned, as {error}; `csi-plugin setup` makes it.");
            None
        }
        Err(error) => {
            report
                .attention
                .push(format!("claims are not provisioned, and PVs cannot be checked: {error}"));
            None
        }
    };
    for id in ids {
        let Some(mut item) = describe(&pool, &id, &mounts) else { continue };
        item.has_pv = with_pv.as_ref().map(|ids| ids.contains(&id));
        report.attention.extend(item.problem.iter().map(|problem| format!("{id}: {problem}")));
        if item.has_pv == Some(false) {
            report.attention.push(housekeeping::lacks_pv(&id));
        }
        report.items.push(item);
    }
    Ok(report)
}

/// `None` if it was deleted this instant.
fn describe(pool: &Pool, id: &VolumeId, mounts: &Mounts) -> Option<Item> {
    let points = mounts.of(id).map(|mount| mount.point.display().to_string()).collect();
    let item = Item { volume: id.to_string(), mounts: points, ..Item::default() };
    let volume = match pool.find(id) {
        Ok(volume) => volume?,
        Err(error) => return Some(Item { problem: Some(error.to_string()), ..item }),
    };
    let (mount, record) = (mounts.of(id).next(), &volume.record);
    Some(Item {
        namespace: record.claim.as_ref().map(|claim| claim.namespace.clone()),
        claim: record.claim.as_ref().map(|claim| claim.name.clone()),
        backend: Some(record.backend.name()),
        filesystem: if let Backend::Image { filesystem } = record.backend {
            Some(filesystem.name())
        } else {
            None
        },
        size_bytes: Some(record.capacity_bytes),
        used_bytes: health::used_bytes(pool, &volume, mount).ok().flatten(),
        problem: health::problem(pool, &volume, mount),
        ..item
    })
}
