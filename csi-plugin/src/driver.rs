//! Runs operations off the async thread: one at a time for each volume, side by side for different ones.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::error::Result;
use crate::failures::Failures;
use crate::pool::{Location, Pool, Pools, VolumeId};

type Turn = tokio::sync::Mutex<()>;

#[derive(Clone, Debug)]
pub struct Driver(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    node: String,
    location: Location,
    pools: Mutex<Pools>,
    failures: Failures,
    sees_cluster: watch::Sender<bool>,
    turns: Mutex<HashMap<VolumeId, Weak<Turn>>>,
    /// When each operation that is under way began.
    starts: Mutex<Vec<Weak<Instant>>>,
}

impl Driver {
    /// Does not touch the pool, whose disk may be dead.
    pub fn new(node: String, location: Location) -> Self {
        Self(Arc::new(Shared {
            node,
            failures: Failures::of(&location),
            location,
            pools: Mutex::default(),
            sees_cluster: watch::Sender::new(false),
            turns: Mutex::default(),
            starts: Mutex::default(),
        }))
    }

    pub fn node(&self) -> &str {
        &self.0.node
    }

    pub fn location(&self) -> &Location {
        &self.0.location
    }

    pub fn failures(&self) -> &Failures {
        &self.0.failures
    }

    /// Runs `work`, which changes no volume, on the pool in which new volumes are made.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Pool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.read_all(|pools| work(pools.main()?)).await
    }

    /// Runs `work`, which changes no volume, on all the pools.
    pub async fn read_all<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Pools) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(None, work).await
    }

    /// Runs `work` with the volume `id` to itself, on the pool that has it or would get it.
    pub async fn change<T: Send + 'static>(
        &self,
        id: &VolumeId,
        work: impl FnOnce(&Pool, &VolumeId) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let owned = id.clone();
        self.run(Some(id), move |pools| work(pools.holding(&owned)?, &owned)).await
    }

    /// Runs `work` in the turn of `id`, whether or not any pool can be had.
    pub async fn run<T: Send + 'static>(
        &self,
        id: Option<&VolumeId>,
        work: impl FnOnce(&Pools) -> Result<T> + Send + 'static,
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
            work(&shared.pools())
        });
        task.await.map_err(io::Error::other)?
    }

    /// Whether the provisioner's watches work.
    pub fn set_sees_cluster(&self, sees: bool) {
        self.0.sees_cluster.send_if_modified(|old| std::mem::replace(old, sees) != sees);
    }

    /// For a volume that a pod has just been given. If the cluster stays out of sight for `patience`,
    /// the PV may have a claim that the record does not know, and a restore of etcd may take that
    /// back. So this counts as a change, which leaves the PV behind until it is seen bound again.
    pub async fn count_unseen_use(&self, id: VolumeId, patience: Duration) {
        let mut sees = self.0.sees_cluster.subscribe();
        if tokio::time::timeout(patience, sees.wait_for(|sees| *sees)).await.is_ok() {
            return;
        }
        let counted = self.change(&id, move |pool, id| match pool.find(id)? {
            // Asked again in the volume's turn, so that the provisioner's next look comes after this.
            Some(mut volume) if volume.record.pv_uid.is_some() && !*sees.borrow() => {
                volume.record.history.revision = volume.record.revision().saturating_add(1);
                volume.record.history.released = false;
                Ok(volume.folder.save(&volume.record)?)
            }
            _ => Ok(()),
        });
        if let Err(error) = counted.await {
            tracing::warn!("cannot record that a pod has used {id}: {error}");
        }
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
    /// Looked up on each use, since a disk may come late or go away.
    fn pools(&self) -> Pools {
        let mut pools = self.pools.lock().unwrap_or_else(PoisonError::into_inner);
        *pools = pools.reopen(&self.location);
        pools.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_volume_stays_taken_after_its_caller_gives_up_and_others_do_not_wait() {
        let (_folder, location) = crate::pool::tests::scratch();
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
