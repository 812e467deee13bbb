//! Checks that a folder is the expected pool, and not the empty mount point of a disk that did not
//! mount.
//!
//! Two files list the pools: `pool.json` in each pool, and `pools.json` in the kubelet's root. If a
//! power cut tears one, it is rebuilt from the other.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use common::disk::durable::{self, missing_is_fine};
use common::disk::expected_mounts;
use common::disk::stored::Format;
use common::problem::Problem;
use common::text;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::config::PoolConfig;
use super::layout::Stage;
use super::record::FORMAT;
use crate::code::Code;
use crate::error::{IoContext, Result};
use crate::names::POOL_ATTRIBUTE;

/// The format of a `pool.json` that has a name. An older release refuses it, rather than serve it as its default pool.
const WITH_NAME: Format = Format { version: 2, ..FORMAT };

/// The content of `pool.json`.
#[derive(PartialEq, Serialize, Deserialize)]
struct Header {
    id: Uuid,
    /// The IDs of its volumes have this name in them, so it never changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// The node's other pools, as `pools.json` last had them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    others: BTreeMap<String, Uuid>,
}

/// The content of `pools.json`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownPools {
    /// The pools that this node serves, by path.
    pub pools: BTreeMap<String, Uuid>,
    /// Earlier pools whose last volume has gone.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub emptied: BTreeSet<Uuid>,
    /// Paths that a pool seems to have been moved away from. They are watched in case it was copied
    /// instead, and the original's disk is only late.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub vacated: BTreeSet<String>,
    /// Pools that have volumes at more than one path, after a partial copy. None of those paths is
    /// taken for vacated.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub split: BTreeSet<Uuid>,
}

impl KnownPools {
    /// The listed pools other than the one at `config`.
    pub fn others(&self, config: &PoolConfig) -> Vec<PoolConfig> {
        let paths = self.pools.keys().filter(|path| **path != config.key());
        paths.map(|path| config.at(path)).collect()
    }
}

pub fn unavailable(config: &PoolConfig, why: impl Display, remedy: impl Display) -> Problem {
    let path = config.path.display();
    let message = format!(
        "The pool in {path} is unavailable ({why}), so its volumes cannot be mounted and no new one is made."
    );
    Problem::error(Code::PoolUnavailable, path, message, remedy)
}

enum Stored<T> {
    Whole(T),
    /// It is not JSON: empty, zeroed or cut short.
    Torn,
    Missing,
}

/// Returns the pool's ID, or `None` if the pool may be given a new one.
pub fn check(config: &PoolConfig) -> Result<Option<Uuid>> {
    let known_file = config.known_pools.display();
    let refuse = |why: &str, remedy: &str| Err(unavailable(config, why, remedy).into());
    if let Some((mount, source)) = expected_mounts::missing(&config.path)? {
        let why = format!("{} expects a disk on {}", source.display(), mount.display());
        return refuse(&why, "Mount its disk.");
    }
    let header = read::<Header>(&header_file(config), WITH_NAME)?;
    let listed = read::<KnownPools>(&config.known_pools, FORMAT)?;
    let known = match &listed {
        Stored::Whole(known) => known.pools.get(&config.key()).copied(),
        _ => None,
    };
    let has_folder = |stage: &Stage| config.path.join(stage.as_ref()).symlink_metadata().is_ok();
    let has_all_folders = Stage::REQUIRED.iter().all(has_folder);
    let remedy = format!(
        "Mount its disk. If that pool is gone for good, remove its line from {known_file}."
    );
    match (known, header) {
        (Some(known), Stored::Whole(Header { id, .. })) if known != id => {
            refuse(&format!("the folder holds pool {id}, not {known}"), &remedy)
        }
        (_, Stored::Whole(Header { name, .. })) if name != config.name => refuse(
            &name.map_or("it holds a default pool".into(), |it| format!("it holds the pool {it}")),
            "A pool keeps its name. Correct RELIGHT_POOL or RELIGHT_NAMED_POOLS, and restart the daemon.",
        ),
        (_, Stored::Whole(header)) => Ok(Some(header.id)),
        (Some(known), _) if has_all_folders => Ok(Some(known)),
        // Both files are lost. The volumes do not depend on the ID.
        (None, Stored::Torn) if has_all_folders => Ok(None),
        // The daemon empties `creating` and `deleting`, so it must not take over a stranger's folders.
        _ if Stage::ALL.iter().any(has_folder) => refuse(
            "it has a pool's folders and no pool.json",
            &how_to_rewrite_header(config, known),
        ),
        (Some(known), _) => refuse(&format!("pool {known} is missing from the folder"), &remedy),
        (None, _) if matches!(listed, Stored::Torn) => refuse(
            &format!("{known_file} is damaged, and there is no pool to rebuild it from"),
            "Mount its disk. To start a new pool instead, delete that file.",
        ),
        (None, _) => Ok(None),
    }
}

