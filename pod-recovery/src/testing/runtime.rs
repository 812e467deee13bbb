//! A container runtime for unit tests.

use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use common::report::Reporter;
use proto::cri::runtime_service_server::{RuntimeService, RuntimeServiceServer};
use proto::cri::*;
use tonic::service::Routes;
use tonic::{Request, Response, Result, Status};

/// It ignores filters, and records each call that changes anything.
pub struct Runtime {
    pub socket: PathBuf,
    /// The time that a container should be given to stop, in seconds.
    grace: i64,
    containers: Mutex<Vec<Container>>,
    pub calls: Mutex<Vec<String>>,
}

impl Runtime {
    pub fn serve(folder: &Path, grace: i64, containers: Vec<Container>) -> Arc<Self> {
        let (socket, containers) = (folder.join("cri.sock"), containers.into());
        let runtime = Arc::new(Self { socket, grace, containers, calls: Mutex::default() });
        serve(runtime.socket.clone(), Routes::new(RuntimeServiceServer::from_arc(runtime.clone())));
        runtime
    }

    fn record<T: Default>(&self, call: String) -> Result<Response<T>> {
        let is_gone = call.ends_with("collected");
        self.calls.lock().unwrap().push(call);
        if is_gone { Err(Status::not_found("")) } else { Ok(T::default().into()) }
    }
}

#[tonic::async_trait]
impl RuntimeService for Runtime {
    async fn version(&self, _: Request<VersionRequest>) -> Result<Response<VersionResponse>> {
        Err(Status::unimplemented("a restart does not ask"))
    }

    async fn list_pod_sandbox(
        &self,
        _: Request<ListPodSandboxRequest>,
    ) -> Result<Response<ListPodSandboxResponse>> {
        let items = [("live", "ours", 1), ("collected", "ours", 0), ("namesake", "other", 0)].map(
            |(id, uid, attempt)| {
                let metadata =
                    PodSandboxMetadata { uid: uid.into(), attempt, ..Default::default() };
                PodSandbox { id: id.into(), metadata: Some(metadata), ..Default::default() }
            },
        );
        Ok(ListPodSandboxResponse { items: items.into() }.into())
    }

    async fn list_containers(
        &self,
        _: Request<ListContainersRequest>,
    ) -> Result<Response<ListContainersResponse>> {
        Ok(ListContainersResponse { containers: self.containers.lock().unwrap().clone() }.into())
    }

    async fn exec_sync(
        &self,
        call: Request<ExecSyncRequest>,
    ) -> Result<Response<ExecSyncResponse>> {
        let ExecSyncRequest { container_id, cmd, .. } = call.into_inner();
        self.record(format!("run {} in {container_id}", cmd.join(" ")))
    }

    async fn stop_container(
        &self,
        call: Request<StopContainerRequest>,
    ) -> Result<Response<StopContainerResponse>> {
        let StopContainerRequest { container_id, timeout } = call.into_inner();
        assert!((self.grace - 100..=self.grace).contains(&timeout), "it got {timeout} s");
        for container in self.containers.lock().unwrap().iter_mut() {
            if container.id == container_id {
                container.set_state(ContainerState::ContainerExited);
            } else if container.id == "db-again" && container_id == "proxy" {
                container.set_state(ContainerState::ContainerRunning);
            }
        }
        self.record(format!("stop {container_id}"))
    }

    async fn stop_pod_sandbox(
        &self,
        call: Request<StopPodSandboxRequest>,
    ) -> Result<Response<StopPodSandboxResponse>> {
        self.record(format!("stop sandbox {}", call.get_ref().pod_sandbox_id))
    }

    async fn remove_pod_sandbox(
        &self,
        call: Request<RemovePodSandboxRequest>,
    ) -> Result<Response<RemovePodSandboxResponse>> {
        self.record(format!("remove sandbox {}", call.get_ref().pod_sandbox_id))
    }
}

pub fn container(name: &str, sandbox: &str, state: ContainerState) -> Container {
    Container {
        id: name.into(),
        pod_sandbox_id: sandbox.into(),
        metadata: Some(ContainerMetadata { name: name.into(), attempt: 0 }),
        state: state.into(),
        ..Container::default()
    }
}

pub fn serve(path: PathBuf, routes: Routes) -> PathBuf {
    let listener = UnixListener::bind(&path).unwrap();
    listener.set_nonblocking(true).unwrap();
    tokio::spawn(common::grpc::answer(Reporter::default(), listener, routes));
    path
}
