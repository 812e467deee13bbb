//! The first witness: the container runtime, and whether anything runs.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use common::disk::{durable, mountinfo};
use common::grpc::socket;
use common::time::Boot;
use common::{grpc, text};
use proto::cri::runtime_service_client::RuntimeServiceClient;
use proto::cri::{ListPodSandboxRequest, PodSandboxState, VersionRequest};

use crate::cli::Settings;

#[derive(Debug)]
pub enum Runtime {
    /// Nothing serves its socket.
    Absent,
    /// It gave no answer, for this reason.
    Silent(String),
    Answered(Sandboxes),
}

/// Every sandbox, in any state.
#[derive(Debug, Default)]
pub struct Sandboxes {
    pub ids: HashSet<String>,
    /// `NAMESPACE/NAME` by UID.
    pub pods: HashMap<String, String>,
    pub running: usize,
    /// A file that last changed before this is older than the runtime's process.
    pub started: Option<SystemTime>,
    /// How long that process has run. Zero if that is unknown.
    pub uptime: Duration,
    pub is_cri_o: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Activity {
    /// No runtime, no kubelet and no pod: a boot.
    Off,
    /// Only the runtime runs. A kubelet may be starting, or crashing.
    Idle,
    /// The kubelet or a pod runs, or that could not be ruled out. The text says which.
    Busy(String),
}

pub async fn ask(settings: &Settings, patience: Duration) -> Runtime {
    for endpoint in settings.runtime.candidates() {
        let answer = match socket::is_served(&endpoint) {
            Ok(false) => continue,
            Ok(true) => list(&endpoint, patience).await,
            Err(error) => Err(error.into()),
        };
        return answer.map_or_else(
            |error| Runtime::Silent(format!("{}: {error:#}", endpoint.display())),
            Runtime::Answered,
        );
    }
    Runtime::Absent
}

async fn list(endpoint: &Path, patience: Duration) -> anyhow::Result<Sandboxes> {
    // Asked first: if the runtime restarts in between, the earlier start is the careful one.
    let uptime = uptime(endpoint).await;
    let started = uptime.and_then(|uptime| started(endpoint, uptime));
    let mut runtime =
        RuntimeServiceClient::new(grpc::channel(endpoint)).max_decoding_message_size(64 << 20);
    let version = grpc::within(patience, runtime.version(VersionRequest {})).await?;
    let mut sandboxes = Sandboxes {
        started,
        uptime: uptime.unwrap_or_default(),
        is_cri_o: version.runtime_name == "cri-o",
        ..Sandboxes::default()
    };
    let call = runtime.list_pod_sandbox(ListPodSandboxRequest {});
    for sandbox in grpc::within(patience, call).await?.items {
        sandboxes.running += usize::from(sandbox.state() != PodSandboxState::SandboxNotready);
        sandboxes.ids.insert(sandbox.id);
        if let Some(pod) = sandbox.metadata {
            sandboxes.pods.insert(pod.uid, format!("{}/{}", pod.namespace, pod.name));
        }
    }
    Ok(sandboxes)
}

/// The earlier of two dates, as the clock may have been set since. Setting it forward moves the
/// process's start and not the socket's date; setting it back makes the process's the earlier.
fn started(endpoint: &Path, uptime: Duration) -> Option<SystemTime> {
    let socket = endpoint.metadata().ok()?;
    let bound =
        Duration::new(socket.ctime().try_into().ok()?, socket.ctime_nsec().try_into().ok()?);
    Some(SystemTime::now().checked_sub(uptime)?.min(SystemTime::UNIX_EPOCH.checked_add(bound)?))
}

/// How long the process that serves `endpoint` has run.
async fn uptime(endpoint: &Path) -> Option<Duration> {
    let pid = tokio::net::UnixStream::connect(endpoint).await.ok()?.peer_cred().ok()?.pid()?;
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // Field 22, in hundredths of a second since the boot. Field 2 may hold spaces.
    let ticks: u64 = stat.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
    Boot::now().ok()?.uptime.checked_sub(Duration::from_millis(ticks.checked_mul(10)?))
}

pub fn activity(settings: &Settings, runtime: &Runtime) -> Activity {
    let unknown = |why: String| Activity::Busy(format!("it is unknown whether pods run ({why})"));
    match (settings.kubelet.is_running(), runtime) {
        (Err(error), _) => unknown(error.to_string()),
        (Ok(true), _) => Activity::Busy("the kubelet runs".into()),
        (_, Runtime::Silent(why)) => unknown(why.clone()),
        (_, Runtime::Answered(Sandboxes { running: 0, .. })) => Activity::Idle,
        (_, Runtime::Answered(Sandboxes { running, .. })) => {
            Activity::Busy(format!("the runtime has {}", text::count(*running, "running pod")))
        }
        (_, Runtime::Absent) => match mount_of_a_pod(settings) {
            Ok(None) => Activity::Off,
            Ok(Some(point)) => {
                Activity::Busy(format!("pods may be running, as {} is mounted", point.display()))
            }
            Err(error) => unknown(error.to_string()),
        },
    }
}

/// Containers outlive a stopped runtime, and so do their mounts, of which a fresh boot has none.
fn mount_of_a_pod(settings: &Settings) -> std::io::Result<Option<PathBuf>> {
    let endpoints = settings.runtime.candidates();
    let folders: Vec<_> = endpoints
        .iter()
        .map(|endpoint| durable::parent(endpoint).to_owned())
        .filter(|folder| !matches!(folder.to_str(), Some("/" | "/run" | "/var/run")))
        .chain([settings.kubelet.pods()])
        .filter_map(|folder| folder.canonicalize().ok())
        .collect();
    let mut points = mountinfo::read()?.into_iter().map(|mount| mount.point);
    Ok(points
        .find(|point| folders.iter().any(|folder| point.starts_with(folder) && point != folder)))
}
