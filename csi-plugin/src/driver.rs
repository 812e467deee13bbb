//! Runs one pool's blocking operations on threads: one at a time for each volume, and in parallel for
//! different ones.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use common::report::Reporter;
use tokio::sync::watch;
use uuid::Uuid;

use crate::error::Result;
use crate::failures::Failures;
use crate::pool::{Pool, PoolConfig, Pools, Volume, VolumeId};
use crate::volume::create::{self, NewVolume};
use crate::volume::{clone, snapshot};

type VolumeLock = tokio::sync::Mutex<()>;

/// A copy takes as long as its data needs, so that is no sign of a disk that hangs.
#[derive(PartialEq)]
enum Length {
    Short,
    Long,
}

#[derive(Clone, Debug)]
pub struct Driver(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    node: String,
    config: PoolConfig,
    pools: Mutex<Pools>,
    failures: Failures,
    sees_cluster: watch::Sender<bool>,
    volume_locks: Mutex<HashMap<VolumeId, Weak<VolumeLock>>>,
    /// When each operation that is under way began.
    starts: Mutex<Vec<Weak<Instant>>>,
}

impl Driver {
    /// This does not touch the pool, because its disk may hang.
    pub fn new(node: String, config: PoolConfig) -> Self {
        let failures = Failures::new(&config);
        Self(Arc::new(Shared { node, config, failures, ..Shared::default() }))
    }

    pub fn node(&self) -> &str {
        &self.0.node
    }

    pub fn pool_name(&self) -> Option<&str> {
        self.0.config.name.as_deref()
    }

    pub fn config(&self) -> &PoolConfig {
        &self.0.config
    }

    pub fn reporter(&self) -> &Reporter {
        &self.0.config.context.reporter
    }

    pub fn failures(&self) -> &Failures {
        &self.0.failures
    }

    /// Runs `work`, which changes no volume, on this pool and its earlier places.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Pools) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(None, work).await
    }

    /// Runs `work` with the volume `id` locked, on the pool that has the volume or would get it.
    pub async fn change<T: Send + 'static>(
        &self,
        id: &VolumeId,
        work: impl FnOnce(&Pool, &VolumeId) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let owned = id.clone();
        self.run(Some(id), move |pools| work(pools.holding(&owned)?, &owned)).await
    }

    /// Runs `work` with the volume `id` locked, even if no pool is available.
    pub async fn run<T: Send + 'static>(
        &self,
        id: Option<&VolumeId>,
        work: impl FnOnce(&Pools) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.spawn(id, Length::Short, work).await
    }

    /// `original` is the result of looking for the volume's source, if it has one.
    pub async fn create(
        &self,
        new: NewVolume,
        original: Option<Result<Volume>>,
    ) -> Result<(Volume, Uuid)> {
        let (id, length) =
            (new.id(), if original.is_some() { Length::Long } else { Length::Short });
        let made = self.spawn(Some(&id), length, move |pools| {
            let (id, pool) = (new.id(), pools.holding(&new.id())?);
            let volume = match original {
                Some(original) => clone::create(pool, &id, &new, original)?,
                None => create::create(pool, &id, &new)?,
            };
            Ok((volume, pool.id))
        });
        made.await
    }

    /// The origin is not locked, so its pods can come and go during the copy.
    pub async fn take_snapshot(&self, name: String, origin: VolumeId) -> Result<Volume> {
        let id = VolumeId::in_pool(origin.pool(), &name);
        self.spawn(Some(&id), Length::Long, move |pools| snapshot::take(pools, &name, &origin))
            .await
    }

    pub fn is_locked(&self, id: &VolumeId) -> bool {
        self.lock_of(id).try_lock().is_err()
    }

    async fn spawn<T: Send + 'static>(
        &self,
        id: Option<&VolumeId>,
        length: Length,
        work: impl FnOnce(&Pools) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let lock = match id {
            Some(id) => Some(self.lock_of(id).lock_owned().await),
            None => None,
        };
        let (shared, start) = (Arc::clone(&self.0), Arc::new(Instant::now()));
        if length == Length::Short {
            self.starts().push(Arc::downgrade(&start));
        }
        // The thread owns the lock, because the work goes on if the caller stops waiting.
        let task = tokio::task::spawn_blocking(move || {
            let _held = (lock, start);
            work(&shared.pools())
        });
        task.await.map_err(io::Error::other)?
    }

    /// Records whether the provisioner's watches work.
    pub fn set_sees_cluster(&self, sees: bool) {
        self.0.sees_cluster.send_if_modified(|old| std::mem::replace(old, sees) != sees);
    }

    pub fn sees_cluster(&self) -> bool {
        *self.0.sees_cluster.borrow()
    }

    pub async fn until_cluster_is_seen(&self) {
        // It fails only once the sender has gone, and `self` holds that.
        let _ = self.0.sees_cluster.subscribe().wait_for(|sees| *sees).await;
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

    fn lock_of(&self, id: &VolumeId) -> Arc<VolumeLock> {
        let mut volume_locks = self.0.volume_locks.lock().unwrap_or_else(PoisonError::into_inner);
        volume_locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = volume_locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
        volume_locks.insert(id.clone(), Arc::downgrade(&lock));
        lock
    }
}

impl Shared {
    /// The pools are checked on each use, because a disk may come late or go away.
    fn pools(&self) -> Pools {
        let mut pools = self.pools.lock().unwrap_or_else(PoisonError::into_inner);
        *pools = pools.reopen(&self.config);
        pools.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_volume_stays_locked_after_its_caller_gives_up_and_others_do_not_wait() {
        let (_folder, config) = crate::pool::tests::scratch();
        let driver = Driver::new("node".into(), config);
        let [a, b] = ["a", "b"].map(VolumeId::for_name);

        let (finish, gate) = mpsc::channel::<()>();
        assert!(driver.change(&a, move |_, _| Ok(gate.recv())).now_or_never().is_none());
        driver.change(&b, |_, _| Ok(())).await.unwrap();
        assert!(driver.is_locked(&a));
        drop(finish);
        driver.change(&a, |_, _| Ok(())).await.unwrap();
    }
}
