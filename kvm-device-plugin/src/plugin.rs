//! The device plugin service.

use std::path::PathBuf;
use std::pin::Pin;

use proto::device_plugin::device_plugin_server::DevicePlugin;
use proto::device_plugin::{
    AllocateRequest, AllocateResponse, ContainerAllocateResponse, Device, DevicePluginOptions,
    DeviceSpec, Empty, ListAndWatchResponse,
};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Result, Status};

pub struct Plugin {
    pub slots: u16,
    /// The node that pods get.
    pub node: PathBuf,
    pub healthy: watch::Receiver<bool>,
}

/// The same on every boot and in every release: a pod is admitted again only if its ID is back.
fn slot_id(slot: u16) -> String {
    format!("kvm-{slot}")
}

impl Plugin {
    fn has(&self, id: &str) -> bool {
        let slot = id.strip_prefix("kvm-").and_then(|slot| slot.parse().ok());
        slot.is_some_and(|slot| slot < self.slots && slot_id(slot) == id)
    }
}

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = Pin<Box<dyn Stream<Item = Result<ListAndWatchResponse>> + Send>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>> {
        Ok(Response::new(DevicePluginOptions {}))
    }

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>> {
        let slots = self.slots;
        let lists = WatchStream::new(self.healthy.clone()).map(move |healthy| {
            let health = if healthy { "Healthy" } else { "Unhealthy" };
            let devices =
                (0..slots).map(|slot| Device { id: slot_id(slot), health: health.into() });
            Ok(ListAndWatchResponse { devices: devices.collect() })
        });
        Ok(Response::new(Box::pin(lists)))
    }

    /// The kubelet's main loop waits for this with no time-out, so it touches nothing but memory.
    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>> {
        let containers = request.into_inner().container_requests;
        let mut ids = containers.iter().flat_map(|container| &container.devices_ids);
        if let Some(id) = ids.find(|id| !self.has(id)) {
            return Err(Status::invalid_argument(format!("there is no device {id:?}")));
        }
        let device = DeviceSpec {
            container_path: "/dev/kvm".into(),
            host_path: self.node.to_string_lossy().into_owned(),
            permissions: "rw".into(),
        };
        let answer = ContainerAllocateResponse { devices: vec![device] };
        Ok(Response::new(AllocateResponse { container_responses: vec![answer; containers.len()] }))
    }
}

#[cfg(test)]
mod tests {
    use proto::device_plugin::ContainerAllocateRequest;

    use super::*;

    fn plugin() -> (watch::Sender<bool>, Plugin) {
        let (health, healthy) = watch::channel(true);
        (health, Plugin { slots: 2, node: "/node".into(), healthy })
    }

    async fn allocate(ids: &[&str]) -> Result<AllocateResponse> {
        let container =
            ContainerAllocateRequest { devices_ids: ids.iter().map(|&id| id.into()).collect() };
        let request = Request::new(AllocateRequest { container_requests: vec![container] });
        Ok(plugin().1.allocate(request).await?.into_inner())
    }

    #[tokio::test]
    async fn the_list_has_stable_ids_and_follows_the_health() {
        let (health, plugin) = plugin();
        let mut lists = plugin.list_and_watch(Request::new(Empty {})).await.unwrap().into_inner();
        let mut next = async || -> Vec<_> {
            let list = lists.next().await.unwrap().unwrap();
            list.devices.iter().map(|device| format!("{} {}", device.id, device.health)).collect()
        };
        assert_eq!(next().await, ["kvm-0 Healthy", "kvm-1 Healthy"]);
        health.send(false).unwrap();
        assert_eq!(next().await, ["kvm-0 Unhealthy", "kvm-1 Unhealthy"]);
    }

    #[tokio::test]
    async fn two_slots_give_a_container_one_node() {
        let answer = allocate(&["kvm-0", "kvm-1"]).await.unwrap();
        let [node] = &answer.container_responses[0].devices[..] else { panic!("{answer:?}") };
        assert_eq!((node.container_path.as_str(), node.host_path.as_str()), ("/dev/kvm", "/node"));
    }

    #[tokio::test]
    async fn an_id_that_was_never_listed_is_refused() {
        for id in ["kvm-2", "kvm-01", "kvm-+1", "0", ""] {
            assert_eq!(
                allocate(&[id]).await.unwrap_err().code(),
                tonic::Code::InvalidArgument,
                "{id}"
            );
        }
    }
}
