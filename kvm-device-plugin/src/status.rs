//! `status`: whether the device works, and whether the kubelet has it.

use std::time::Duration;

use common::grpc;
use common::kubelet::Kubelet;
use common::report::{Report, Row};
use proto::pod_resources::AllocatableResourcesRequest;
use proto::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use serde::Serialize;

use crate::cli::{RESOURCE, Settings};
use crate::device::Device;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Item {
    resource: String,
    device: String,
    healthy: bool,
    slots: u16,
    /// What the kubelet counts, or null if it could not be asked.
    allocatable: Option<usize>,
}

impl Row for Item {
    const HEADER: &[&str] = &["RESOURCE", "DEVICE", "HEALTH", "SLOTS", "ALLOCATABLE"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.resource.clone(),
            self.device.clone(),
            if self.healthy { "healthy" } else { "unhealthy" }.into(),
            self.slots.to_string(),
            self.allocatable.map_or_else(|| "unknown".into(), |count| count.to_string()),
        ]
    }
}

pub async fn report(settings: &Settings) -> Report<Item> {
    let device = Device::new(settings);
    let health = device.examine();
    let allocatable = allocatable(&settings.kubelet).await;
    let problem = match (&health, &allocatable) {
        (Err(error), _) => Some(format!("{error:#}")),
        (_, Err(error)) => Some(format!(
            "cannot ask the kubelet at {} ({error:#}); check that it runs, and --kubelet-root",
            settings.kubelet.pod_resources_socket().display()
        )),
        (_, Ok(0)) => Some(format!(
            "the kubelet has no {RESOURCE}; run `systemctl restart kvm-device-plugin`, and read its journal"
        )),
        _ => None,
    };
    let summary = if problem.is_none() { "Pods can have KVM." } else { "Pods may not get KVM." };
    let item = Item {
        resource: RESOURCE.into(),
        device: device.host.display().to_string(),
        healthy: health.is_ok(),
        slots: settings.slots,
        allocatable: allocatable.ok(),
    };
    Report { summary: summary.into(), items: vec![item], attention: problem.into_iter().collect() }
}

async fn allocatable(kubelet: &Kubelet) -> anyhow::Result<usize> {
    let mut client = PodResourcesListerClient::new(grpc::channel(&kubelet.pod_resources_socket()));
    let call = client.get_allocatable_resources(AllocatableResourcesRequest {});
    let devices = grpc::within(Duration::from_secs(2), call).await?.devices;
    Ok(devices
        .iter()
        .filter(|group| group.resource_name == RESOURCE)
        .map(|group| group.device_ids.len())
        .sum())
}
