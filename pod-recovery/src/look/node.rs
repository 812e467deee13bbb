//! This node, and the means to ask about it and report on it.

use std::cell::Cell;

use common::api::pods::{self, Among};
use common::api::{self, Credential};
use common::program::Context;
use common::report::Reporter;
use common::settings::SafeMode;
use common::time::Boot;
use k8s_openapi::api::core::v1::Node;
use kube::Api;

use super::pod::Pod;
use crate::cli::Settings;

pub struct ThisNode {
    pub name: String,
    /// The boot's ID, and the uptime at which this process started.
    pub boot: Boot,
    pub credential: Credential,
    pub settings: Settings,
    pub reporter: Reporter,
    pub safe_mode: SafeMode,
    /// Whether the Node had disk pressure when it was last read.
    pub has_disk_pressure: Cell<bool>,
}

impl ThisNode {
    pub fn new(context: &Context, settings: Settings) -> anyhow::Result<Self> {
        let (name, boot) = (settings.node.resolve()?, Boot::now()?);
        let (reporter, safe_mode) = (context.reporter.clone(), context.safe_mode.clone());
        let credential = Credential::new(&reporter, &settings.api.kubeconfig);
        let has_disk_pressure = Cell::default();
        Ok(Self { name, boot, credential, settings, reporter, safe_mode, has_disk_pressure })
    }

    /// The Node object.
    pub async fn get(&self) -> Result<Node, api::Error> {
        api::request(Api::<Node>::all(self.credential.client().await?).get(&self.name)).await
    }

    pub async fn pods(&self) -> Result<Vec<Pod>, api::Error> {
        pods::list(&self.credential.client().await?, Among::Node(&self.name), |_| true).await
    }

    /// Whether the Node object is this machine's, and the kubelet has updated it since the boot.
    pub fn is_boot_reported(&self, node: &Node) -> bool {
        let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
        info.is_some_and(|info| info.boot_id == self.boot.id)
    }
}
