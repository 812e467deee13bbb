//! Runs the executable on temporary folders, beside a runtime without a network or a kubelet that
//! refuses its state. The end-to-end tests do the same with the real ones.
#![cfg(test)]

use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::Command;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use common::report::Reporter;
use common::time::Boot;
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service, http};
use tonic::server::{Grpc, NamedService};
use tonic::service::Routes;
use tonic_prost::ProstCodec;

const CONFIG: &str = "{\"name\":\"pods\",\"plugins\":[{\"type\":\"bridge\"}]}\n";
const COPY: &str = "state/orphan-reaper.cni-config.json";
const CPU_STATE: &str = "kubelet/cpu_manager_state";
const STATE: &str = r#"{"policyName":"static","defaultCpuSet":"0-7","checksum":1}"#;

/// A runtime with no sandboxes.
#[derive(Clone, Copy)]
struct FakeRuntime {
    has_network: bool,
}

impl NamedService for FakeRuntime {
    const NAME: &str = "runtime.v1.RuntimeService";
}

impl Service<http::Request<Body>> for FakeRuntime {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        // prost sends bytes as field 1, which is where a StatusResponse has its RuntimeStatus.
        let mut answer = Vec::new();
        if request.uri().path().ends_with("/Status") {
            answer.extend(b"\x0a\x10\x0a\x0cNetworkReady\x10");
            answer.push(u8::from(self.has_network));
        }
        let method = tower::service_fn(move |_: tonic::Request<()>| {
            std::future::ready(Ok::<_, tonic::Status>(tonic::Response::new(answer.clone())))
        });
        let mut server = Grpc::new(ProstCodec::<Vec<u8>, ()>::default());
        Box::pin(async move { Ok(server.unary(method, request).await) })
    }
}

struct Node(TempDir);

impl Node {
    fn new() -> Self {
        let node = Self(TempDir::new().unwrap());
        fs::create_dir_all(node.path("kubelet/pods")).unwrap();
        node
    }

    fn with_runtime(has_network: bool) -> Self {
        let node = Self::new();
        let socket = UnixListener::bind(node.path("cri.sock")).unwrap();
        socket.set_nonblocking(true).unwrap();
        std::thread::spawn(move || {
            let routes = Routes::new(FakeRuntime { has_network });
            let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            tokio.block_on(common::grpc::answer(Reporter::default(), socket, routes))
        });
        node
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(path)
    }

    fn put(&self, path: &str, content: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
    }

    fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.path(path)).ok()
    }

    /// Runs the executable, checks its exit code, and returns all that it said.
    #[track_caller]
    fn reaper(&self, line: &str, code: i32) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_orphan-reaper"));
        command.args(line.split(' ')).args([
            "--kubelet-root=kubelet",
            "--cni-root=cni",
            "--cni-config=net.d",
            "--quarantine=quarantine",
            "--runtime-endpoint=cri.sock",
            "--kubeconfig=kubelet.conf",
            "--node-name=node",
        ]);
        command.current_dir(&self.0).env_clear().env("RELIGHT_CONFIG_DIR", self.0.path());
        command.env("PATH", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bin:/usr/bin:/bin"));
        let output = command.env("RELIGHT_STATE_DIR", self.path("state")).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(code), "{said}");
        said
    }

    /// The contents of the items in quarantine, sorted.
    fn quarantined(&self) -> Vec<String> {
        let list: Value = serde_json::from_str(&self.reaper("quarantine list -o json", 0)).unwrap();
        let items = list["items"].as_array().unwrap().iter();
        let mut contents: Vec<_> =
            items.map(|item| self.read(item["path"].as_str().unwrap()).unwrap()).collect();
        contents.sort();
        contents
    }

    /// Has the journal say that the kubelet has refused its CPU state, this long ago.
    fn log_refusal(&self, ago: Duration) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap() - ago;
        let error = r#"start cpu manager error: current set of available CPUs \"0-3\" doesn't match with CPUs in state \"0-7\""#;
        let line = format!("{:.6} node kubelet[7]: E1230 err=\"{error}\"\n", time.as_secs_f64());
        self.put("journal.txt", &line);
    }
}

