//! What is asked of a runtime and an API server, both the test's own.

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clap::Parser;
use proto::cri::runtime_service_server::{RuntimeService, RuntimeServiceServer};
use proto::cri::*;
use serde_json::json;
use tonic::service::Routes;
use tonic::{Request, Response, Result, Status};

use super::sandbox;
use crate::cli::Cli;
use crate::decide::{self, Clock};
use crate::ledger::{Ledger, Phase};
use crate::look::obstacles::Obstacles;
use crate::look::pod::{Pod, Shutdown};
use crate::look::runtime::Sandboxes;
use crate::pass::{Memory, Recovery};
use crate::rules::Rules;
use crate::testing::{ApiServer, pod};

/// It ignores filters, and notes each call that changes anything.
#[derive(Default)]
struct Runtime {
    /// What a container should get to stop in, in seconds.
    grace: i64,
    containers: Mutex<Vec<Container>>,
    calls: Mutex<Vec<String>>,
}

impl Runtime {
    fn note<T: Default>(&self, call: String) -> Result<Response<T>> {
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
        let items =
            [("live", "ours"), ("collected", "ours"), ("namesake", "other")].map(|(id, uid)| {
                let metadata = PodSandboxMetadata { uid: uid.into(), ..Default::default() };
                PodSandbox { id: id.into(), metadata: Some(metadata), ..Default::default() }
            });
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
        self.note(format!("run {} in {container_id}", cmd.join(" ")))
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
        self.note(format!("stop {container_id}"))
    }

    async fn stop_pod_sandbox(
        &self,
        call: Request<StopPodSandboxRequest>,
    ) -> Result<Response<StopPodSandboxResponse>> {
        self.note(format!("stop sandbox {}", call.get_ref().pod_sandbox_id))
    }

    async fn remove_pod_sandbox(
        &self,
        call: Request<RemovePodSandboxRequest>,
    ) -> Result<Response<RemovePodSandboxResponse>> {
        self.note(format!("remove sandbox {}", call.get_ref().pod_sandbox_id))
    }
}

fn container(name: &str, sandbox: &str, state: ContainerState) -> Container {
    Container {
        id: name.into(),
        pod_sandbox_id: sandbox.into(),
        metadata: Some(ContainerMetadata { name: name.into() }),
        state: state.into(),
        ..Container::default()
    }
}

async fn serve(path: PathBuf, routes: Routes) -> PathBuf {
    let listener = UnixListener::bind(&path).unwrap();
    listener.set_nonblocking(true).unwrap();
    tokio::spawn(common::grpc::answer(common::legacy::reporter().clone(), listener, routes));
    path
}

#[tokio::test]
async fn only_the_pods_own_sandboxes_go_and_only_after_each_container_has_stopped_gracefully() {
    let mut db = container("db", "live", ContainerState::ContainerRunning);
    let hook = r#"{"exec":{"command":["pg_ctl","stop"]}}"#;
    db.annotations.insert("io.kubernetes.container.preStopHandler".into(), hook.into());
    let containers = vec![
        container("proxy", "live", ContainerState::ContainerRunning),
        db,
        // The kubelet starts this one while the sidecar stops.
        container("db-again", "live", ContainerState::ContainerCreated),
        container("bystander", "namesake", ContainerState::ContainerRunning),
    ];
    let runtime =
        Arc::new(Runtime { grace: 600, containers: containers.into(), ..Runtime::default() });
    let folder = tempfile::tempdir().unwrap();
    let cri = Routes::new(RuntimeServiceServer::from_arc(runtime.clone()));
    let endpoints = [
        folder.path().join("absent.sock"),
        serve(folder.path().join("no-cri.sock"), Routes::default()).await,
        serve(folder.path().join("cri.sock"), cri).await,
    ];

    assert!(Sandboxes::of("ours", &endpoints[..2]).await.is_err(), "unknown is not absent");
    let sandboxes = Sandboxes::of("ours", &endpoints).await.unwrap();
    let shutdown = Shutdown { grace: Duration::from_secs(600), sidecars: vec!["proxy".into()] };
    let removed = sandbox::remove(sandboxes, shutdown).await.unwrap();

    assert_eq!(Vec::from_iter(removed), ["db", "db-again", "proxy"]);
    let expected = [
        "run pg_ctl stop in db",
        "stop db",
        "stop proxy",
        "stop db-again",
        "stop sandbox live",
        "stop sandbox collected",
        "remove sandbox live",
        "remove sandbox collected",
    ];
    assert_eq!(*runtime.calls.lock().unwrap(), expected);
}

#[tokio::test]
async fn a_container_that_starts_again_while_another_uses_up_the_grace_period_is_still_signalled() {
    let containers = vec![
        container("proxy", "live", ContainerState::ContainerRunning),
        container("db-again", "live", ContainerState::ContainerCreated),
    ];
    let runtime =
        Arc::new(Runtime { grace: 2, containers: containers.into(), ..Runtime::default() });
    let folder = tempfile::tempdir().unwrap();
    let cri = Routes::new(RuntimeServiceServer::from_arc(runtime.clone()));
    let endpoint = serve(folder.path().join("cri.sock"), cri).await;

    let shutdown = Shutdown { grace: Duration::ZERO, sidecars: vec![] };
    sandbox::remove(Sandboxes { endpoint, ids: vec!["live".into()] }, shutdown).await.unwrap();

    let expected = ["stop proxy", "stop db-again", "stop sandbox live", "remove sandbox live"];
    assert_eq!(*runtime.calls.lock().unwrap(), expected);
}

