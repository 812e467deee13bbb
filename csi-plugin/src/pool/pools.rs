//! All the pools that the node serves: the one that `--pool` names, where new volumes are made, and
//! the earlier ones, for as long as they hold volumes.

use std::path::Path;
use std::sync::Arc;

use common::disk::durable::{self, missing_is_fine};
use common::disk::small_file;

use super::identity::{self, KnownPools};
use super::{Location, Pool, Stage, Volume, VolumeId};
use crate::error::{Error, Result};

/// Left in a pool that was copied to another place, which it names.
const MOVED_TO: &str = "moved-to";

/// The pool, or why it is unavailable.
type Opened = Result<Arc<Pool>, String>;

#[derive(Clone, Debug, Default)]
pub struct Pools {
    /// `None` if it is yet to be started.
    main: Option<Opened>,
    earlier: Vec<Opened>,
}

impl Pools {
    /// Opens the pools for this process alone. Those of `self` that are still in place stay open.
    pub fn reopen(&self, location: &Location) -> Self {
        let open = |location: &Location, may_start| -> Opened {
            let mut kept = self.all().flatten();
            match kept.find(|pool| pool.path() == location.path && pool.is_in_place()) {
                Some(pool) => Ok(Arc::clone(pool)),
                None if may_start => Pool::open(location).map(Arc::new).map_err(reason),
                None => inspect_earlier(location)
                    .and_then(|_| Pool::open(location))
                    .map(Arc::new)
                    .map_err(reason),
            }
        };
        let main = open(location, true);
        let mut known = match identity::known_pools(location) {
            Ok(known) => known,
            Err(error) => {
                return Self { main: Some(main), earlier: vec![Err(format!("{error:#}"))] };
            }
        };
        if let Ok(main) = &main {
            known.pools.insert(identity::key(location), main.id);
        }
        let mut earlier = Vec::new();
        for place in earlier_places(location, &known) {
            if main.as_ref().is_ok_and(|main| retire_if_moved(&place, main, &mut known)) {
                continue;
            }
            if main.is_err() && is_original(&place, location, &known) {
                continue;
            }
            match open(&place, false) {
                Ok(pool) if main.is_ok() && pool.is_empty() => {
                    known.pools.remove(&identity::key(&place));
                    known.emptied.insert(pool.id);
                    tracing::info!(
                        "the earlier pool in {} is empty, and no longer used",
                        place.path.display()
                    );
                }
                opened => earlier.push(opened),
            }
        }
        let pools = Self { main: Some(main), earlier };
        // A full disk must not keep volumes from their pods. The next operation tries again.
        if let Err(error) = pools.save(location, &known) {
            tracing::debug!("cannot update the list of pools: {error:#}");
        }
        pools
    }

    /// Looks at the pools and changes nothing.
    pub fn inspect(location: &Location) -> Self {
        let main =
            Pool::inspect(location).map(|pool| pool.map(Arc::new)).map_err(reason).transpose();
        let main_id = main.iter().flatten().map(|pool| pool.id).next();
        let earlier = match identity::known_pools(location) {
            Ok(known) => earlier_places(location, &known)
                .iter()
                .filter(|place| main_id.is_some() || !is_original(place, location, &known))
                .filter(|place| {
                    // A pool that was moved stays listed at its old place until the daemon starts.
                    known.pools.get(&identity::key(place)) != main_id.as_ref()
                        || place.path.exists()
                })
                .map(|place| inspect_earlier(place).map(Arc::new).map_err(reason))
                .collect(),
            Err(error) => vec![Err(format!("{error:#}"))],
        };
        Self { main, earlier }
    }

    /// The pool in which new volumes are made.
    pub fn main(&self) -> Result<&Arc<Pool>> {
        match &self.main {
            Some(Ok(pool)) => Ok(pool),
            Some(Err(why)) => Err(Error::NoPool(why.clone())),
            None => Err(Error::NoPool("there is none yet; check --pool".into())),
        }
    }

    pub fn available(&self) -> impl Iterator<Item = &Pool> {
        self.all().flatten().map(Arc::as_ref)
    }

    /// Why each of the other pools is unavailable, with the way out.
    pub fn problems(&self) -> Vec<String> {
        let reasons = self.all().filter_map(|pool| pool.clone().err());
        reasons.map(|why| Error::NoPool(why).to_string()).collect()
    }

    /// The pool that has volume `id`, whole or unfinished, and otherwise the main one.
    pub fn holding(&self, id: &VolumeId) -> Result<&Arc<Pool>> {
        if self.earlier.is_empty() {
            return self.main();
        }
        for stage in [Stage::Live, Stage::Deleting, Stage::Creating] {
            let has_it =
                |pool: &&Arc<Pool>| pool.folder(stage, id).path().symlink_metadata().is_ok();
            let mut holders = self.all().flatten().filter(has_it);
            let Some(first) = holders.next() else { continue };
            // One ID means that the whole pool was copied, and then the main one is the new one.
            return match holders.find(|other| stage == Stage::Live && other.id != first.id) {
                None => Ok(first),
                Some(other) => Err(Error::Blocked(format!(
                    "volume {id} is in both {} and {}; move the copy that is not wanted out of its pool",
                    first.path().display(),
                    other.path().display()
                ))),
            };
        }
        self.main()
    }