fn how_to_rewrite_header(config: &PoolConfig, known: Option<Uuid>) -> String {
    let setting = config.setting();
    let otherwise = known.map_or("a new one from `uuidgen`".into(), |id| id.to_string());
    let file = text::shell_word(header_file(config).display());
    let start = config
        .name
        .as_ref()
        .map_or(r#""format": 1"#.into(), |name| format!(r#""format": 2, "name": "{name}""#));
    format!(
        "If it is not a pool, set {setting} to another folder. If it is, run \
         `echo '{{{start}, \"id\": \"UUID\"}}' >{file}`. UUID is the {POOL_ATTRIBUTE} that \
         `kubectl describe pv` shows for any of its volumes, or {otherwise} if none has a PV."
    )
}

/// Gives a new pool its ID, and remembers the ID outside it. The caller holds the pool's lock.
pub fn establish(config: &PoolConfig) -> Result<Uuid> {
    let (found, mut known) = (check(config)?, known_pools(config)?);
    let id = found.unwrap_or_else(Uuid::new_v4);
    known.pools.insert(config.key(), id);
    let saved = save_header(config, id, &known).and_then(|()| save_known_pools(config, &known));
    // An existing pool is served even if the disk is full. `Pools` tries again, and reports the failure.
    if found.is_none() {
        saved?;
        tracing::info!("started pool {id} in {}", config.path.display());
    }
    Ok(id)
}

/// Reads `pools.json`. If that is lost, it falls back on the copy in this pool's `pool.json`.
pub fn known_pools(config: &PoolConfig) -> Result<KnownPools> {
    if let Stored::Whole(known) = read(&config.known_pools, FORMAT)? {
        return Ok(known);
    }
    Ok(match read::<Header>(&header_file(config), WITH_NAME)? {
        Stored::Whole(header) => KnownPools { pools: header.others, ..KnownPools::default() },
        _ => KnownPools::default(),
    })
}

/// Writes `pools.json` if its content has changed.
pub fn save_known_pools(config: &PoolConfig, known: &KnownPools) -> Result<()> {
    durable::create_folder(durable::parent(&config.known_pools), 0o750)?;
    replace(config, &config.known_pools, FORMAT, known)
}

/// Writes the `pool.json` of pool `id` if its content has changed.
pub fn save_header(config: &PoolConfig, id: Uuid, known: &KnownPools) -> Result<()> {
    let mut others = known.pools.clone();
    others.remove(&config.key());
    let format = if config.name.is_some() { WITH_NAME } else { FORMAT };
    replace(config, &header_file(config), format, &Header { id, name: config.name.clone(), others })
}

fn replace<T: PartialEq + Serialize + DeserializeOwned>(
    config: &PoolConfig,
    file: &Path,
    format: Format,
    new: &T,
) -> Result<()> {
    match read::<T>(file, format)? {
        Stored::Whole(old) if old == *new => {}
        Stored::Torn => {
            let (old, kept) = (fs_err::read(file)?, file.with_extension("json.damaged"));
            if !text::decode(&old).trim_matches(['\0', ' ', '\n']).is_empty() {
                durable::write(&kept, &old)?;
            }
            format.write(file, new)?;
            let message = format!("Rebuilt the torn {}.", file.display());
            let repair = Problem::repaired(Code::PoolFileRebuilt, file.display(), message);
            config.context.reporter.repaired("rebuild", "torn", repair);
        }
        _ => format.write(file, new)?,
    }
    Ok(())
}

fn read<T: DeserializeOwned>(file: &Path, newest: Format) -> Result<Stored<T>> {
    match missing_is_fine(newest.read_since(FORMAT.version, file)) {
        Ok(content) => Ok(content.map_or(Stored::Missing, Stored::Whole)),
        Err(_) if newest.is_torn(file) => Ok(Stored::Torn),
        Err(error) => Ok(Err(error).io_context(|| format!("read {}", file.display()))?),
    }
}

fn header_file(config: &PoolConfig) -> PathBuf {
    config.path.join("pool.json")
}
