//! Polls the pool for what the provisioner needs to know: the room left, and the provisional volumes.

use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::time::Instant;

use crate::driver::Driver;
use crate::error::Result;
use crate::pool::{Claim, Pools, VolumeId};
use crate::volume::create;
use crate::volume::request::NodeCapabilities;

#[derive(Clone, Debug)]
pub struct PoolSummary {
    pub available: u64,
    pub capabilities: NodeCapabilities,
    /// The volumes whose PV may never have been made.
    pub provisional: Vec<(VolumeId, Claim)>,
}

impl PoolSummary {
    /// A pool that is unavailable has no room, and the scheduler has to hear that too.
    pub const NO_POOL: Self =
        Self { available: 0, capabilities: NodeCapabilities::NONE, provisional: Vec::new() };

    fn take(pools: &Pools, read_records: bool) -> Result<Self> {
        let pool = pools.main()?;
        let ids = if read_records { pools.ids()? } else { Vec::new() };
        let volumes = ids
            .iter()
            .filter_map(|id| pools.find(id).ok()?)
            .filter(|volume| volume.record.provisional);
        let provisional =
            volumes.filter_map(|volume| Some((volume.id, volume.record.claim?))).collect();
        let available = create::available_bytes(pool).unwrap_or(0);
        Ok(Self { available, capabilities: create::node_capabilities(pool)?, provisional })
    }
}

/// Polls the pool without blocking the watches, however slow the disk is.
pub struct PoolPoller<'a> {
    driver: &'a Driver,
    latest: Option<PoolSummary>,
    under_way: Option<LocalBoxFuture<'a, Result<PoolSummary>>>,
    due: Instant,
    /// Only a crash or a failure leaves a provisional volume, so records are read only after one.
    read_records: bool,
}

impl<'a> PoolPoller<'a> {
    pub fn new(driver: &'a Driver) -> Self {
        Self { driver, latest: None, under_way: None, due: Instant::now(), read_records: true }
    }

    pub fn latest(&self) -> Option<&PoolSummary> {
        self.latest.as_ref()
    }

    pub fn poll_soon(&mut self, within: Duration, after_failure: bool) {
        self.due = self.due.min(Instant::now() + within);
        self.read_records |= after_failure;
    }

    /// Waits for the next summary. It is safe to cancel.
    pub async fn changed(&mut self, every: Duration) {
        let pool_summary = match &mut self.under_way {
            Some(pool_summary) => pool_summary,
            idle => {
                tokio::time::sleep_until(self.due).await;
                self.due = Instant::now() + every;
                let read_records = std::mem::take(&mut self.read_records);
                idle.insert(
                    self.driver
                        .read_all(move |pools| PoolSummary::take(pools, read_records))
                        .boxed_local(),
                )
            }
        };
        let pool_summary = pool_summary.await.ok();
        self.under_way = None;
        self.read_records |=
            pool_summary.as_ref().is_none_or(|pool_summary| !pool_summary.provisional.is_empty());
        self.latest = Some(pool_summary.unwrap_or(PoolSummary::NO_POOL));
    }
}
