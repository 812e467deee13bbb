//! The task that keeps the records' [`Tracking`] and the node's count up to date, and that finds the
//! volumes whose PV is lost. [`super::lost`] has the rules.

use common::api;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::executor::Executor;
use super::lost::{self, Counter, Evidence, PvState, PvStates};
use crate::error::Result;
use crate::names::NAMESPACE;
use crate::pool::{Claim, Pool, Pools, Record, Tracking, VolumeId};
use crate::stop_mark;

/// The key of the count in the ConfigMap.
const COUNT: &str = "count";

impl Executor<'_> {
    pub(super) async fn track_volumes(self, pvs: &PvStates) -> anyhow::Result<()> {
        let counter = self.get_counter().await;
        if counter.as_ref().is_err_and(|error| error.code() != Some(404)) {
            return Ok(counter.map(drop)?);
        }
        let config = self.driver.config().clone();
        let read = move |pools: &Pools| Ok((all_records(pools)?, stop_mark::is_set(&config)?));
        let (records, was_stopped) = self.driver.read(read).await?;

        // Raising the count wipes out the sign of a restore, so every volume is settled first. One
        // that fails does not hold up the others.
        let mut settled = Ok(());
        for (id, record) in &records {
            let result = self.settle(id, record, pvs.get(id), counter.as_ref().ok(), was_stopped);
            settled = settled.and(result.await);
        }
        settled?;
        if was_stopped {
            let config = self.driver.config().clone();
            self.driver.read(move |_| Ok(stop_mark::clear(&config)?)).await?;
        }

        let counter = counter?;
        let is_current = |tracking: &&Tracking| tracking.counter_uid == counter.uid;
        let untracked = records.iter().filter_map(|(id, record)| {
            let PvState::Bound { claim_uid } = pvs.get(id)? else { return None };
            let is_tracked = record.tracking.as_ref().filter(is_current).is_some();
            Some((id, live_claim(record, claim_uid).filter(|_| !is_tracked)?))
        });
        let untracked: Vec<_> = untracked.collect();
        let tracked = records.iter().filter_map(|(_, record)| record.tracking.as_ref());
        let highest = tracked.filter(is_current).fold(counter.count, |max, it| max.max(it.count));
        if untracked.is_empty() && highest == counter.count {
            return Ok(());
        }
        // The cluster comes first. A record that was ahead of it would look like a restore.
        let counter = Counter { count: highest.saturating_add(1), ..counter.clone() };
        self.save_counter(&counter).await?;
        for (id, claim) in untracked {
            self.track(id, claim, &counter).await?;
        }
        Ok(())
    }

    /// Makes a tracked volume's PV again if it is lost. If it has gone in any other way, this ends the
    /// tracking, so that no later restore brings it back.
    async fn settle(
        self,
        id: &VolumeId,
        record: &Record,
        pv: Option<&PvState>,
        counter: Option<&Counter>,
        was_stopped: bool,
    ) -> anyhow::Result<()> {
        let (Some(tracking), Some(claim)) = (&record.tracking, &record.claim) else {
            return Ok(());
        };
        if pv == Some(&PvState::GivenUp) {
            return Ok(self.untrack(id).await?);
        }
        // The watch may lag, or may still show the cluster as it was before a restore.
        let is_seen = pv.is_some() && !counter.is_some_and(|it| it.is_behind(tracking));
        if is_seen || self.get_pv(id.as_str()).await?.is_some() {
            return Ok(());
        }
        let namespace_uid = self.namespace_uid(&claim.namespace).await?;
        let evidence = Evidence { counter, namespace_uid: namespace_uid.as_deref(), was_stopped };
        let Some(why) = lost::doubt(record, tracking, &evidence) else {
            return self.make_pv_again(id).await;
        };
        self.untrack(id).await?;
        tracing::info!("the PV {id} is not made again, because {why}");
        Ok(())
    }

    async fn track(self, id: &VolumeId, claim: &Claim, counter: &Counter) -> anyhow::Result<()> {
        let Some(namespace_uid) = self.namespace_uid(&claim.namespace).await? else {
            return Ok(());
        };
        // The claim is read second. If it is still there, that namespace was its own.
        let found = self.get_claim(&claim.namespace, &claim.name).await?;
        let found = found.filter(|it| it.metadata.deletion_timestamp.is_none());
        let Some(claim_uid) = found.and_then(|it| it.metadata.uid) else { return Ok(()) };
        let (counter_uid, count) = (counter.uid.clone(), counter.count);
        let save = move |pool: &Pool, id: &VolumeId| match pool.find(id)? {
            Some(volume) if live_claim(&volume.record, &claim_uid).is_some() => {
                let tracking = Some(Tracking { namespace_uid, counter_uid, count });
                Ok(volume.folder.save(&Record { tracking, ..volume.record })?)
            }
            _ => Ok(()),
        };
        Ok(self.driver.change(id, save).await?)
    }

    async fn untrack(self, id: &VolumeId) -> Result<()> {
        let save = |pool: &Pool, id: &VolumeId| match pool.find(id)? {
            Some(volume) => Ok(volume.folder.save(&Record { tracking: None, ..volume.record })?),
            None => Ok(()),
        };
        self.driver.change(id, save).await
    }

    async fn get_counter(self) -> Result<Counter, api::Error> {
        let map = api::request(self.config_maps().await?.get(&self.counter_name())).await?;
        let count = map.data.as_ref().and_then(|data| data.get(COUNT)?.parse().ok()).unwrap_or(0);
        let (uid, resource_version) = (map.uid().unwrap_or_default(), map.resource_version());
        Ok(Counter { uid, resource_version, count })
    }

    async fn save_counter(self, counter: &Counter) -> Result<(), api::Error> {
        let patch = Patch::Merge(json!({
            "metadata": {"uid": counter.uid, "resourceVersion": counter.resource_version},
            "data": {COUNT: counter.count.to_string()},
        }));
        let (maps, name) = (self.config_maps().await?, self.counter_name());
        api::request(maps.patch(&name, &PatchParams::default(), &patch)).await.map(drop)
    }

    fn counter_name(self) -> String {
        format!("csi-node-{}", self.driver.node())
    }

    async fn config_maps(self) -> Result<Api<ConfigMap>, api::Error> {
        Ok(Api::namespaced(self.credential.client().await?, NAMESPACE))
    }
}

/// It fails while any pool is unavailable, because that pool may have a volume whose PV is lost.
fn all_records(pools: &Pools) -> Result<Vec<(VolumeId, Record)>> {
    pools.main()?.check_others_are_available()?;
    let volumes = pools.ids()?.into_iter().filter_map(|id| pools.find(&id).ok()?);
    Ok(volumes.map(|volume| (volume.id, volume.record)).collect())
}

/// The record's claim, if it has this UID and is not known to be deleted.
fn live_claim<'a>(record: &'a Record, uid: &str) -> Option<&'a Claim> {
    record.claim.as_ref().filter(|claim| claim.uid == uid && !record.history.released)
}
