//! `status`: shows whether the devices work, whether the kubelet has them, and which pods hold them.

use common::kubelet::registration;
use common::problem::Problem;
use common::report::{Report, Row};
use serde::Serialize;

use crate::cli::Settings;
use crate::code::Code;
use crate::host::Host;
use crate::pod_resources::{Holder, KubeletDevices};

/// A field is null if the kubelet could not be asked.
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

impl Row for Item {
    const HEADER: &[&str] = &["RESOURCE", "DEVICE", "HEALTH", "SLOTS", "ALLOCATABLE", "HELD BY"];

    fn cells(&self) -> Vec<String> {
        let name = |pod: &Holder| format!("{}/{}", pod.namespace, pod.name);
        let holders = match self.pods.as_deref() {
            None => "unknown".into(),
            Some([]) => "-".into(),
            Some(pods) => pods.iter().map(name).collect::<Vec<_>>().join(","),
        };
        vec![
            self.resource.clone(),
            self.device.clone(),
            if self.healthy { "healthy" } else { "unhealthy" }.into(),
            self.slots.to_string(),
            self.allocatable.map_or_else(|| "unknown".into(), |count| count.to_string()),
            holders,
        ]
    }
}

pub async fn report(settings: &Settings) -> Report<Item> {
    let (host, mut items, mut problems) = (Host::at(&settings.host_root), Vec::new(), Vec::new());
    let kubelet = KubeletDevices::ask(&settings.kubelet).await.map_err(|error| {
        let root = settings.kubelet.root().display();
        problems.push(Problem::kubelet_unreachable(root, format!("{error:#}")));
    });
    let kubelet = kubelet.ok();
    for device in settings.devices() {
        let (resource, health) = (&device.resource, device.check(&host));
        let allocatable = kubelet.as_ref().map(|kubelet| kubelet.allocatable(resource));
        items.push(Item {
            resource: resource.clone(),
            device: device.host.display().to_string(),
            healthy: health.is_ok(),
            slots: settings.slots,
            allocatable,
            pods: kubelet.as_ref().map(|kubelet| kubelet.holders(resource)),
        });
        problems.extend(match health {
            Err(problem) => Some(*problem),
            Ok(_) => registration::refusal(&settings.kubelet, resource)
                .await
                .or_else(|| check_slots(resource, allocatable?, settings.slots)),
        });
    }
    let summary = if problems.is_empty() {
        "The kubelet has every device."
    } else {
        "Pods may not get every device."
    };
    problems.extend(host.l1tf());
    Report { summary: summary.into(), items, problems }
}

fn check_slots(resource: &str, allocatable: usize, slots: u16) -> Option<Problem> {
    (allocatable != usize::from(slots)).then(|| {
        let message = format!("The kubelet has {allocatable} of {resource}, and not {slots}.");
        let remedy = "Restart the daemon, and read its journal.";
        Problem::error(Code::DeviceNotAllocatable, resource, message, remedy)
            .with_command("systemctl restart kvm-device-plugin")
    })
}
