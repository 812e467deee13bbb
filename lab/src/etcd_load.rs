//! Writes to etcd through the API server during a power cut, and checks that no acknowledged write
//! is lost.

use std::collections::HashSet;
use std::process::Command;

use anyhow::{Result, anyhow, ensure};
use serde_json::json;

use crate::{Namespace, SCRIPT, command, wait};

/// This is more than the machine can write before the cut comes.
const OBJECTS: usize = 4000;
const OBJECTS_BEFORE_CUT: usize = 100;

fn text() -> String {
    "x".repeat(4096)
}

/// The ConfigMaps whose creation the API server has acknowledged.
#[derive(Debug, Default)]
pub struct Acknowledged(Vec<String>);

/// Creates ConfigMaps of 4 KiB, and calls `cut` once that is well under way.
pub fn during(namespace: &Namespace<'_>, cut: impl FnOnce() -> Result<()>) -> Result<Acknowledged> {
    let object = |number| {
        let metadata = json!({"name": format!("load-{number}"), "labels": {"app": "load"}});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"text": text()}})
    };
    let objects: String = (0..OBJECTS).map(|number| object(number).to_string()).collect();
    let mut kubectl = Command::new(SCRIPT);
    kubectl.args([
        "kubectl",
        "-n",
        &namespace.name,
        "create",
        "--validate=false",
        "-o=name",
        "-f=-",
    ]);
    std::thread::scope(|scope| {
        // This kubectl runs until the cut kills it.
        let writer = scope.spawn(|| command::attempt(&mut kubectl, objects.as_bytes()));
        wait::until("etcd is under load", || {
            namespace.kubectl(&format!("get configmap/load-{OBJECTS_BEFORE_CUT}"))
        })?;
        cut()?;
        let output = writer.join().map_err(|_| anyhow!("the writer has panicked"))??;
        ensure!(output.code.is_none(), "the writer had ended before the cut: {}", output.stderr);
        Ok(Acknowledged(output.stdout.lines().map(String::from).collect()))
    })
}

impl Acknowledged {
    pub fn count(&self) -> u64 {
        self.0.len() as u64
    }

    /// Counts the acknowledged ConfigMaps that are missing or changed, and deletes them all.
    pub fn take_lost(&self, namespace: &Namespace<'_>) -> Result<u64> {
        if self.0.is_empty() {
            return Ok(0);
        }
        let whole =
            namespace.list("configmaps")?.into_iter().filter(|it| it["data"]["text"] == text());
        let kept: HashSet<_> = whole.map(|it| it["metadata"]["name"].clone()).collect();
        namespace.lab.kubectl(&format!(
            "delete --raw /api/v1/namespaces/{}/configmaps?labelSelector=app%3Dload",
            namespace.name
        ))?;
        Ok(self
            .0
            .iter()
            .filter(|it| !kept.contains(&json!(it.trim_start_matches("configmap/"))))
            .count() as u64)
    }
}