#[test]
fn a_torn_configuration_is_restored_from_its_last_good_copy_rather_than_uncover_the_next() {
    let node = Node::with_runtime(false);
    node.put("net.d/10-pods.conflist", &CONFIG.replace("bridge", "older"));
    node.put("net.d/20-other.conflist", &CONFIG.replace("pods", "other"));
    node.reaper("run --once --dry-run", 0);
    assert_eq!(node.read(COPY), None);
    node.reaper("run --once", 0);
    node.put("net.d/10-pods.conflist", CONFIG);
    assert_eq!(node.reaper("run --once", 0), "");

    node.put("net.d/05-new.conf", "");
    node.put("net.d/10-pods.conflist", "{\"name\0\0");
    node.put("net.d/15-unread.conf", "");
    let path = node.path("net.d/10-pods.conflist");
    fs::set_permissions(&path, Permissions::from_mode(0o664)).unwrap();
    assert!(node.reaper("run --once --dry-run --grace 0s", 0).contains("would restore"));
    assert!(node.quarantined().is_empty());

    assert!(node.reaper("run --once --grace 0s", 0).contains("from its last good copy"));
    assert_eq!(node.read("net.d/10-pods.conflist").unwrap(), CONFIG);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o664);
    assert_eq!(node.quarantined(), ["", "{\"name\0\0"]);
    assert_eq!(fs::read_dir(node.path("net.d")).unwrap().count(), 3);
}

#[test]
fn a_copy_of_format_1_restores_its_file() {
    let node = Node::with_runtime(false);
    let folder = node.path("net.d").display().to_string();
    node.put(COPY, &include_str!("cni-config-format-1.json").replace("/etc/cni/net.d", &folder));
    node.put("net.d/10-pods.conflist", "");
    node.reaper("run --once", 0);
    assert_eq!(node.read("net.d/10-pods.conflist").unwrap(), CONFIG);
}

#[test]
fn a_torn_configuration_without_a_copy_goes_only_if_it_hides_one_that_may_be_the_clusters() {
    let node = Node::with_runtime(false);
    // As /etc often is, the folder is on another mount than any quarantine.
    let elsewhere = TempDir::new_in("/dev/shm").unwrap();
    symlink(&elsewhere, node.path("net.d")).unwrap();
    node.put("net.d/05-new.conf", "{");
    node.put("net.d/87-podman.conflist", &CONFIG.replace("pods", "podman"));
    assert!(node.reaper("run --once", 3).contains("There is no copy of it"));
    node.put("net.d/10-pods.conflist", CONFIG);
    node.reaper("run --once --grace 1s", 0);
    assert!(node.read("net.d/05-new.conf").is_some(), "its plugin had no chance to write it");
    assert!(node.reaper("run --once --grace 0s", 0).contains("hides 10-pods.conflist"));
    assert_eq!((node.read("net.d/05-new.conf"), node.quarantined()), (None, vec!["{".into()]));
}

#[test]
fn a_torn_configuration_stays_unless_the_runtime_says_that_it_has_no_network() {
    for node in [Node::with_runtime(true), Node::new()] {
        node.put("net.d/05-off.conf", "");
        node.put("net.d/10-pods.conflist", CONFIG);
        assert_eq!(node.reaper("run --once", 0), "");
        assert!(node.path("net.d/05-off.conf").exists());
        assert!(node.reaper("status", 0).contains("05-off.conf"));
    }
}

#[test]
fn a_configuration_that_was_removed_stays_removed_and_its_copy_is_forgotten() {
    let node = Node::with_runtime(false);
    node.put("net.d/10-pods.conflist", CONFIG);
    node.reaper("run --once", 0);
    fs::remove_file(node.path("net.d/10-pods.conflist")).unwrap();
    node.reaper("run --once", 0);
    assert_eq!(node.read("net.d/10-pods.conflist"), None);
    node.put("net.d/10-pods.conflist", "");
    assert!(node.reaper("status", 3).contains("There is no copy of it"));
}

#[test]
fn a_configuration_that_is_open_or_mistyped_or_a_link_is_left_alone() {
    const FILE: &str = "net.d/10-pods.conflist";
    let node = Node::with_runtime(false);
    node.put(FILE, CONFIG);
    node.reaper("run --once", 0);
    let writer = File::create(node.path(FILE)).unwrap();
    assert!(node.reaper("run --once", 3).contains("has it open"));
    drop(writer);
    assert_eq!(node.read(FILE).unwrap(), "");

    node.put(FILE, &CONFIG.replace("}]", "},]"));
    assert_eq!(node.reaper("run --once", 0), "");
    node.put("managed", "");
    fs::remove_file(node.path(FILE)).unwrap();
    symlink("../managed", node.path(FILE)).unwrap();
    assert_eq!(node.reaper("run --once", 0), "");
    assert!(node.path(FILE).is_symlink() && node.quarantined().is_empty());
}

