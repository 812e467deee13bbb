//! CSI's Node service, which the kubelet calls. There is no staging step, so each target is a mount
//! of its own.

use std::path::Path;

use common::api::Credential;
use proto::csi::node_server::Node;
use proto::csi::node_service_capability::{Rpc, Type, rpc};
use proto::csi::volume_usage::Unit;
use proto::csi::*;
use tonic::{Request, Response, Result, Status};

use super::{controller, fields, health};
use crate::drivers::Drivers;
use crate::error::Error;
use crate::failures::Call;
use crate::mounts;
use crate::pool::{Pools, VolumeId};
use crate::provisioner::unseen_use;
use crate::volume::publish;

pub struct NodeService {
    pub drivers: Drivers,
    pub credential: Credential,
}

#[tonic::async_trait]
impl Node for NodeService {
    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> Result<Response<NodePublishVolumeResponse>> {
        let NodePublishVolumeRequest { volume_id, target_path, volume_capability, readonly } =
            request.into_inner();
        fields::required("target_path", &target_path)?;
        let capability = volume_capability.ok_or_else(|| fields::missing("volume_capability"))?;
        fields::check_complete(&capability).map_err(Error::Invalid)?;
        let id = fields::volume_id(&volume_id)?;
        let (driver, locked_id, target) =
            (self.drivers.of(&id).clone(), id.clone(), target_path.clone());
        let credential = self.credential.clone();
        let pv = unseen_use::read_pv(&driver, &credential, &target).await;
        let published = self.drivers.of(&locked_id).run(Some(&locked_id), move |pools| {
            let mut is_marked = false;
            // For this call, the specification has FAILED_PRECONDITION for an unsupported capability.
            let wanted = fields::publish_options(&capability).map_err(Error::Blocked);
            let result = wanted.and_then(|mut wanted| {
                if readonly {
                    wanted.make_read_only();
                }
                let pool = pools.holding(&id)?;
                is_marked = unseen_use::mark(&driver, pool, &id, pv.as_ref())?;
                publish::publish(pool, &id, &target_path, &wanted)
            });
            driver.failures().note(Call::Mount, &id, &target_path, &result);
            if is_marked {
                tokio::spawn(unseen_use::unmark_if_watches_start(
                    driver,
                    credential,
                    id,
                    target_path,
                ));
            }
            result
        });
        published.await.map_err(|error| refusal(error, &target))?;
        Ok(Response::new(NodePublishVolumeResponse {}))
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> Result<Response<NodeUnpublishVolumeResponse>> {
        let NodeUnpublishVolumeRequest { volume_id, target_path } = request.into_inner();
        fields::required("target_path", &target_path)?;
        // The specification has NOT_FOUND for an unknown volume. This succeeds instead, because the
        // kubelet would retry for ever, and the pod would stay Terminating.
        let id = VolumeId::parse(fields::required("volume_id", &volume_id)?);
        let own = self.drivers.for_pool(id.as_ref().and_then(VolumeId::pool));
        let (driver, locked_id) = (own.clone(), id.clone());
        own.run(locked_id.as_ref(), move |pools| {
            let pool = id.as_ref().map_or_else(|| pools.main(), |id| pools.holding(id)).ok();
            let result = publish::unpublish(driver.config(), pool, id.as_ref(), &target_path);
            if let Some(id) = &id {
                driver.failures().note(Call::Unmount, id, &target_path, &result);
            }
            result
        })
        .await?;
        Ok(Response::new(NodeUnpublishVolumeResponse {}))
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> Result<Response<NodeGetVolumeStatsResponse>> {
        let NodeGetVolumeStatsRequest { volume_id, volume_path } = request.into_inner();
        fields::required("volume_path", &volume_path)?;
        let id = fields::volume_id(&volume_id)?;
        // The volume is locked, because an unmount fails while the mount is being examined.
        let (driver, locked_id) = (self.drivers.of(&id), id.clone());
        let stats = driver.run(Some(&locked_id), move |pools| stats(pools, &id, &volume_path));
        Ok(Response::new(stats.await?))
    }

    async fn node_get_volume_health(
        &self,
        request: Request<NodeGetVolumeHealthRequest>,
    ) -> Result<Response<NodeGetVolumeHealthResponse>> {
        let id = fields::volume_id(&request.into_inner().volume_id)?;
        let (driver, locked_id) = (self.drivers.of(&id), id.clone());
        let found = driver.run(Some(&locked_id), move |pools| health::of(pools, &id));
        Ok(Response::new(NodeGetVolumeHealthResponse { volume_health: Some(found.await?) }))
    }

    async fn node_expand_volume(
        &self,
        request: Request<NodeExpandVolumeRequest>,
    ) -> Result<Response<NodeExpandVolumeResponse>> {
        let NodeExpandVolumeRequest { volume_id, volume_path, capacity_range, volume_capability } =
            request.into_inner();
        fields::required("volume_path", &volume_path)?;
        let id = fields::volume_id(&volume_id)?;
        let range = fields::size_range(capacity_range.unwrap_or_default())?;
        let driver = self.drivers.of(&id);
        driver.change(&id, move |_, id| mounts::published_at(id, &volume_path)).await?;
        let capacity_bytes =
            controller::expand(&self.drivers, &id, range, volume_capability).await?;
        Ok(Response::new(NodeExpandVolumeResponse { capacity_bytes }))
    }

    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> Result<Response<NodeGetCapabilitiesResponse>> {
        use rpc::Type::*;
        // Without SingleNodeMultiWriter, the kubelet sends the same mode for ReadWriteOnce and
        // ReadWriteOncePod.
        let capabilities = [
            GetVolumeStats,
            ExpandVolume,
            VolumeCondition,
            SingleNodeMultiWriter,
            VolumeMountGroup,
            GetVolumeHealth,
        ]
        .map(|call| NodeServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: call.into() })) });
        Ok(Response::new(NodeGetCapabilitiesResponse { capabilities: capabilities.into() }))
    }

    async fn node_get_info(
        &self,
        _: Request<NodeGetInfoRequest>,
    ) -> Result<Response<NodeGetInfoResponse>> {
        let node = self.drivers.node();
        let accessible_topology = Some(fields::topology(node));
        Ok(Response::new(NodeGetInfoResponse { node_id: node.into(), accessible_topology }))
    }
}