#[tokio::test]
async fn a_ready_pod_is_evicted_and_another_is_deleted_only_if_it_has_not_changed() {
    let server = ApiServer::with(vec![]);
    let unready = pod("a", &[("/status/conditions", json!([]))]);
    assert!(super::delete(&server.credential, &unready).await.is_err());
    let (line, body) = server.requests.recv().unwrap();
    assert!(line.starts_with("DELETE /api/v1/namespaces/openstack/pods/a"), "{line}");
    assert_eq!(body, json!({"preconditions": {"uid": "a", "resourceVersion": "7"}}));

    assert!(super::delete(&server.credential, &pod("a", &[])).await.is_err());
    let (line, body) = server.requests.recv().unwrap();
    assert!(line.contains("/pods/a/eviction") && !line.contains("dryRun"), "{line}");
    assert_eq!(body["deleteOptions"], json!({"preconditions": {"uid": "a"}}));

    assert!(super::try_eviction(&server.credential, &pod("a", &[])).await.is_err());
    let (line, body) = server.requests.recv().unwrap();
    assert!(line.contains("/pods/a/eviction") && line.contains("dryRun=All"), "{line}");
    assert_eq!(body["deleteOptions"]["dryRun"], json!(["All"]));
}

struct Node {
    kubelet_runs: bool,
    /// The status code of an eviction.
    eviction: u16,
    dry_run: bool,
}

/// Nothing on it holds a restart back.
const WILLING: Node = Node { kubelet_runs: true, eviction: 201, dry_run: false };

impl Node {
    /// Whether a boot pass asks for the pod's deletion or stops its sandbox.
    async fn touches(self, pod: &Pod) -> bool {
        let server = ApiServer::with(vec![
            ("/api/v1/nodes/n", json!({"status": {"nodeInfo": {"bootID": "b"}}})),
            ("/api/v1/namespaces/openstack/pods/ours/eviction", json!({"code": self.eviction})),
        ]);
        let (root, runtime) = (server.folder.path(), Arc::new(Runtime::default()));
        let cri = Routes::new(RuntimeServiceServer::from_arc(runtime.clone()));
        serve(root.join("runtime-endpoint"), cri).await;
        let flags = ["kubelet-root", "run-dir", "runtime-endpoint"]
            .map(|flag| format!("--{flag}={}/{flag}", root.display()));
        let settings =
            Cli::parse_from(["pod-recovery", "run", &flags[0], &flags[1], &flags[2]]).settings;
        let kubelet = settings.kubelet.pod_resources_socket();
        for folder in [&settings.run_dir, kubelet.parent().unwrap()] {
            std::fs::create_dir_all(folder).unwrap();
        }
        let _kubelet = self.kubelet_runs.then(|| UnixListener::bind(kubelet).unwrap());
        let mut recovery = Recovery {
            settings: &settings,
            rules: &Rules::parse(&[], &[], settings.grace).unwrap(),
            node: "n",
            credential: &server.credential,
            obstacles: Obstacles::new(&server.credential, &settings.kubelet, "n", "b"),
            dry_run: self.dry_run,
            ledger: Ledger::default(),
            memory: Memory::default(),
        };
        decide::begin_pass(&mut recovery.ledger, &[pod], [].into(), Duration::ZERO);
        let clock = Clock { now: Duration::ZERO, watched: Duration::MAX };
        recovery.step(&[pod], clock).await.unwrap();
        while recovery.ledger.in_place.values().any(|it| it.phase == Phase::Stopping) {
            tokio::time::sleep(Duration::from_millis(10)).await;
            recovery.step(&[pod], clock).await.unwrap();
        }
        let is_deleted = server.requests.try_iter().any(|(line, _)| line.starts_with("DELETE"));
        is_deleted || !runtime.calls.lock().unwrap().is_empty()
    }
}

#[tokio::test]
async fn a_stopped_kubelet_a_disruption_budget_and_a_dry_run_each_keep_a_pod_as_it_is() {
    let ready = pod("ours", &[]);
    assert!(WILLING.touches(&ready).await);
    assert!(!Node { kubelet_runs: false, ..WILLING }.touches(&ready).await);
    assert!(!Node { eviction: 429, ..WILLING }.touches(&ready).await);
    assert!(!Node { dry_run: true, ..WILLING }.touches(&ready).await);

    let rejected = pod("ours", &[("/status", json!({"phase": "Failed", "reason": "NodePorts"}))]);
    assert!(WILLING.touches(&rejected).await);
    assert!(!Node { dry_run: true, ..WILLING }.touches(&rejected).await);
}
