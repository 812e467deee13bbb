//! Asks the container runtime for a pod's sandboxes and containers.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use common::grpc::{self, socket};
use proto::cri::runtime_service_client::RuntimeServiceClient;
use proto::cri::{
    Container, ContainerFilter, ContainerState, ListContainersRequest, ListPodSandboxRequest,
};
use serde::{Deserialize, Serialize};

pub type Client = RuntimeServiceClient<tonic::transport::Channel>;

const LIST_TIMEOUT: Duration = Duration::from_secs(10);

/// One pod's sandboxes, in any state. A reboot leaves a dead one beside the new one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sandboxes {
    /// The socket of the runtime that has them.
    pub endpoint: PathBuf,
    /// The oldest comes first, and has to be removed first. A kubelet that found only an older one
    /// would count on from that one's containers, and so leave this restart out of `restartCount`.
    pub ids: Vec<String>,
}

pub fn client(endpoint: &Path) -> Client {
    Client::new(grpc::channel(endpoint)).max_decoding_message_size(64 << 20)
}

impl Sandboxes {
    /// Asks the first of `endpoints` that speaks CRI. Docker's containerd, beside CRI-O, does not.
    pub async fn of(uid: &str, endpoints: &[PathBuf]) -> anyhow::Result<Self> {
        let mut failure = None;
        for endpoint in endpoints.iter().filter(|it| socket::is_served(it).unwrap_or(true)) {
            let mut client = client(endpoint);
            let call = client.list_pod_sandbox(ListPodSandboxRequest {});
            let listed = grpc::within(LIST_TIMEOUT, call).await;
            match listed.with_context(|| endpoint.display().to_string()) {
                Ok(list) => {
                    let mut own = list.items;
                    own.retain(|it| it.metadata.as_ref().is_some_and(|it| it.uid == uid));
                    own.sort_by_key(|it| it.metadata.as_ref().map(|it| it.attempt));
                    let ids = own.into_iter().map(|it| it.id).collect();
                    return Ok(Self { endpoint: endpoint.clone(), ids });
                }
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(failure.unwrap_or_else(|| {
            let paths: Vec<_> = endpoints.iter().map(|it| it.display().to_string()).collect();
            anyhow!("nothing serves {}", paths.join(" or "))
        }))
    }

    /// The containers of these sandboxes, in any state.
    pub async fn containers(&self) -> anyhow::Result<Vec<Container>> {
        let (mut client, mut containers) = (client(&self.endpoint), Vec::new());
        for id in &self.ids {
            let filter = Some(ContainerFilter { pod_sandbox_id: id.clone() });
            let call = client.list_containers(ListContainersRequest { filter });
            let listed = grpc::within(LIST_TIMEOUT, call).await?.containers;
            // These are about to be stopped, so do not rely on the runtime's filter alone.
            containers.extend(listed.into_iter().filter(|it| it.pod_sandbox_id == *id));
        }
        Ok(containers)
    }

    pub async fn running_containers(&self) -> anyhow::Result<Vec<Container>> {
        let mut containers = self.containers().await?;
        containers.retain(|it| it.state() == ContainerState::ContainerRunning);
        Ok(containers)
    }
}
