//! Which pods exist, according to the container runtime and the API server.

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use common::api::Credential;
use common::problem::Problem;

use crate::cli::Settings;
use crate::code::Code;
use crate::decide::pods::{self, FolderState};
use crate::look::cluster::{self, Cluster};
use crate::look::runtime::{self, Runtime, Sandboxes};
use crate::scope::Scope;

/// This is short because the boot waits for it.
const BOOT_RUNTIME_TIMEOUT: Duration = Duration::from_secs(1);
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct KnownPods {
    pub runtime: Runtime,
    runtime_is_the_kubelets: bool,
    cluster: Option<Cluster>,
    /// Why the runtime or the API server cannot be relied on, if a pod folder needs its answer.
    pub failure: Option<Problem>,
}

impl KnownPods {
    /// `folders` are the names in `pods/`, or `None` if that could not be listed.
    pub async fn ask(
        settings: &Settings,
        credential: &Credential,
        node: &str,
        scope: Scope,
        folders: Option<&[OsString]>,
    ) -> Self {
        let endpoints = settings.runtime.candidates();
        let timeout = if scope == Scope::Boot { BOOT_RUNTIME_TIMEOUT } else { RUNTIME_TIMEOUT };
        let runtime = runtime::ask(&endpoints, timeout).await;
        let mut known =
            Self { runtime, runtime_is_the_kubelets: false, cluster: None, failure: None };
        let sockets: Vec<_> = endpoints.iter().map(|path| path.display().to_string()).collect();
        let sockets = sockets.join(", ");
        let sandboxes = match &known.runtime {
            _ if scope == Scope::Boot => return known,
            Runtime::Answered(sandboxes) => Ok(sandboxes),
            Runtime::Unreachable(why) => Err(why.clone()),
            Runtime::Absent => Err(format!("nothing listens at {sockets}")),
        };

        let uids = folders.unwrap_or_default();
        let listed = sandboxes.as_ref().ok().copied();
        let needs_answers = uids.iter().any(|uid| match scope {
            Scope::Routine => pods::folder_state(uid, listed, None) == FolderState::Unknown,
            _ => !pods::may_be_static(&uid.to_string_lossy()),
        });
        let wants_names = scope == Scope::Status && !uids.is_empty();
        if (needs_answers && sandboxes.is_ok()) || wants_names {
            match cluster::ask(credential, node).await {
                Ok(cluster) => known.cluster = Some(cluster),
                Err(problem) => known.failure = Some(problem),
            }
        }
        match sandboxes {
            Ok(sandboxes) if pods::is_the_kubelets(sandboxes, known.cluster.as_ref(), folders) => {
                known.runtime_is_the_kubelets = true;
            }
            Ok(_) => known.failure = known.failure.or_else(|| Some(wrong_runtime(&sockets))),
            Err(why) => known.failure = Some(Problem::runtime_unreachable(sockets, why)),
        }
        known.failure = known.failure.filter(|_| needs_answers).map(Problem::expected_at_boot);
        known
    }

    /// The sandboxes, if the kubelet's own runtime has listed them.
    pub fn sandboxes(&self) -> Option<&Sandboxes> {
        match &self.runtime {
            Runtime::Answered(sandboxes) if self.runtime_is_the_kubelets => Some(sandboxes),
            _ => None,
        }
    }

    pub fn folder_state(&self, uid: &OsStr) -> FolderState {
        pods::folder_state(uid, self.sandboxes(), self.cluster.as_ref())
    }

    pub fn is_deletion_overdue(&self, uid: &OsStr) -> bool {
        let listed = self.cluster.as_ref().and_then(|cluster| cluster.pods.get(uid.to_str()?));
        listed.is_some_and(|pod| pod.is_deletion_overdue)
    }

    pub fn volumes_in_use(&self) -> &[String] {
        self.cluster.as_ref().map_or(&[], |cluster| &cluster.volumes_in_use)
    }

    /// The pod's `NAMESPACE/NAME`.
    pub fn name(&self, uid: &str) -> Option<String> {
        let listed = self.cluster.as_ref().and_then(|cluster| cluster.pods.get(uid));
        listed.map(|pod| &pod.name).or_else(|| self.sandboxes()?.pods.get(uid)).cloned()
    }
}

fn wrong_runtime(sockets: &str) -> Problem {
    Problem::error(
        Code::WrongRuntime,
        sockets,
        "The runtime knows none of the node's pods, so no orphaned pod folder is removed.",
        "Set RELIGHT_RUNTIME_ENDPOINT in relight.env to the socket that the kubelet uses.",
    )
}
