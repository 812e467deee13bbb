//! Keeping each device's health true, and its copy in place.

use std::convert::Infallible;
use std::time::Duration;

use common::disk::durable;
use common::disk::folder_watch::FolderWatch;
use common::legacy::logging::{self, Lasting};
use common::legacy::metrics;
use common::systemd;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::device::{Device, Fingerprint, Kind};
use crate::host::Host;

/// This has to stay within the 4 s for which a daemon may hold the kubelet back.
const MODULE_PATIENCE: Duration = Duration::from_secs(3);
/// Also how often a device that does not work is tried again, as not every cure makes an event.
const RESCAN: Duration = Duration::from_secs(30);

/// Lets whoever is removing our folder finish, before we fill it again.
const DEBOUNCE: Duration = Duration::from_millis(200);

pub struct Monitor {
    host: Host,
    watch: FolderWatch,
    devices: Vec<Watched>,
    lasting: Lasting,
}

struct Watched {
    device: Device,
    resource: String,
    healthy: watch::Sender<bool>,
    examined: Option<(Fingerprint, Instant, Result<u64, String>)>,
}

impl Monitor {
    pub fn new(host: Host) -> Self {
        Self {
            host,
            watch: FolderWatch::default(),
            devices: Vec::new(),
            lasting: Lasting::default(),
        }
    }

    pub fn add(&mut self, device: Device, resource: String) -> watch::Receiver<bool> {
        let (healthy, receiver) = watch::channel(false);
        self.devices.push(Watched { device, resource, healthy, examined: None });
        receiver
    }

    /// The first look. If KVM is still loading it waits, since the kubelet would fail every VM pod
    /// for good on a first list that says "unhealthy".
    pub async fn settle(&mut self) {
        let deadline = Instant::now() + MODULE_PATIENCE;
        loop {
            let problems = self.look();
            let waits =
                |watched: &Watched| watched.device.kind == Kind::Kvm && !*watched.healthy.borrow();
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() || !self.devices.iter().any(waits) || !self.host.kvm_may_be_loading()
            {
                return self.report(problems);
            }
            tracing::debug!("waiting for the KVM module");
            // Briefly, as a driver that comes to a node that is already there makes no event.
            self.watch.changed(left.min(Duration::from_millis(50))).await;
        }
    }

    pub async fn follow(&mut self) -> Infallible {
        loop {
            systemd::idle(self.watch.changed(RESCAN)).await;
            tokio::time::sleep(DEBOUNCE).await;
            let problems = self.look();
            self.report(problems);
        }
    }

    fn look(&mut self) -> Vec<String> {
        let mut problems = Vec::new();
        for Watched { device, resource, healthy, examined } in &mut self.devices {
            self.watch.add(durable::parent(&device.host));
            self.watch.add(durable::parent(&device.copy));
            let now = device.fingerprint(&self.host);
            let still_true = examined.take().filter(|(then, time, number)| {
                *then == now && (number.is_ok() || time.elapsed() < RESCAN)
            });
            let (.., number) = examined.insert(still_true.unwrap_or_else(|| {
                tracing::debug!("examining {}", device.host.display());
                (
                    now,
                    Instant::now(),
                    device.examine(&self.host).map_err(|error| format!("{error:#}")),
                )
            }));
            let result = number
                .clone()
                .and_then(|number| device.expose(number).map_err(|error| format!("{error:#}")));
            if healthy
                .send_if_modified(|was| std::mem::replace(was, result.is_ok()) != result.is_ok())
                && result.is_ok()
            {
                let message = format!("offering {} as {resource}", device.host.display());
                logging::change("offer", "healthy", &resource, message);
            }
            problems.extend(result.err().map(|why| format!("{resource} is unhealthy: {why}")));
        }
        problems
    }

    fn report(&mut self, problems: Vec<String>) {
        let offered: Vec<_> =
            self.devices.iter().map(|watched| watched.resource.as_str()).collect();
        common::legacy::status(&if problems.is_empty() {
            format!("offering {}", offered.join(", "))
        } else {
            problems.join("; ")
        });
        let healthy = self.devices.iter().filter(|watched| *watched.healthy.borrow()).count();
        metrics::set(
            "healthy_devices",
            "Kinds of device that are offered as healthy.",
            healthy as u64,
        );
        metrics::pass_succeeded();
        self.lasting.set(problems.into_iter().chain(self.watch.failure().map(|it| it.to_string())));
    }
}
