//! One look at the cluster and the node, which owes nothing to any daemon's report.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use crate::Namespace;
use crate::pods::check_ready;

/// What `lab/census.py` prints.
#[derive(Debug, Deserialize)]
pub struct Census {
    /// The IDs of the sandboxes and containers that run.
    pub tasks: Vec<String>,
    pub mounts: Vec<String>,
    /// The file behind each loop device.
    pub loops: Vec<String>,
    pub dead_sockets: Vec<String>,
    pub leases: Vec<String>,
    pub results: Vec<String>,
    pub pod_folders: Vec<String>,
    /// Where each item came from.
    pub quarantined: Vec<String>,
    /// The units that are enabled and do not run.
    pub stopped: Vec<String>,
    pub pool: Vec<String>,
    /// For each volume with an image, its length and the space that it takes.
    pub images: BTreeMap<String, (u64, u64)>,
}

#[derive(Debug)]
pub struct Scene {
    objects: Vec<Value>,
    pub node: Census,
}

impl Scene {
    pub fn take(namespace: &Namespace<'_>) -> Result<Self> {
        let objects = namespace.lab.list("pods,pvc,pv -A --request-timeout=10s")?;
        let census = namespace.lab.sh_with("python3 -IS -", include_str!("../../census.py"))?;
        Ok(Self { objects, node: serde_json::from_str(&census)? })
    }

    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |object| object["kind"] == kind)
    }

    pub fn is_ready(&self, pod: &Value) -> bool {
        check_ready(pod, &self.node.tasks).is_ok()
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// Every app of the load has a name without a dash.
pub fn app(pod_name: &str) -> &str {
    pod_name.split('-').next().unwrap_or_default()
}
