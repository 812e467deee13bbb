//! `status`: the pool's volumes. The API server is asked only for their PVs.

use common::api::{self, Credential};
use common::kubelet::registration;
use common::legacy::Report;
use common::report::Row;
use common::text;
use serde::Serialize;

use crate::cli::{OwnKubeconfig, Settings};
use crate::failures::Failures;
use crate::names::DRIVER;
use crate::pool::{Backend, Location, Pools, Stage, VolumeId};
use crate::provisioner::findings::NodePvs;
use crate::volume::mounts::Mounts;
use crate::volume::{create, health, kubelet_record};
use crate::{housekeeping, provisioner};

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
    let (pools, mounts) = (Pools::inspect(&location), Mounts::read()?);
    report.attention.extend(pools.problems());
    report
        .attention
        .extend(registration::refusal(&settings.kubelet, DRIVER).await.map(|it| it.to_string()));
    let ids = pools.ids()?;
    report.summary = summary(&pools, &location)?;
    if let Ok(pool) = pools.main()
        && let Some(obstacle) = create::obstacle(pool)?
    {
        // Whoever has directories there has chosen to do without limits.
        let is_directory =
            |id| pool.get(id).is_ok_and(|volume| volume.record.backend == Backend::Directory);
        let is_chosen = !pool.is_in_memory() && ids.iter().any(is_directory);
        if is_chosen { &mut report.warnings } else { &mut report.attention }.push(obstacle);
    }

    let with_pv = match NodePvs::list(
        &Credential::new(common::legacy::reporter(), &own.kubeconfig),
        &settings.node_name()?,
    )
    .await
    {
        Ok(pvs) => {
            report.attention.extend(pvs.problems(|id| pools.find(id)));
            Some(pvs.volumes())
        }
        Err(error @ api::Error::NoCredential(_)) => {
            let problem =
                format!("claims are not provisioned, as {error}; `csi-plugin setup` makes it");
            // Another provisioner makes its volumes over the CSI socket, which needs no credential.
            let is_anothers =
                |id| matches!(pools.find(id), Ok(Some(volume)) if volume.record.pv_uid.is_none());
            let has_another = !ids.is_empty() && ids.iter().all(is_anothers);
            if has_another { &mut report.warnings } else { &mut report.attention }.push(problem);
            None
        }
        Err(error) => {
            let why = provisioner::explain(&error);
            report.attention.push(format!("PVs cannot be checked, and the daemon is {why}"));
            None
        }
    };
    let mut failures = Failures::of(&location).current();
    for id in ids {
        let Some(mut item) = describe(&pools, &id, &mounts) else { continue };
        let failed = failures.extract_if(.., |failure| failure.volume == id.as_str()).last();
        if let Some(failure) = failed {
            let other = item.problem.take().filter(|problem| *problem != failure.error);
            report.attention.extend(other.map(|problem| format!("{id}: {problem}")));
            item.problem = Some(failure.describe());
        }
        item.has_pv = with_pv.as_ref().map(|ids| ids.contains(&id));
        report.attention.extend(item.problem.iter().map(|problem| format!("{id}: {problem}")));
        if item.has_pv == Some(false) {
            report.attention.push(housekeeping::lacks_pv(&id));
        }
        report.items.push(item);
    }
    report.attention.extend(
        failures.iter().map(|failure| format!("{}: {}", failure.volume, failure.describe())),
    );
    for id in mounts.volumes() {
        report.attention.extend(kubelet_record::lost(&location.kubelet_root, &mounts, id).iter().map(|lost| {
            format!(
                "{id}: the kubelet has lost {}, so the pod would stay Terminating; the daemon writes it \
                 again within a minute, or at once after `systemctl restart csi-plugin`",
                lost.file.display()
            )
        }));
    }
    Ok(report)
}

fn summary(pools: &Pools, location: &Location) -> anyhow::Result<String> {
    let mut sentences = Vec::new();
    if pools.main().is_err() && pools.problems().is_empty() {
        let path = location.path.display();
        sentences.push(format!("There is no pool in {path} yet; `csi-plugin run` starts one."));
    }
    for pool in pools.available() {
        let (volumes, path) =
            (text::count(pool.ids(Stage::Live)?.len(), "volume"), pool.path().display());
        sentences.push(if pools.main().is_ok_and(|main| main.path() == pool.path()) {
            let space = pool.space()?;
            let [available, total, reserved] = [space.available, space.total, space.reserved].map(text::size);
            format!("{volumes} in {path}. Room for {available} more, of {total} with {reserved} in reserve.")
        } else {
            format!("{volumes} in the earlier pool {path}.")
        });
    }
    Ok(if sentences.is_empty() { "No volume is served.".into() } else { sentences.join(" ") })
}

/// `None` if it was deleted this instant.
fn describe(pools: &Pools, id: &VolumeId, mounts: &Mounts) -> Option<Item> {
    let points = mounts.of(id).map(|mount| mount.point.display().to_string()).collect();
    let item = Item { volume: id.to_string(), mounts: points, ..Item::default() };
    let (pool, volume) = match pools.holding(id).and_then(|pool| Ok((pool, pool.find(id)?))) {
        Ok((pool, volume)) => (pool, volume?),
        Err(error) => return Some(Item { problem: Some(error.to_string()), ..item }),
    };
    let (mount, record) = (mounts.of(id).next(), &volume.record);
    let used_bytes = health::used_bytes(pool, &volume, mount).ok().flatten();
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
        used_bytes,
        problem: health::problem(pool, &volume, mount)
            .or_else(|| health::overuse(&volume, used_bytes?)),
        ..item
    })
}
