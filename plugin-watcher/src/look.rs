//! What each socket's plugin says of itself, and what the kubelet really has.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use common::api::{self, Credential};
use common::grpc;
use common::grpc::socket;
use common::kubelet::Kubelet;
use common::kubelet::plugin_info::{self, Info, Silence};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::CSINode;
use kube::Api;
use proto::pod_resources::AllocatableResourcesRequest;
use proto::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use tokio::time::Instant;

use crate::cli::Settings;
use crate::walk::{Found, Identity};

/// Enough for many hung plugins to wait side by side, and far below the limit on descriptors.
const ASKED_AT_ONCE: usize = 128;
const ASK_AGAIN: Duration = Duration::from_secs(20);
/// The old folder has all sorts of sockets, and those that are no plugin's should be left in peace.
const ASK_AGAIN_IN_OLD_FOLDER: Duration = Duration::from_secs(60 * 60);
/// A storm of events in the folders must not become one of requests.
const ACCOUNT_LIFE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Sight {
    /// Tells this kubelet from the next. `None` if none runs.
    pub kubelet: Option<Identity>,
    pub sockets: Vec<Socket>,
    pub account: Account,
}

#[derive(Clone, Debug, Default)]
pub struct Socket {
    pub found: Found,
    /// `None` if it was not asked.
    pub info: Option<Result<Info, Silence>>,
    pub endpoint_served: bool,
}

/// What the kubelet has. `None` where nobody asked.
#[derive(Clone, Debug, Default)]
pub struct Account {
    /// The CSINode's drivers. The inner `None` means that the Node has no CSINode.
    pub drivers: Option<Result<Option<HashSet<String>>, Unknown>>,
    /// The resources with at least one healthy device.
    pub devices: Option<Result<HashSet<String>, Unknown>>,
}

#[derive(Clone, Debug)]
pub struct Unknown {
    pub why: String,
    /// There was no API server to talk to, and so none for the kubelet either.
    pub api_down: bool,
}

/// The kubelet makes its sockets anew at each start.
pub fn kubelet_identity(kubelet: &Kubelet) -> std::io::Result<Option<Identity>> {
    let identity =
        || kubelet.pod_resources_socket().metadata().map(Identity::from).unwrap_or_default();
    Ok(kubelet.is_running()?.then(identity))
}

/// Each with the time at which a plugin that did not answer may be asked again.
type Answers = HashMap<(PathBuf, Identity), (Instant, Result<Info, Silence>)>;

/// Remembers answers, so that a healthy plugin is asked once.
pub struct Observer<'a> {
    settings: &'a Settings,
    credential: Credential,
    /// For the kubelet and the API server.
    patience: Duration,
    answers: Answers,
    account: Option<(Instant, Account)>,
}

impl<'a> Observer<'a> {
    pub fn new(settings: &'a Settings, patience: Duration) -> Self {
        Self {
            patience,
            settings,
            credential: Credential::new(common::legacy::reporter(), &settings.api.kubeconfig),
            answers: HashMap::new(),
            account: None,
        }
    }

    pub async fn look(&mut self, found: Vec<Found>, kubelet: Option<Identity>) -> Sight {
        let present: HashSet<_> = found.iter().map(key).collect();
        self.answers.retain(|key, (again, answer)| {
            // A refusal can end while the socket stays.
            present.contains(key)
                && !matches!(answer, Ok(Info { refusal: Some(_), .. }))
                && (!matches!(answer, Err(Silence::NoAnswer(_))) || Instant::now() < *again)
        });
        let (deprecated, current): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|found| found.deprecated);
        let mut sockets = ask(&mut self.answers, current, ASK_AGAIN).await;

