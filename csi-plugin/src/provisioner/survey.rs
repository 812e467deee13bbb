//! What the provisioner needs to know of the pool.

use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::time::Instant;

use crate::driver::Driver;
use crate::error::Result;
use crate::pool::{Claim, Pools, VolumeId};
use crate::volume::create;
use crate::volume::wish::Means;

#[derive(Clone, Debug)]
pub struct Survey {
    pub available: u64,
    pub means: Means,
    /// The volumes whose PV may never have been made.
    pub provisional: Vec<(VolumeId, Claim)>,
}

impl Survey {
    /// A pool that is unavailable has no room, and the scheduler has to hear that too.
    pub const NO_POOL: Self = Self { available: 0, means: Means::NONE, provisional: Vec::new() };

    fn take(pools: &Pools, read_records: bool) -> Result<Self> {
        let pool = pools.main()?;
        let ids = if read_records { pools.ids()? } else { Vec::new() };
        let volumes = ids
            .iter()
            .filter_map(|id| pools.find(id).ok()?)
            .filter(|volume| volume.record.provisional);
        let provisional =
            volumes.filter_map(|volume| Some((volume.id, volume.record.claim?))).collect();
        Ok(Self { available: pool.space()?.available, means: create::means(pool)?, provisional })
    }
}

/// Takes surveys without holding up the watches, however slow the disk.
pub struct Surveyor<'a> {
    driver: &'a Driver,
    latest: Option<Survey>,
    under_way: Option<LocalBoxFuture<'a, Result<Survey>>>,
    due: Instant,
    /// Only a crash or a failure leaves a provisional volume, so records are read only after one.
    read_records: bool,
}

impl<'a> Surveyor<'a> {
    pub fn new(driver: &'a Driver) -> Self {
        Self { driver, latest: None, under_way: None, due: Instant::now(), read_records: true }
    }

    pub fn latest(&self) -> Option<&Survey> {
        self.latest.as_ref()
    }

    pub fn hurry(&mut self, within: Duration, after_failure: bool) {
        self.due = self.due.min(Instant::now() + within);
        self.read_records |= after_failure;
    }

    /// Waits for the next survey. It is safe to cancel.
    pub async fn changed(&mut self, every: Duration) {
        let survey = match &mut self.under_way {
            Some(survey) => survey,
            idle => {
                tokio::time::sleep_until(self.due).await;
                self.due = Instant::now() + every;
                let read_records = std::mem::take(&mut self.read_records);
                idle.insert(
                    self.driver
                        .read_all(move |pools| Survey::take(pools, read_records))
                        .boxed_local(),
                )
            }
        };
        let survey = survey.await.ok();
        self.under_way = None;
        self.read_records |= survey.as_ref().is_none_or(|survey| !survey.provisional.is_empty());
        self.latest = Some(survey.unwrap_or(Survey::NO_POOL));
    }
}
