//! Making sure that a folder is the pool, and not the empty one under a disk that did not mount.
//!
//! Two files say which pools there are: `pool.json` in each pool, and `pools.json` in the kubelet's
//! root. Each holds what the other needs, so one that a power cut tore is written again.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use common::disk::durable::{self, missing_is_fine};
use common::disk::{expected_mounts, small_file};
use common::legacy::logging;
use common::text;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::record::FORMAT;
use super::{Location, Stage};

/// `pool.json`.
#[derive(PartialEq, Serialize, Deserialize)]
struct Header {
    id: Uuid,
    /// The node's other pools, as `pools.json` last had them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    others: BTreeMap<String, Uuid>,
}

/// `pools.json`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownPools {
    /// The pools that this node serves, by path.
    pub pools: BTreeMap<String, Uuid>,
    /// Earlier pools whose last volume has gone.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub emptied: BTreeSet<Uuid>,
}

enum Stored<T> {
    Whole(T),
    /// It is not JSON: empty, zeroed or cut short.
    Torn,
    Missing,
}

/// The pool's ID, or `None` if it may be given a new one.
pub fn check(location: &Location) -> anyhow::Result<Option<Uuid>> {
    let (path, known_file) = (location.path.display(), location.known_pools.display());
    if let Some((mount, source)) = expected_mounts::missing(&location.path)? {
        bail!(
            "{} expects a disk on {}, and none is mounted; mount it",
            source.display(),
            mount.display()
        );
    }
    let header = read::<Header>(&header_file(location))?;
    let listed = read::<KnownPools>(&location.known_pools)?;
    let known = match &listed {
        Stored::Whole(known) => known.pools.get(&key(location)).copied(),
        _ => None,
    };
    let has_folder = |stage: &Stage| location.path.join(stage.folder()).symlink_metadata().is_ok();
    let has_all_folders = Stage::ALL.iter().all(has_folder);
    let way_out =
        format!("mount its disk, or if that pool is gone for good, remove it from {known_file}");
    match (known, header) {
        (Some(known), Stored::Whole(Header { id, .. })) if known != id => {
            bail!("{path} holds pool {id}, not {known}; {way_out}")
        }
        (_, Stored::Whole(header)) => Ok(Some(header.id)),
        (Some(known), _) if has_all_folders => Ok(Some(known)),
        // Both files are lost. The volumes do not depend on the ID.
        (None, Stored::Torn) if has_all_folders => Ok(None),
        // We would sweep two of these folders, and they may be anybody's.
        _ if Stage::ALL.iter().any(has_folder) => {
            bail!(
                "{path} has a pool's folders and no pool.json; if it is no pool choose another --pool, \
             and else see \"A damaged record\" in the manual"
            )
        }
        (Some(known), _) => bail!("pool {known} is missing from {path}; {way_out}"),
        (None, _) if matches!(listed, Stored::Torn) => bail!(
            "{known_file} is damaged, and {path} has no pool to rebuild it from; mount the pool's \
             disk, or to start a new pool there, delete that file"
        ),
        (None, _) => Ok(None),
    }
}

/// Gives a new pool its ID, and remembers the ID outside it. The caller holds the pool's lock.
pub fn establish(location: &Location) -> anyhow::Result<Uuid> {
    let (found, mut known) = (check(location)?, known_pools(location)?);
    let id = found.unwrap_or_else(Uuid::new_v4);
    known.pools.insert(key(location), id);
    match (
        save_header(location, id, &known).and_then(|()| save_known_pools(location, &known)),
        found,
    ) {
        (Ok(()), None) => tracing::info!("started pool {id} in {}", location.path.display()),
        (Ok(()), Some(_)) => {}
        (Err(error), None) => return Err(error),
        // A full disk must not keep volumes from their pods.
        (Err(error), Some(_)) => tracing::warn!("cannot record pool {id}: {error:#}"),
    }
    Ok(id)
}

/// What `pools.json` says, or if that is lost, what this pool's `pool.json` remembers of it.
pub fn known_pools(location: &Location) -> anyhow::Result<KnownPools> {
    if let Stored::Whole(known) = read(&location.known_pools)? {
        return Ok(known);
    }
    Ok(match read::<Header>(&header_file(location))? {
        Stored::Whole(header) => KnownPools { pools: header.others, ..KnownPools::default() },
        _ => KnownPools::default(),
    })
}

/// Writes `pools.json`, unless it says that already.
pub fn save_known_pools(location: &Location, known: &KnownPools) -> anyhow::Result<()> {
    durable::create_folder(durable::parent(&location.known_pools), 0o750)?;
    replace(&location.known_pools, known)
}

/// Writes the `pool.json` of pool `id`, unless it says that already.
pub fn save_header(location: &Location, id: Uuid, known: &KnownPools) -> anyhow::Result<()> {
    let mut others = known.pools.clone();
    others.remove(&key(location));
    replace(&header_file(location), &Header { id, others })
}

pub fn key(location: &Location) -> String {
    location.path.to_string_lossy().into_owned()
}

fn replace<T: PartialEq + Serialize + DeserializeOwned>(
    file: &Path,
    new: &T,
) -> anyhow::Result<()> {
    match read::<T>(file)? {
        Stored::Whole(old) if old == *new => {}
        Stored::Torn => {
            let (old, kept) = (fs_err::read(file)?, file.with_extension("json.damaged"));
            if !text::decode(&old).trim_matches(['\0', ' ', '\n']).is_empty() {
                durable::write(&kept, &old)?;
            }
            FORMAT.write(file, new)?;
            let file = file.display();
            logging::change("rebuild", "torn", &file, format!("rebuilt the damaged {file}"));
        }
        _ => FORMAT.write(file, new)?,
    }
    Ok(())
}

/// JSON that we do not understand, such as a newer format, is an error and not a torn file.
fn read<T: DeserializeOwned>(file: &Path) -> anyhow::Result<Stored<T>> {
    let is_torn = || {
        small_file::read(file, FORMAT.size_limit).is_ok_and(|content| {
            serde_json::from_str::<serde_json::Value>(&text::decode(&content)).is_err()
        })
    };
    match missing_is_fine(FORMAT.read(file)) {
        Ok(content) => Ok(content.map_or(Stored::Missing, Stored::Whole)),
        Err(error) if error.kind() == io::ErrorKind::InvalidData && is_torn() => Ok(Stored::Torn),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", file.display())),
    }
}

fn header_file(location: &Location) -> PathBuf {
    location.path.join("pool.json")
}