#[test]
fn with_no_quarantine_only_an_empty_configuration_is_restored() {
    let node = Node::with_runtime(false);
    node.put("net.d/10-pods.conflist", CONFIG);
    node.reaper("run --once", 0);
    for place in ["quarantine", "relight-quarantine", "kubelet/relight-quarantine"] {
        node.put(place, "in the way");
    }
    for (torn, code, after) in [("{", 1, "{"), ("", 0, CONFIG)] {
        node.put("net.d/10-pods.conflist", torn);
        node.reaper("run --once", code);
        assert_eq!(node.read("net.d/10-pods.conflist").unwrap(), after);
    }
}

#[test]
fn state_goes_only_if_the_kubelet_has_refused_this_very_file() {
    let node = Node::with_runtime(true);
    node.put(CPU_STATE, STATE);
    node.put("kubelet/memory_manager_state", STATE);
    assert_eq!(node.reaper("run --once", 0), "");
    node.log_refusal(Duration::from_secs(200));
    assert_eq!(node.reaper("run --once", 0), "", "the file is newer than the refusal");

    node.log_refusal(Duration::ZERO);
    fs::create_dir(node.path("kubelet/pod-resources")).unwrap();
    let starting = UnixListener::bind(node.path("kubelet/pod-resources/kubelet.sock")).unwrap();
    assert!(node.reaper("status", 0).contains("is trying again"));
    drop(starting);
    assert!(node.reaper("run --once", 0).contains("CPUs 0-3 doesn't match with CPUs in state 0-7"));
    assert_eq!((node.read(CPU_STATE), node.quarantined()), (None, vec![STATE.into()]));
    assert_eq!(node.read("kubelet/memory_manager_state").unwrap(), STATE);
}

#[test]
fn refused_state_is_reported_while_pods_may_run_and_ignored_once_the_kubelet_runs() {
    let node = Node::new();
    node.put(CPU_STATE, STATE);
    node.log_refusal(Duration::ZERO);
    let socket = UnixListener::bind(node.path("cri.sock")).unwrap();
    std::thread::spawn(move || socket.incoming().for_each(drop));
    assert!(node.reaper("run --once", 3).contains("unknown whether pods run"));

    fs::create_dir(node.path("kubelet/device-plugins")).unwrap();
    let _kubelet = UnixListener::bind(node.path("kubelet/device-plugins/kubelet.sock")).unwrap();
    assert_eq!(node.reaper("run --once", 0), "");
    assert_eq!(node.read(CPU_STATE).unwrap(), STATE);
}

#[test]
fn a_repair_that_does_not_last_is_made_five_times_in_a_boot() {
    let node = Node::with_runtime(false);
    for code in [0, 0, 0, 0, 0, 3] {
        node.put(CPU_STATE, STATE);
        node.log_refusal(Duration::ZERO);
        node.reaper("run --once", code);
    }
    assert_eq!((node.read(CPU_STATE).is_some(), node.quarantined().len()), (true, 5));

    fs::remove_file(node.path(CPU_STATE)).unwrap();
    node.put("net.d/05-new.conf", "");
    node.put("net.d/10-pods.conflist", CONFIG);
    for (boot, code) in [(Boot::now().unwrap().id, 3), ("earlier".into(), 0)] {
        let boots = json!([{"boot_id": boot, "counts": {"TornCniConfig": 5}}]);
        let history = json!({"format": 1, "last_sent": 0, "boots": boots, "repairs": []});
        node.put("state/orphan-reaper.repairs.json", &history.to_string());
        node.reaper("status --grace 0s", code);
    }
}

#[test]
fn the_kubelets_temporary_files_go_and_files_with_similar_names_stay() {
    let node = Node::new();
    let temporary = [".7", "dra_health_state.tmp123", ".tmp-graceful_node_shutdown_state456"];
    let others = ["dra_health_state", "dra_health_state.tmp", ".007", "cpu_manager_state.1"];
    for name in temporary.iter().chain(&others) {
        node.put(&format!("kubelet/{name}"), "{");
    }
    node.reaper("run --once", 0);
    let exists = |name: &&str| node.path("kubelet").join(name).exists();
    assert!(!temporary.iter().any(exists) && others.iter().all(exists));
}
