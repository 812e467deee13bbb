//! `status`: whether the devices work, whether the kubelet has them, and which pods hold them.

use std::time::Duration;

use common::grpc;
use common::kubelet::{Kubelet, registration};
use common::legacy::Report;
use common::report::Row;
use proto::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use proto::pod_resources::{
    AllocatableResourcesRequest, ContainerDevices, ListPodResourcesRequest, PodResources,
};
use serde::Serialize;

use crate::cli::Settings;
use crate::host::Host;

const KUBELET_PATIENCE: Duration = Duration::from_secs(3);

/// Null means that the kubelet could not be asked.
#[derive(Debug, Serialize)]
pub struct Item {
    resource: String,
    device: String,
    healthy: bool,
    slots: u16,
    /// The healthy slots that the kubelet has, held or not.
    allocatable: Option<usize>,
    pods: Option<Vec<Holder>>,
}

#[derive(Debug, Serialize)]
struct Holder {
    namespace: String,
    name: String,
    slots: usize,
}

impl Row for Item {
    const HEADER: &[&str] = &["RESOURCE", "DEVICE", "HEALTH", "SLOTS", "ALLOCATABLE", "HELD BY"];

    fn cells(&self) -> Vec<String> {
        let holders = self.pods.as_deref().map(|pods| match pods {
            [] => "-".into(),
            _ => pods
                .iter()
                .map(|pod| format!("{}/{}", pod.namespace, pod.name))
                .collect::<Vec<_>>()
                .join(","),
        });
        vec![
            self.resource.clone(),
            self.device.clone(),
            if self.healthy { "healthy" } else { "unhealthy" }.into(),
            self.slots.to_string(),
            self.allocatable.map_or_else(|| "unknown".into(), |count| count.to_string()),
            holders.unwrap_or_else(|| "unknown".into()),
        ]
    }
}

pub async fn report(settings: &Settings) -> Report<Item> {
    let host = Host::at(&settings.host_root);
    let mut report = Report { warnings: host.l1tf().into_iter().collect(), ..Report::default() };
    let account = Account::ask(&settings.kubelet).await.inspect_err(|error| {
        let socket = settings.kubelet.pod_resources_socket();
        report.attention.push(format!(
            "cannot ask the kubelet at {} ({error:#}); check that it runs, and --kubelet-root",
            socket.display()
        ));
    });
    for device in settings.devices() {
        let (resource, health) = (settings.resource(device.kind), device.examine(&host));
        let allocatable =
            account.as_ref().ok().map(|account| count(&account.allocatable, &resource));
        match (&health, registration::refusal(&settings.kubelet, &resource).await, allocatable) {
            (Err(error), ..) => report.attention.push(format!("{error:#}")),
            (_, Some(refusal), _) => report.attention.push(refusal.to_string()),
            (.., Some(count)) if count != usize::from(settings.slots) => report.attention.push(format!(
                "the kubelet has {count} of {resource}, not {}; run `systemctl restart kvm-device-plugin`, and read its journal",
                settings.slots
            )),
            _ => {}
        }
        report.items.push(Item {
            device: device.host.display().to_string(),
            healthy: health.is_ok(),
            slots: settings.slots,
            allocatable,
            pods: account.as_ref().ok().map(|account| account.holders(&resource)),
            resource,
        });
    }
    report.summary = if report.attention.is_empty() {
        "The kubelet has every device."
    } else {
        "Pods may not get every device."
    }
    .into();
    report
}

/// How many healthy slots of `resource` the kubelet has, if it answers.
pub async fn allocatable(kubelet: &Kubelet, resource: &str) -> Option<usize> {
    Some(count(&Account::ask(kubelet).await.ok()?.allocatable, resource))
}

/// The kubelet's own account of its devices.
struct Account {
    allocatable: Vec<ContainerDevices>,
    pods: Vec<PodResources>,
}

impl Account {
    async fn ask(kubelet: &Kubelet) -> anyhow::Result<Self> {
        let mut client =
            PodResourcesListerClient::new(grpc::channel(&kubelet.pod_resources_socket()));
        Ok(Self {
            allocatable: grpc::within(
                KUBELET_PATIENCE,
                client.get_allocatable_resources(AllocatableResourcesRequest {}),
            )
            .await?
            .devices,
            pods: grpc::within(KUBELET_PATIENCE, client.list(ListPodResourcesRequest {}))
                .await?
                .pod_resources,
        })
    }

    fn holders(&self, resource: &str) -> Vec<Holder> {
        let holder = |pod: &PodResources| Holder {
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            slots: pod.containers.iter().map(|container| count(&container.devices, resource)).sum(),
        };
        let mut holders: Vec<_> =
            self.pods.iter().map(holder).filter(|holder| holder.slots > 0).collect();
        holders.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        holders
    }
}

fn count(devices: &[ContainerDevices], resource: &str) -> usize {
    devices
        .iter()
        .filter(|group| group.resource_name == resource)
        .map(|group| group.device_ids.len())
        .sum()
}
