//! Tests of a node with two runtimes.

use std::os::unix::net::UnixListener;

use common::report::Reporter;
use proto::cri::runtime_service_server::{RuntimeService, RuntimeServiceServer};
use proto::cri::*;
use tonic::service::Routes;
use tonic::{Request, Response, Result, Status};

use super::*;

/// A runtime with one running sandbox for each of these UIDs. With `None`, listing them fails.
struct FakeRuntime(Option<&'static [&'static str]>);

macro_rules! fake_runtime {
    ($($unused:ident($request:ty) -> $response:ty;)*) => {
        #[tonic::async_trait]
        impl RuntimeService for FakeRuntime {
            async fn version(&self, _: Request<VersionRequest>) -> Result<Response<VersionResponse>> {
                Ok(VersionResponse::default().into())
            }

            async fn list_pod_sandbox(
                &self,
                _: Request<ListPodSandboxRequest>,
            ) -> Result<Response<ListPodSandboxResponse>> {
                let uids = self.0.ok_or(Status::unavailable("it is starting"))?;
                Ok(ListPodSandboxResponse { items: uids.iter().map(sandbox).collect() }.into())
            }

            $(async fn $unused(&self, _: Request<$request>) -> Result<Response<$response>> {
                panic!("the reaper called {}", stringify!($unused))
            })*
        }
    };
}

fake_runtime! {
    stop_pod_sandbox(StopPodSandboxRequest) -> StopPodSandboxResponse;
    remove_pod_sandbox(RemovePodSandboxRequest) -> RemovePodSandboxResponse;
    list_containers(ListContainersRequest) -> ListContainersResponse;
    stop_container(StopContainerRequest) -> StopContainerResponse;
    exec_sync(ExecSyncRequest) -> ExecSyncResponse;
}

fn sandbox(uid: &&str) -> PodSandbox {
    let metadata = Some(PodSandboxMetadata { uid: uid.to_string(), ..Default::default() });
    PodSandbox { id: uid.to_string(), metadata, ..Default::default() }
}

fn cri(uids: Option<&'static [&'static str]>) -> Routes {
    Routes::new(RuntimeServiceServer::new(FakeRuntime(uids)))
}

/// How many pods `ask` finds on these servers, or `None` if it calls the runtime unreachable.
async fn pods_on(servers: [Routes; 2]) -> Option<usize> {
    let folder = tempfile::tempdir().unwrap();
    let endpoints = ["first", "second", "absent"].map(|name| folder.path().join(name));
    for (endpoint, routes) in endpoints.iter().zip(servers) {
        let listener = UnixListener::bind(endpoint).unwrap();
        listener.set_nonblocking(true).unwrap();
        tokio::spawn(grpc::answer(Reporter::default(), listener, routes));
    }
    match ask(&endpoints, Duration::from_secs(60)).await {
        Runtime::Answered(sandboxes) => {
            assert_eq!([sandboxes.running, sandboxes.ids.len()], [sandboxes.pods.len(); 2]);
            Some(sandboxes.pods.len())
        }
        Runtime::Unreachable(_) => None,
        Runtime::Absent => panic!("two sockets are served"),
    }
}

#[tokio::test]
async fn the_pods_of_every_runtime_count_and_none_may_fail_to_answer() {
    assert_eq!(pods_on([cri(Some(&[])), cri(Some(&["a"]))]).await, Some(1));
    assert_eq!(pods_on([cri(Some(&["a"])), cri(Some(&["b"]))]).await, Some(2));
    assert_eq!(pods_on([cri(Some(&["a"])), cri(None)]).await, None);
}

#[tokio::test]
async fn a_socket_without_cri_is_skipped_only_beside_one_that_has_it() {
    assert_eq!(pods_on([Routes::default(), cri(Some(&["a"]))]).await, Some(1));
    assert_eq!(pods_on([Routes::default(), Routes::default()]).await, None);
}
