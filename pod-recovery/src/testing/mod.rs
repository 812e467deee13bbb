//! For unit tests: a pod to vary, and an API server with fixed answers.

pub mod runtime;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};

use clap::Parser;
use common::api::Credential;
use common::program::Context;
use common::report::Reporter;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cli::Cli;
use crate::look::{Pod, ThisNode};

/// A labelled, Ready pod of a ReplicaSet, with each pointer's value replaced.
pub fn pod(uid: &str, changes: &[(&str, Value)]) -> Pod {
    let mut pod = json!({
        "metadata": {
            "uid": uid, "name": uid, "creationTimestamp": "1", "namespace": "openstack", "deletionTimestamp": null,
            "labels": {"restart-on-reboot": "true"}, "annotations": {}, "managedFields": [], "resourceVersion": "7",
            "ownerReferences": [{"kind": "ReplicaSet", "name": "web", "uid": "owner", "controller": true}],
        },
        "spec": {"restartPolicy": "Always", "containers": [], "initContainers": [], "resourceClaims": []},
        "status": {
            "phase": "Running", "reason": "", "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [{"containerID": format!("containerd://{uid}"), "state": {"running": {}}}],
        },
    });
    for (pointer, value) in changes {
        *pod.pointer_mut(pointer).unwrap() = value.clone();
    }
    serde_json::from_value(pod).unwrap()
}

/// For a path that it has no object for, it answers 403, as a real one mostly does to the kubelet.
pub struct ApiServer {
    pub credential: Credential,
    pub folder: TempDir,
    pub port: u16,
    /// Each request's first line, and its body.
    pub requests: Receiver<(String, Value)>,
}

impl ApiServer {
    pub fn with(objects: Vec<(&'static str, Value)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let folder = tempfile::tempdir().unwrap();
        let kubeconfig = json!({
            "clusters": [{"name": "c", "cluster": {"server": format!("http://127.0.0.1:{port}")}}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "current-context": "c",
        });
        let path = folder.path().join("kubeconfig");
        std::fs::write(&path, kubeconfig.to_string()).unwrap();
        let (sender, requests) = channel();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (line, body) = read_request(&stream);
                let found =
                    objects.iter().find(|(path, _)| line.split([' ', '?']).nth(1) == Some(path));
                let refusal = json!({"kind": "Status", "status": "Failure", "code": 403});
                let answer = found.map_or(&refusal, |(_, object)| object);
                let code = answer["code"].as_u64().unwrap_or(200);
                sender.send((line, body)).unwrap();
                write!(stream, "HTTP/1.1 {code} -\r\nConnection: close\r\n\r\n{answer}").unwrap();
            }
        });
        Self { credential: Credential::new(&Reporter::default(), path), folder, port, requests }
    }

    /// The node `n` in the boot `b`. It uses this server, and has all its paths in the server's folder.
    pub fn node(&self) -> ThisNode {
        let root = self.folder.path().display();
        let Cli { settings, .. } = Cli::parse_from([
            "pod-recovery",
            "run",
            "--node-name=n",
            &format!("--kubeconfig={root}/kubeconfig"),
            &format!("--kubelet-root={root}"),
            &format!("--run-dir={root}"),
            &format!("--runtime-endpoint={root}/cri.sock"),
        ]);
        let mut node = ThisNode::new(&Context::default(), settings).unwrap();
        node.boot.id = "b".into();
        node
    }
}

fn read_request(stream: &TcpStream) -> (String, Value) {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> =
        reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
    (head[0].clone(), body)
}
