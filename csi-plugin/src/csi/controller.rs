//! CSI's Controller service. Only an external provisioner calls it, because the built-in one calls
//! the operations directly.

use proto::csi::controller_server::Controller;
use proto::csi::controller_service_capability::{Rpc, Type, rpc};
use proto::csi::validate_volume_capabilities_response::Confirmed;
use proto::csi::*;
use tonic::{Request, Response, Result, Status};

use super::fields;
use crate::driver::Driver;
use crate::error::Error;
use crate::pool::{Claim, VolumeId};
use crate::volume::create::{self, NewVolume};
use crate::volume::request::SizeRange;
use crate::volume::{delete, grow};

/// The specification's limit for a string.
const MAX_NAME_LENGTH: usize = 128;
/// A page token holds the last ID and not an index, so that new or deleted volumes do not shift the
/// pages.
const TOKEN_PREFIX: &str = "after:";

#[tonic::async_trait]
impl Controller for Driver {
    async fn create_volume(
        &self,
        request: Request<CreateVolumeRequest>,
    ) -> Result<Response<CreateVolumeResponse>> {
        let request = request.into_inner();
        let new_volume = new_volume(&request)?;
        let id = VolumeId::for_name(&new_volume.name);
        let places = request.accessibility_requirements.unwrap_or_default().requisite;
        if !places.is_empty() && !places.iter().any(|place| fields::includes(place, self.node())) {
            let problem = format!("volumes here can be reached from node {} alone", self.node());
            let exists = self.read_all(move |pools| pools.find(&id)).await?.is_some();
            return Err(
                if exists { Error::Differs(problem) } else { Error::NoRoom(problem) }.into()
            );
        }
        let made = self.change(&id, move |pool, id| create::create(pool, id, &new_volume)).await?;
        Ok(Response::new(CreateVolumeResponse {
            volume: Some(describe(&id, made.record.capacity_bytes, self.node())),
        }))
    }