        // Most sockets in the old folder are the endpoints of plugins in the new, and are left in peace.
        let endpoints = sockets
            .iter()
            .filter_map(|socket| socket.info.as_ref()?.as_ref().ok()?.endpoint.canonicalize().ok());
        let endpoints: HashSet<_> = endpoints.collect();
        let others = deprecated
            .into_iter()
            .filter(|found| found.alive && !endpoints.contains(&found.path))
            .collect();
        let may_be = |kind: &str| {
            let is = |socket: &Socket| match &socket.info {
                Some(Ok(info)) => info.kind == kind,
                // It may turn out to be a driver, and then it matters whether the API server was up now.
                Some(Err(Silence::NoAnswer(_))) => kind == "CSIPlugin",
                _ => false,
            };
            kubelet.is_some() && sockets.iter().any(is)
        };
        let mut answers = std::mem::take(&mut self.answers);
        let (account, others) = tokio::join!(
            self.account(may_be("CSIPlugin"), may_be("DevicePlugin")),
            ask(&mut answers, others, ASK_AGAIN_IN_OLD_FOLDER),
        );
        self.answers = answers;
        sockets.extend(others.into_iter().filter(|socket| matches!(socket.info, Some(Ok(_)))));
        Sight { kubelet, sockets, account }
    }

    async fn account(&mut self, drivers: bool, devices: bool) -> Account {
        let suits = |account: &Account| {
            account.drivers.is_some() == drivers && account.devices.is_some() == devices
        };
        if let Some((_, account)) = self
            .account
            .as_ref()
            .filter(|(taken, account)| taken.elapsed() < ACCOUNT_LIFE && suits(account))
        {
            return account.clone();
        }
        let (drivers, devices) = tokio::join!(
            async { if drivers { Some(self.drivers().await) } else { None } },
            async { if devices { Some(self.devices().await) } else { None } },
        );
        self.account.insert((Instant::now(), Account { drivers, devices })).1.clone()
    }

    /// The kubelet's credential may get its CSINode, and not watch it.
    async fn drivers(&self) -> Result<Option<HashSet<String>>, Unknown> {
        let unknown =
            |why, api_down| Unknown { why: format!("cannot read the CSINode: {why}"), api_down };
        let name =
            self.settings.node.resolve().map_err(|error| unknown(error.to_string(), false))?;
        let get = async {
            let client = self.credential.client().await?;
            match api::request(Api::<CSINode>::all(client.clone()).get(&name)).await {
                // If there is such a Node, the name is right and the CSINode has been deleted.
                Err(error) if error.code() == Some(404) => {
                    api::request(Api::<Node>::all(client).get_metadata(&name)).await.map(|_| None)
                }
                answer => answer.map(Some),
            }
        };
        match tokio::time::timeout(self.patience, get).await {
            Ok(Ok(node)) => {
                Ok(node
                    .map(|node| node.spec.drivers.into_iter().map(|driver| driver.name).collect()))
            }
            Ok(Err(error)) => Err(match error.code() {
                // One that is starting refuses everybody for a moment, the kubelet included.
                Some(401 | 403) => {
                    unknown(format!("{error}; check --node-name and --kubeconfig"), true)
                }
                Some(404) => unknown(
                    format!(
                        "there is no Node {name}; if it was deleted, restart the kubelet, and otherwise check --node-name"
                    ),
                    false,
                ),
                Some(_) => unknown(error.to_string(), true),
                None => unknown(error.to_string(), matches!(error, api::Error::Unreachable(_))),
            }),
            // Slow is not down: the kubelet waits longer than we do.
            Err(_) => Err(unknown(format!("no answer in {:?}", self.patience), false)),
        }
    }

    async fn devices(&self) -> Result<HashSet<String>, Unknown> {
        let mut kubelet = PodResourcesListerClient::new(grpc::channel(
            &self.settings.kubelet.pod_resources_socket(),
        ));
        let answer = grpc::within(
            self.patience,
            kubelet.get_allocatable_resources(AllocatableResourcesRequest {}),
        )
        .await;
        let answer = answer.map_err(|error| Unknown {
            why: format!("cannot ask the kubelet for its devices: {error:#}"),
            api_down: false,
        })?;
        Ok(answer
            .devices
            .into_iter()
            .filter(|group| !group.device_ids.is_empty())
            .map(|group| group.resource_name)
            .collect())
    }
}

async fn ask(answers: &mut Answers, found: Vec<Found>, again: Duration) -> Vec<Socket> {
    let new: Vec<_> = found
        .iter()
        .filter(|found| found.alive)
        .map(key)
        .filter(|key| !answers.contains_key(key))
        .collect();
    let asking = futures::stream::iter(new).map(async |key| {
        let answer = plugin_info::ask(&key.0).await;
        (key, (Instant::now() + again, answer))
    });
    answers.extend(asking.buffer_unordered(ASKED_AT_ONCE).collect::<Vec<_>>().await);

    let socket = |found: Found| {
        let info = answers.get(&key(&found)).map(|(_, answer)| answer.clone());
        let endpoint_served =
            matches!(&info, Some(Ok(info)) if socket::is_served(&info.endpoint).unwrap_or(false));
        Socket { found, info, endpoint_served }
    };
    found.into_iter().map(socket).collect()
}

fn key(found: &Found) -> (PathBuf, Identity) {
    (found.path.clone(), found.identity)
}
