//! Asks the container runtime for its sandboxes, and finds out whether any pod may be running.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use common::disk::{durable, mountinfo};
use common::grpc::socket;
use common::time::Boot;
use common::{grpc, text};
use futures::future::join_all;
use proto::cri::runtime_service_client::RuntimeServiceClient;
use proto::cri::{ListPodSandboxRequest, PodSandboxState, VersionRequest};

use crate::cli::Settings;

#[derive(Debug)]
pub enum Runtime {
    /// Nothing serves its socket.
    Absent,
    /// It gave no answer, for this reason.
    Unreachable(String),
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
    /// No runtime, kubelet or pod runs, as at boot.
    Off,
    /// Only the runtime runs. A kubelet may be starting, or crashing.
    Idle,
    /// The kubelet or a pod runs, or that could not be ruled out. The text says which.
    Busy(String),
}

impl Activity {
    pub fn is_busy(&self) -> bool {
        matches!(self, Self::Busy(_))
    }
}

impl Sandboxes {
    /// Joins two runtimes' answers. For each field it takes the value that clears the least.
    fn merge(mut self, other: Self) -> Self {
        self.ids.extend(other.ids);
        self.pods.extend(other.pods);
        Self {
            running: self.running + other.running,
            started: self.started.min(other.started),
            uptime: self.uptime.min(other.uptime),
            is_cri_o: self.is_cri_o || other.is_cri_o,
            ..self
        }
    }
}

/// Asks every endpoint that is served. A node can have two runtimes, such as Docker's containerd
/// beside the kubelet's CRI-O, and a pod exists if either of them knows it.
pub async fn ask(endpoints: &[PathBuf], timeout: Duration) -> Runtime {
    let served = endpoints.iter().filter(|path| !matches!(socket::is_served(path), Ok(false)));
    let answers = join_all(served.map(async |path| (path.display(), list(path, timeout).await)));
    let (mut lists, mut without_cri) = (Vec::new(), None);
    for (endpoint, answer) in answers.await {
        match answer {
            Ok(Some(sandboxes)) => lists.push(sandboxes),
            Ok(None) => without_cri = Some(format!("{endpoint} has no CRI service")),
            Err(error) => return Runtime::Unreachable(format!("{endpoint}: {error:#}")),
        }
    }
    match lists.into_iter().reduce(Sandboxes::merge) {
        Some(sandboxes) => Runtime::Answered(sandboxes),
        None => without_cri.map_or(Runtime::Absent, Runtime::Unreachable),
    }
}

/// Returns `None` if the endpoint has no CRI service, as is usual for Docker's containerd.
async fn list(endpoint: &Path, timeout: Duration) -> anyhow::Result<Option<Sandboxes>> {
    // This comes first. If the runtime restarts in between, the earlier start is the safer one to use.
    let uptime = uptime(endpoint).await;
    let started = uptime.and_then(|uptime| start_time(endpoint, uptime));
    let mut runtime =
        RuntimeServiceClient::new(grpc::channel(endpoint)).max_decoding_message_size(64 << 20);
    let version = async {
        match runtime.version(VersionRequest {}).await {
            Err(status) if status.code() == tonic::Code::Unimplemented => Ok(None.into()),
            answer => answer.map(|response| response.map(Some)),
        }
    };
    let Some(version) = grpc::within(timeout, version).await? else { return Ok(None) };
    let mut sandboxes = Sandboxes {
        started,
        uptime: uptime.unwrap_or_default(),
        is_cri_o: version.runtime_name == "cri-o",
        ..Sandboxes::default()
    };
    let call = runtime.list_pod_sandbox(ListPodSandboxRequest {});
    for sandbox in grpc::within(timeout, call).await?.items {
        sandboxes.running += usize::from(sandbox.state() != PodSandboxState::SandboxNotready);
        sandboxes.ids.insert(sandbox.id);
        if let Some(pod) = sandbox.metadata {
            sandboxes.pods.insert(pod.uid, format!("{}/{}", pod.namespace, pod.name));
        }
    }
    Ok(Some(sandboxes))
}

/// When the runtime started: the earlier of its process's start and its socket's date.
///
/// The clock may have been set since. Setting it forward makes the process's start too late, and
/// setting it back does that to the socket's date.
fn start_time(endpoint: &Path, uptime: Duration) -> Option<SystemTime> {
    let socket = endpoint.metadata().ok()?;
    let bound =
        Duration::new(socket.ctime().try_into().ok()?, socket.ctime_nsec().try_into().ok()?);
    Some(SystemTime::now().checked_sub(uptime)?.min(SystemTime::UNIX_EPOCH.checked_add(bound)?))
}

/// How long the process that serves `endpoint` has run.
async fn uptime(endpoint: &Path) -> Option<Duration> {
    let pid = tokio::net::UnixStream::connect(endpoint).await.ok()?.peer_cred().ok()?.pid()?;
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The start time is field 22, in hundredths of a second since the boot. Field 2 may hold spaces.
    let ticks: u64 = stat.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
    Boot::now().ok()?.uptime.checked_sub(Duration::from_millis(ticks.checked_mul(10)?))
}

pub fn activity(settings: &Settings, runtime: &Runtime) -> Activity {
    let unknown = |why: String| Activity::Busy(format!("it is unknown whether pods run ({why})"));
    // Containers outlive a stopped runtime, and so do their mounts. A fresh boot has none.
    let unless_mounted = |folders: Vec<PathBuf>, activity| match mount_below(&folders) {
        Ok(None) => activity,
        Ok(Some(point)) => {
            Activity::Busy(format!("pods may be running, as {} is mounted", point.display()))
        }
        Err(error) => unknown(error.to_string()),
    };
    let pods = settings.kubelet.pods();
    match (settings.kubelet.is_running(), runtime) {
        (Err(error), _) => unknown(error.to_string()),
        (Ok(true), _) => Activity::Busy("the kubelet runs".into()),
        (_, Runtime::Unreachable(why)) => unknown(why.clone()),
        // This may be another tool's runtime, while the kubelet's is stopped.
        (_, Runtime::Answered(sandboxes)) if sandboxes.ids.is_empty() => {
            unless_mounted(vec![pods], Activity::Idle)
        }
        (_, Runtime::Answered(Sandboxes { running: 0, .. })) => Activity::Idle,
        (_, Runtime::Answered(Sandboxes { running, .. })) => {
            Activity::Busy(format!("the runtime has {}", text::count(*running, "running pod")))
        }
        (_, Runtime::Absent) => {
            let endpoints = settings.runtime.candidates();
            let state_folders = endpoints
                .iter()
                .map(|endpoint| durable::parent(endpoint).to_owned())
                .filter(|folder| !matches!(folder.to_str(), Some("/" | "/run" | "/var/run")));
            unless_mounted(state_folders.chain([pods]).collect(), Activity::Off)
        }
    }
}

/// Finds a mount point below one of `folders`.
fn mount_below(folders: &[PathBuf]) -> std::io::Result<Option<PathBuf>> {
    let folders: Vec<_> = folders.iter().filter_map(|folder| folder.canonicalize().ok()).collect();
    let mut points = mountinfo::read()?.into_iter().map(|mount| mount.point);
    Ok(points
        .find(|point| folders.iter().any(|folder| point.starts_with(folder) && point != folder)))
}

#[cfg(test)]
mod tests;