    /// The live volume `id`. While a pool is unavailable, a volume is never known to be absent.
    pub fn find(&self, id: &VolumeId) -> Result<Option<Volume>> {
        if self.all().next().is_none() {
            return Ok(None);
        }
        match (self.holding(id)?.find(id)?, self.all().find_map(|pool| pool.clone().err())) {
            (None, Some(why)) => Err(Error::NoPool(why)),
            (found, _) => Ok(found),
        }
    }

    /// The live volumes of all the available pools, sorted.
    pub fn ids(&self) -> Result<Vec<VolumeId>> {
        let mut ids = Vec::new();
        for pool in self.available() {
            ids.extend(pool.ids(Stage::Live)?);
        }
        ids.sort();
        ids.dedup();
        Ok(ids)
    }

    fn all(&self) -> impl Iterator<Item = &Opened> {
        self.main.iter().chain(&self.earlier)
    }

    fn save(&self, location: &Location, known: &KnownPools) -> anyhow::Result<()> {
        // Without the main pool, `known` may be all that is left of a damaged list.
        if self.main().is_ok() {
            identity::save_known_pools(location, known)?;
        }
        self.available().try_for_each(|pool| identity::save_header(&pool.location, pool.id, known))
    }
}

impl Pool {
    /// Whether the node serves the pool with this ID, or did until its last volume went.
    pub fn is_known(&self, id: &str) -> bool {
        let known = identity::known_pools(&self.location).unwrap_or_default();
        let mut ids = known.pools.values().chain(&known.emptied).chain([&self.id]);
        ids.any(|known| known.to_string() == id)
    }

    /// Fails if a volume that is not in this pool may be in one that is unavailable.
    pub fn check_others_are_available(&self) -> Result<()> {
        let known = identity::known_pools(&self.location)
            .map_err(|error| Error::NoPool(format!("{error:#}")))?;
        let places = earlier_places(&self.location, &known);
        places.iter().try_for_each(|place| inspect_earlier(place).map(drop))
    }

    fn is_empty(&self) -> bool {
        Stage::ALL.iter().all(|stage| self.ids(*stage).is_ok_and(|ids| ids.is_empty()))
    }
}

fn earlier_places(location: &Location, known: &KnownPools) -> Vec<Location> {
    let others = known.pools.keys().filter(|path| **path != identity::key(location));
    others.map(|path| Location { path: path.into(), ..location.clone() }).collect()
}

/// Whether `main` is a copy of the pool at `place`. The volumes that were copied are out of date
/// there, and without `main` they cannot be told from those that were left out.
fn is_original(place: &Location, main: &Location, known: &KnownPools) -> bool {
    known.pools.get(&identity::key(place)) == known.pools.get(&identity::key(main))
}

fn inspect_earlier(place: &Location) -> Result<Pool> {
    Pool::inspect(place)?.ok_or_else(|| {
        Error::NoPool(format!(
            "the earlier pool in {} is missing; mount its disk",
            place.path.display()
        ))
    })
}

/// Takes `old` off the list if `main` is that same pool, moved or copied whole.
fn retire_if_moved(old: &Location, main: &Pool, known: &mut KnownPools) -> bool {
    let key = identity::key(old);
    if known.pools.get(&key) != Some(&main.id) {
        return false;
    }
    if !main.lock.as_ref().is_some_and(|lock| lock.covers(&old.path))
        && let Ok(Some(copy)) = Pool::inspect(old)
    {
        let (Ok(there), Ok(here)) = (copy.ids(Stage::Live), main.ids(Stage::Live)) else {
            return false;
        };
        // Marked, so that losing the setting does not bring back the data as it was before the move.
        let new_path = main.path().as_os_str().as_encoded_bytes();
        if !there.iter().all(|id| here.contains(id))
            || durable::write(&old.path.join(MOVED_TO), new_path).is_err()
        {
            return false;
        }
    }
    tracing::info!("pool {} has moved from {key} to {}", main.id, main.path().display());
    known.pools.remove(&key);
    true
}

/// Fails for what is left behind of a pool that was copied to another place.
pub(super) fn check_not_moved(pool: &Path) -> anyhow::Result<()> {
    let file = pool.join(MOVED_TO);
    let Some(new_path) = missing_is_fine(small_file::read(&file, 8 << 10))? else { return Ok(()) };
    anyhow::bail!(
        "{} is an old copy of the pool that moved to {}; set RELIGHT_POOL to that, or if this copy \
         is the newest, delete {}",
        pool.display(),
        String::from_utf8_lossy(&new_path),
        file.display()
    )
}

fn reason(error: Error) -> String {
    match error {
        Error::NoPool(why) => why,
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests;
