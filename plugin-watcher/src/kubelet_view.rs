//! Finds out which plugins the kubelet has: CSI drivers from the CSINode, and devices from the kubelet.

use std::collections::HashSet;
use std::time::Duration;

use common::api::{self, Credential};
use common::grpc;
use common::problem::{CommonCode, Problem};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::CSINode;
use kube::Api;
use proto::pod_resources::AllocatableResourcesRequest;
use proto::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use tokio::time::Instant;

use crate::cli::Settings;

/// A burst of events in the folders must not become a burst of requests.
const CACHE_TIME: Duration = Duration::from_secs(1);
const EFFECT: &str = "it is unknown whether the CSI drivers are registered";

/// A field is `None` if no plugin of that type made it necessary to ask.
#[derive(Clone, Debug, Default)]
pub struct KubeletView {
    /// The CSINode's drivers. The inner `None` means that the Node has no CSINode.
    pub drivers: Option<Result<Option<HashSet<String>>, QueryError>>,
    /// The resources with at least one healthy device.
    pub devices: Option<Result<HashSet<String>, QueryError>>,
}

#[derive(Clone, Debug)]
pub struct QueryError {
    pub problem: Problem,
    /// Whether the API server is down, in which case the kubelet cannot register a CSI driver either.
    pub is_api_down: bool,
}

impl From<Problem> for QueryError {
    fn from(problem: Problem) -> Self {
        Self { problem: problem.expected_at_boot(), is_api_down: false }
    }
}

pub struct KubeletClient<'a> {
    settings: &'a Settings,
    credential: &'a Credential,
    timeout: Duration,
    cached: Option<(Instant, KubeletView)>,
}

impl<'a> KubeletClient<'a> {
    pub fn new(settings: &'a Settings, credential: &'a Credential, timeout: Duration) -> Self {
        Self { settings, credential, timeout, cached: None }
    }

    pub async fn view(&mut self, wants_drivers: bool, wants_devices: bool) -> KubeletView {
        if let Some((asked, view)) = &self.cached
            && asked.elapsed() < CACHE_TIME
            && (view.drivers.is_some(), view.devices.is_some()) == (wants_drivers, wants_devices)
        {
            return view.clone();
        }
        let (drivers, devices) = tokio::join!(
            async { if wants_drivers { Some(self.drivers().await) } else { None } },
            async { if wants_devices { Some(self.devices().await) } else { None } },
        );
        self.cached.insert((Instant::now(), KubeletView { drivers, devices })).1.clone()
    }

    /// This polls, because the kubelet's credential may get its CSINode but not watch it.
    async fn drivers(&self) -> Result<Option<HashSet<String>>, QueryError> {
        let name = self.settings.node.resolve().map_err(|error| {
            let message = format!("The node's name is unknown ({error}), so {EFFECT}.");
            let remedy = "Set RELIGHT_NODE_NAME in relight.env.";
            Problem::error(CommonCode::NodeNotFound, "node", message, remedy)
        })?;
        let get = async {
            let client = self.credential.client().await?;
            match api::request(Api::<CSINode>::all(client.clone()).get(&name)).await {
                // If there is such a Node, the name is right and the CSINode has been deleted.
                Err(error) if error.code() == Some(404) => {
                    api::request(Api::<Node>::all(client).get_metadata(&name)).await.map(|_| None)
                }
                answer => Ok(Some(answer?.spec.drivers.into_iter().map(|it| it.name).collect())),
            }
        };
        // A slow API server does not count as down, because the kubelet waits longer than we do.
        let too_slow =
            |_| api::Error::Unreachable(format!("no answer in {:?}", self.timeout)).problem(EFFECT);
        tokio::time::timeout(self.timeout, get).await.map_err(too_slow)?.map_err(|error| {
            if error.code() == Some(404) {
                let mut problem = api::node_not_found(&name);
                problem.remedy += " If the Node was deleted, restart the kubelet.";
                return problem.into();
            }
            // A refusal counts as down: an API server that is starting refuses the kubelet too.
            QueryError { is_api_down: error.is_transient(), ..error.problem(EFFECT).into() }
        })
    }

    async fn devices(&self) -> Result<HashSet<String>, QueryError> {
        let kubelet = &self.settings.kubelet;
        let mut client =
            PodResourcesListerClient::new(grpc::channel(&kubelet.pod_resources_socket()));
        let call = client.get_allocatable_resources(AllocatableResourcesRequest {});
        let answer = grpc::within(self.timeout, call).await.map_err(|error| {
            Problem::kubelet_unreachable(kubelet.root().display(), format!("{error:#}"))
        })?;
        let healthy = answer.devices.into_iter().filter(|group| !group.device_ids.is_empty());
        Ok(healthy.map(|group| group.resource_name).collect())
    }
}
