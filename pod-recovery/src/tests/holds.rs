//! Each hold keeps a pod as it is. These tests run real steps against a fake API server and runtime.

use std::os::unix::net::UnixListener;

use common::time::Boot;

use super::*;
use crate::hold::{CORDON_TAINT, Hold};
use crate::ledger::store::Store;
use crate::ledger::{HeldPod, Phase};
use crate::reconcile::Reconciler;
use crate::testing::ApiServer;
use crate::testing::runtime::Runtime;

struct Conditions {
    kubelet_runs: bool,
    is_cordoned: bool,
    /// The HTTP status of a request for the Node.
    node_status: u16,
    eviction_status: u16,
    safe_mode: bool,
    dry_run: bool,
}

/// Nothing here holds a restart back.
const CLEAR: Conditions = Conditions {
    kubelet_runs: true,
    is_cordoned: false,
    node_status: 200,
    eviction_status: 201,
    safe_mode: false,
    dry_run: false,
};

impl Conditions {
    /// Whether a boot pass asks for the pod's deletion or stops its sandbox.
    async fn touches(self, pod: &Pod) -> bool {
        let node = json!({
            "code": self.node_status,
            "spec": {"unschedulable": self.is_cordoned},
            "status": if self.node_status == 200 { json!({"nodeInfo": {"bootID": "b"}}) } else { json!("Failure") },
        });
        let server = ApiServer::with(vec![
            ("/api/v1/nodes/n", node),
            (
                "/api/v1/namespaces/openstack/pods/ours/eviction",
                json!({"code": self.eviction_status}),
            ),
        ]);
        let (root, node) = (server.folder.path(), server.node());
        let runtime = Runtime::serve(root, 30, vec![]);
        let kubelet = &node.settings.kubelet;
        std::fs::create_dir(root.join("pod-resources")).unwrap();
        let _kubelet =
            self.kubelet_runs.then(|| UnixListener::bind(kubelet.pod_resources_socket()).unwrap());
        if self.safe_mode {
            node.safe_mode.enter(&node.reporter, "a typo".into(), || false);
        }

        let Node { rules, ledger, .. } = Node::started("", vec![pod.clone()]);
        let mut store = Store::open(root, root, &Boot::default(), None).unwrap();
        (store.ledger, store.is_read_only) = (ledger, self.dry_run);
        let mut reconciler = Reconciler::new(store, &node, &rules);
        reconciler.step(&[pod], clock(0)).await.unwrap();
        while reconciler.store.ledger.restarts.values().any(|it| it.phase == Phase::Stopping) {
            tokio::task::yield_now().await;
            reconciler.step(&[pod], clock(0)).await.unwrap();
        }
        let is_deleted = server.requests.try_iter().any(|(line, _)| line.starts_with("DELETE"));
        is_deleted || !runtime.calls.lock().unwrap().is_empty()
    }
}

#[tokio::test]
async fn each_hold_keeps_a_pod_from_being_restarted_in_place() {
    let ready = pod("ours", &[]);
    assert!(CLEAR.touches(&ready).await);
    assert!(Conditions { safe_mode: true, ..CLEAR }.touches(&ready).await);
    assert!(!Conditions { kubelet_runs: false, ..CLEAR }.touches(&ready).await);
    assert!(!Conditions { is_cordoned: true, ..CLEAR }.touches(&ready).await);
    assert!(!Conditions { node_status: 500, ..CLEAR }.touches(&ready).await);
    assert!(!Conditions { eviction_status: 429, ..CLEAR }.touches(&ready).await);
    assert!(!Conditions { dry_run: true, ..CLEAR }.touches(&ready).await);
}

#[tokio::test]
async fn each_hold_keeps_a_pod_from_being_deleted() {
    let rejected = rejected("ours");
    assert!(CLEAR.touches(&rejected).await);
    assert!(!Conditions { safe_mode: true, ..CLEAR }.touches(&rejected).await);
    assert!(!Conditions { node_status: 500, ..CLEAR }.touches(&rejected).await);
    assert!(!Conditions { dry_run: true, ..CLEAR }.touches(&rejected).await);
}

#[test]
fn a_cordon_and_another_taint_each_get_their_own_command_with_the_nodes_name() {
    for (taint, command) in
        [(CORDON_TAINT, "kubectl uncordon n"), ("example.com/gpu", "kubectl describe node n")]
    {
        let mut node = Node::started("", vec![pod("a", &[])]);
        let held = HeldPod { since: Duration::ZERO, hold: Hold::tainted(taint) };
        node.ledger.held.insert("a".into(), held);
        let problem = node.overview(0).problems().next().unwrap();
        assert_eq!(problem.command.as_deref(), Some(command));
    }
}
