//! Runs operations off the async thread: one at a time for each volume, side by side for different ones.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::pool::{Location, Pool, VolumeId};

type Turn = tokio::sync::Mutex<()>;

#[derive(Clone, Debug)]
pub struct Driver(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    node: String,
    location: Location,
    pool: Mutex<Option<Arc<Pool>>>,
    turns: Mutex<HashMap<VolumeId, Weak<Turn>>>,
    /// When each operation that is under way began.
    starts: Mutex<Vec<Weak<Instant>>>,
}

impl Driver {
    /// Does not touch the pool, whose disk may be dead.
    pub fn new(node: String, location: Location) -> Self {
        Self(Arc::new(Shared {
            node,
            location,
            pool: Mutex::default(),
            turns: Mutex::default(),
            starts: Mutex::default(),
        }))
    }

    pub fn node(&self) -> &str {
        &self.0.node
    }

    /// Runs `work`, which changes no volume.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Pool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(None, |pool| work(&*pool?)).await
    }

    /// Runs `work` with the volume `id` to itself.
    pub async fn change<T: Send + 'static>(
        &self,
        id: &VolumeId,
        work: impl FnOnce(&Pool, &VolumeId) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let owned = id.clone();
        self.run(Some(id), move |pool| work(&*pool?, &owned)).await
    }

    /// Runs `work` in the turn of `id`, whether or not the pool can be had.
    pub async fn run<T: Send + 'static>(
        &self,
        id: Option<&VolumeId>,
        work: impl FnOnce(Result<Arc<Pool>>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = match id {
            Some(id) => Some(self.turn(id).lock_owned().await),
            None => None,
        };
        let (shared, start) = (Arc::clone(&self.0), Arc::new(Instant::now()));
        self.starts().push(Arc::downgrade(&start));
        // The turn goes with the work, which carries on if the caller gives up waiting.
        let task = tokio::task::spawn_blocking(move || {
            let _held = (turn, start);
            work(shared.pool())
        });
        task.await.map_err(io::Error::other)?
    }

    /// Whether an operation has been under way for longer than `limit`.
    pub fn is_stalled(&self, limit: Duration) -> bool {
        self.starts().iter().filter_map(Weak::upgrade).any(|start| start.elapsed() > limit)
    }

    fn starts(&self) -> MutexGuard<'_, Vec<Weak<Instant>>> {
        let mut starts = self.0.starts.lock().unwrap_or_else(PoisonError::into_inner);
        starts.retain(|start| start.strong_count() > 0);
        starts
    }

    fn turn(&self, id: &VolumeId) -> Arc<Turn> {
        let mut turns = self.0.turns.lock().unwrap_or_else(PoisonError::into_inner);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(id).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(id.clone(), Arc::downgrade(&turn));
        turn
    }
}

impl Shared {
    /// Looked up on each use, since its disk may come late or go away.
    fn pool(&self) -> Result<Arc<Pool>> {
        let mut open = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        let pool = match open.take().filter(|pool| pool.is_in_place()) {
            Some(pool) => pool,
            None => Arc::new(Pool::open(&self.location)?),
        };
        Ok(Arc::clone(open.insert(pool)))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_volume_stays_taken_after_its_caller_gives_up_and_others_do_not_wait() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name| folder.path().join(name);
        let location = Location {
            path: at("pool"),
            known_pools: at("known"),
            kubelet_root: at(""),
            reserve: None,
        };
        let driver = Driver::new("node".into(), location);
        let [a, b] = ["a", "b"].map(VolumeId::for_name);

        let (finish, gate) = mpsc::channel::<()>();
        assert!(driver.change(&a, move |_, _| Ok(gate.recv())).now_or_never().is_none());
        driver.change(&b, |_, _| Ok(())).await.unwrap();
        assert!(driver.turn(&a).try_lock().is_err());
        drop(finish);
        driver.change(&a, |_, _| Ok(())).await.unwrap();
    }
}