/// After an error that it takes as final, the kubelet removes its record of the mount. If the pod had
/// the volume before a reboot, the kubelet still wants to unmount it, cannot without the record, and
/// leaves the pod Terminating for ever. UNAVAILABLE is not final.
fn refusal(error: Error, target: &str) -> Status {
    let kind = Path::new(target).parent().and_then(Path::parent);
    if kind.is_some_and(|kind| kind.ends_with("volumes/kubernetes.io~csi")) {
        Status::unavailable(error.to_string())
    } else {
        error.into()
    }
}

/// For a mounted volume with a problem, this returns an abnormal condition and not an error.
fn stats(pools: &Pools, id: &VolumeId, path: &str) -> Result<NodeGetVolumeStatsResponse, Error> {
    let mount = mounts::published_at(id, path)?;
    let record = pools.find(id).ok().flatten().map(|volume| volume.record);
    let raw_size = record.filter(|it| it.backend.is_block()).map(|it| it.capacity_bytes);
    let usage = |unit: Unit, total, available, used| {
        let [total, available, used] = [total, available, used].map(fields::signed);
        VolumeUsage { unit: unit.into(), total, available, used }
    };
    let usage = match (raw_size, mounts::measure(&mount)) {
        (Some(size), _) => vec![usage(Unit::Bytes, size, 0, 0)],
        (None, Ok(disk)) if mount.point.is_dir() => {
            let [total, available, free] = [disk.f_blocks, disk.f_bavail, disk.f_bfree]
                .map(|blocks| blocks.saturating_mul(disk.f_frsize));
            let used_inodes = disk.f_files.saturating_sub(disk.f_ffree);
            vec![
                usage(Unit::Bytes, total, available, total.saturating_sub(free)),
                usage(Unit::Inodes, disk.f_files, disk.f_ffree, used_inodes),
            ]
        }
        (None, _) => vec![usage(Unit::Bytes, 0, 0, 0)],
    };
    let condition = health::condition(pools, id, &mount);
    Ok(NodeGetVolumeStatsResponse { usage, volume_condition: Some(condition) })
}
