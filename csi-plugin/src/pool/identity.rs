//! Making sure that the folder is the pool, and not the empty one under a disk that did not mount.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, bail};
use common::durable::{self, missing_is_fine};
use common::expected_mounts;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::record::FORMAT;
use super::{Location, Stage};

/// `pool.json`.
#[derive(Serialize, Deserialize)]
struct Header {
    id: Uuid,
}

/// The pools that this node has used, by path.
#[derive(Default, Serialize, Deserialize)]
struct KnownPools {
    pools: BTreeMap<String, Uuid>,
}

/// The pool's ID, or `None` if a pool may be started here.
pub fn check(location: &Location) -> anyhow::Result<Option<Uuid>> {
    let path = location.path.display();
    if let Some((mount, source)) = expected_mounts::missing(&location.path)? {
        bail!(
            "{} expects a disk on {}, and none is mounted; mount it",
            source.display(),
            mount.display()
        );
    }
    let file = header_file(location);
    let found = missing_is_fine(FORMAT.read::<Header>(&file))
        .with_context(|| format!("cannot read {}", file.display()))?
        .map(|header| header.id);
    let known = known_pools(location)?.pools.get(&key(location)).copied();
    let way_out = format!(
        "mount its disk, or if that pool is gone for good, delete {}",
        location.known_pools.display()
    );
    match (known, found) {
        (Some(known), Some(found)) if known != found => {
            bail!("{path} holds pool {found}, not {known}; {way_out}")
        }
        (_, Some(found)) => Ok(Some(found)),
        // We would sweep two of these folders, and they may be anybody's.
        _ if Stage::ALL
            .iter()
            .any(|stage| location.path.join(stage.folder()).symlink_metadata().is_ok()) =>
        {
            bail!(
                "{path} has a pool's folders and no pool.json; if it is no pool choose another --pool, \
             and else see \"A damaged record\" in the manual"
            )
        }
        (Some(known), None) => bail!("pool {known} is missing from {path}; {way_out}"),
        (None, None) => Ok(None),
    }
}

/// Gives a new pool its ID, and remembers the ID outside it. The caller holds the pool's lock.
pub fn establish(location: &Location) -> anyhow::Result<Uuid> {
    let id = match check(location)? {
        Some(id) => id,
        None => {
            let id = Uuid::new_v4();
            FORMAT.write(&header_file(location), &Header { id })?;
            tracing::info!("started pool {id} in {}", location.path.display());
            id
        }
    };
    let mut known = known_pools(location)?;
    if known.pools.insert(key(location), id).is_none() {
        durable::create_folder(durable::parent(&location.known_pools), 0o750)?;
        FORMAT.write(&location.known_pools, &known)?;
    }
    Ok(id)
}

/// The node's other pools that hold volumes. Erasing a package takes the setting that named one.
pub fn others_with_volumes(location: &Location) -> anyhow::Result<Vec<String>> {
    let has_volumes = |path: &String| {
        PathBuf::from(path)
            .join(Stage::Live.folder())
            .read_dir()
            .is_ok_and(|mut it| it.next().is_some())
    };
    let others = known_pools(location)?.pools.into_keys().filter(|path| *path != key(location));
    Ok(others.filter(has_volumes).collect())
}

fn known_pools(location: &Location) -> anyhow::Result<KnownPools> {
    let file = &location.known_pools;
    let known = missing_is_fine(FORMAT.read(file)).with_context(|| {
        format!(
            "cannot read {} (check that the pool's disk is mounted, then delete it)",
            file.display()
        )
    })?;
    Ok(known.unwrap_or_default())
}

fn header_file(location: &Location) -> PathBuf {
    location.path.join("pool.json")
}

fn key(location: &Location) -> String {
    location.path.to_string_lossy().into_owned()
}