    async fn delete_volume(
        &self,
        request: Request<DeleteVolumeRequest>,
    ) -> Result<Response<DeleteVolumeResponse>> {
        if let Some(id) =
            VolumeId::parse(fields::required("volume_id", &request.get_ref().volume_id)?)
        {
            self.change(&id, |pool, id| delete::delete(pool, id, "DeleteVolume was called"))
                .await?;
        }
        Ok(Response::new(DeleteVolumeResponse {}))
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> Result<Response<ValidateVolumeCapabilitiesResponse>> {
        let ValidateVolumeCapabilitiesRequest { volume_id, volume_capabilities, parameters } =
            request.into_inner();
        if volume_capabilities.is_empty() {
            return Err(fields::missing("volume_capabilities").into());
        }
        volume_capabilities
            .iter()
            .try_for_each(|capability| fields::check_complete(capability).map(drop))?;
        let id = fields::volume_id(&volume_id)?;
        let record = self.read_all(move |pools| pools.holding(&id)?.get(&id)).await?.record;
        let wanted = fields::volume_request(&parameters, &volume_capabilities)
            .map_err(|error| error.to_string());
        let (confirmed, message) = match wanted.and_then(|wanted| wanted.check(&record)) {
            Ok(()) => (Some(Confirmed { volume_capabilities, parameters }), String::new()),
            Err(why) => (None, why),
        };
        Ok(Response::new(ValidateVolumeCapabilitiesResponse { confirmed, message }))
    }

    async fn list_volumes(
        &self,
        request: Request<ListVolumesRequest>,
    ) -> Result<Response<ListVolumesResponse>> {
        let ListVolumesRequest { max_entries, starting_token } = request.into_inner();
        let most = usize::try_from(max_entries)
            .map_err(|_| Status::invalid_argument("max_entries is negative"))?;
        let after = starting_token.strip_prefix(TOKEN_PREFIX).and_then(VolumeId::parse);
        if after.is_none() && !starting_token.is_empty() {
            return Err(Status::aborted("starting_token is not one of ours; list from the start"));
        }
        let node = self.node().to_owned();
        let page = self.read_all(move |pools| {
            // A list without an unavailable pool's volumes would tell the caller that they are gone.
            pools.main()?.check_others_are_available()?;
            let mut ids = pools.ids()?;
            ids.retain(|id| Some(id) > after.as_ref());
            let more = most > 0 && !ids.drain(most.min(ids.len())..).as_slice().is_empty();
            let next_token = ids
                .last()
                .filter(|_| more)
                .map(|last| format!("{TOKEN_PREFIX}{last}"))
                .unwrap_or_default();
            let entries = ids.iter().map(|id| {
                // Zero is the specification's "unknown": a volume with a damaged record still exists.
                let size = pools
                    .holding(id)
                    .and_then(|pool| pool.get(id))
                    .map_or(0, |volume| volume.record.capacity_bytes);
                list_volumes_response::Entry { volume: Some(describe(id, size, &node)) }
            });
            Ok(ListVolumesResponse { entries: entries.collect(), next_token })
        });
        Ok(Response::new(page.await?))
    }

    async fn get_capacity(
        &self,
        request: Request<GetCapacityRequest>,
    ) -> Result<Response<GetCapacityResponse>> {
        let request = request.into_inner();
        fields::volume_request(&request.parameters, &[])?;
        let here =
            request.accessible_topology.is_none_or(|place| fields::includes(&place, self.node()));
        let available =
            match fields::volume_request(&request.parameters, &request.volume_capabilities) {
                Ok(wanted) if here => {
                    self.read(move |pool| {
                        Ok(wanted
                            .room(create::available_bytes(pool)?, create::node_capabilities(pool)?))
                    })
                    .await?
                }
                _ => 0,
            };
        Ok(Response::new(GetCapacityResponse { available_capacity: fields::signed(available) }))
    }

    async fn controller_get_capabilities(
        &self,
        _: Request<ControllerGetCapabilitiesRequest>,
    ) -> Result<Response<ControllerGetCapabilitiesResponse>> {
        use rpc::Type::*;
        let capabilities =
            [CreateDeleteVolume, ListVolumes, GetCapacity, ExpandVolume, SingleNodeMultiWriter]
                .map(|call| ControllerServiceCapability {
                    r#type: Some(Type::Rpc(Rpc { r#type: call.into() })),
                });
        Ok(Response::new(ControllerGetCapabilitiesResponse { capabilities: capabilities.into() }))
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> Result<Response<ControllerExpandVolumeResponse>> {
        let request = request.into_inner();
        let range = fields::size_range(Some(
            request.capacity_range.ok_or_else(|| fields::missing("capacity_range"))?,
        ))?;
        let id = fields::volume_id(&request.volume_id)?;
        let capacity_bytes = expand(self, &id, range, request.volume_capability).await?;
        // The controller runs on the node, so it has grown the filesystem too.
        Ok(Response::new(ControllerExpandVolumeResponse {
            capacity_bytes,
            node_expansion_required: false,
        }))
    }
}

pub(super) async fn expand(
    driver: &Driver,
    id: &VolumeId,
    range: SizeRange,
    used_as: Option<VolumeCapability>,
) -> Result<i64> {
    let wanted = used_as.as_ref().map(fields::publish_options).transpose()?;
    let size = driver.change(id, move |pool, id| {
        if let Some(wanted) = wanted {
            let fits = wanted.request.check(&pool.get(id)?.record);
            fits.map_err(|how| Error::Invalid(format!("volume {id} cannot be used so: {how}")))?;
        }
        grow::grow(pool, id, range)
    });
    Ok(fields::signed(size.await?))
}

fn new_volume(request: &CreateVolumeRequest) -> Result<NewVolume, Error> {
    let invalid = |problem: &str| Err(Error::Invalid(problem.into()));
    if fields::required("name", &request.name)?.len() > MAX_NAME_LENGTH {
        return invalid("name is longer than 128 bytes");
    }
    if request.volume_capabilities.is_empty() {
        return Err(fields::missing("volume_capabilities"));
    }
    if request.volume_content_source.is_some() {
        return invalid("volume_content_source is not supported: there are no clones or snapshots");
    }
    if !request.mutable_parameters.is_empty() {
        return invalid("mutable_parameters are not supported");
    }
    let [namespace, name] = ["namespace", "name"].map(|part| {
        request
            .parameters
            .get(&format!("csi.storage.k8s.io/pvc/{part}"))
            .filter(|value| value.len() <= 253)
            .cloned()
    });
    Ok(NewVolume {
        name: request.name.clone(),
        request: fields::volume_request(&request.parameters, &request.volume_capabilities)?,
        size: fields::size_range(request.capacity_range)?,
        claim: namespace.zip(name).map(|(namespace, name)| Claim {
            namespace,
            name,
            ..Claim::default()
        }),
        provisional: false,
    })
}

fn describe(id: &VolumeId, size: u64, node: &str) -> Volume {
    Volume {
        volume_id: id.to_string(),
        capacity_bytes: fields::signed(size),
        accessible_topology: vec![fields::topology(node)],
    }
}
