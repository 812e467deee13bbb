//! Tracks each device's health, and keeps the copy of its node in place.

use std::convert::Infallible;
use std::time::Duration;

use common::disk::durable;
use common::disk::folder_watch::FolderWatch;
use common::problem::Problem;
use common::report::{OpenProblems, Reporter};
use common::systemd;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::device::{Device, Fingerprint};
use crate::device_kind::Kind;
use crate::host::Host;

/// This has to stay within the 4 s for which a daemon may hold the kubelet back.
const MODULE_TIMEOUT: Duration = Duration::from_secs(3);
/// A driver that binds to an existing node makes no inotify event.
const MODULE_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A device that fails is also checked again this often, because not every fix makes an event.
const RESCAN_INTERVAL: Duration = Duration::from_secs(30);
/// Lets whoever is removing the copies' folder finish, before it is filled again.
const DEBOUNCE: Duration = Duration::from_millis(200);

pub struct Monitor {
    reporter: Reporter,
    host: Host,
    watch: FolderWatch,
    devices: Vec<Monitored>,
    open: OpenProblems,
}

struct Monitored {
    device: Device,
    healthy: watch::Sender<bool>,
    last_check: Option<Check>,
}

struct Check {
    fingerprint: Fingerprint,
    time: Instant,
    result: Result<u64, Box<Problem>>,
}

impl Monitor {
    pub fn new(reporter: &Reporter, host: Host) -> Self {
        let (watch, open) = (FolderWatch::default(), reporter.open_problems());
        Self { reporter: reporter.clone(), host, watch, devices: Vec::new(), open }
    }

    /// Returns the device's health, which is false until the first check.
    pub fn add(&mut self, device: Device) -> watch::Receiver<bool> {
        let (healthy, receiver) = watch::channel(false);
        self.devices.push(Monitored { device, healthy, last_check: None });
        receiver
    }

    /// Checks the devices for the first time. It waits if the KVM module is still loading, because the
    /// kubelet would fail every VM pod for good if its first list said "unhealthy".
    pub async fn first_check(&mut self) {
        let deadline = Instant::now() + MODULE_TIMEOUT;
        loop {
            let problems = self.check_all();
            let lacks_kvm =
                self.devices.iter().any(|it| it.device.kind == Kind::Kvm && !*it.healthy.borrow());
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() || !lacks_kvm || !self.host.kvm_may_be_loading() {
                return self.report(problems);
            }
            tracing::debug!("waiting for the KVM module");
            self.watch.changed(left.min(MODULE_POLL_INTERVAL)).await;
        }
    }

    pub async fn run(&mut self) -> Infallible {
        loop {
            systemd::idle(self.watch.changed(RESCAN_INTERVAL)).await;
            tokio::time::sleep(DEBOUNCE).await;
            let problems = self.check_all();
            self.report(problems);
        }
    }

    fn check_all(&mut self) -> Vec<Problem> {
        let mut problems = Vec::new();
        for Monitored { device, healthy, last_check } in &mut self.devices {
            self.watch.add(durable::parent(&device.host));
            self.watch.add(durable::parent(&device.copy));
            let fingerprint = device.fingerprint(&self.host);
            let still_valid = last_check.take().filter(|last| {
                last.fingerprint == fingerprint
                    && (last.result.is_ok() || last.time.elapsed() < RESCAN_INTERVAL)
            });
            let check = last_check.insert(still_valid.unwrap_or_else(|| {
                tracing::debug!("examining {}", device.host.display());
                Check { fingerprint, time: Instant::now(), result: device.check(&self.host) }
            }));
            let problem = check.result.clone().and_then(|number| device.expose(number)).err();
            let is_healthy = problem.is_none();
            let has_changed =
                healthy.send_if_modified(|was| std::mem::replace(was, is_healthy) != is_healthy);
            if has_changed && is_healthy {
                let message = format!("offering {} as {}", device.host.display(), device.resource);
                self.reporter.changed("offer", "healthy", &device.resource, message);
            }
            problems.extend(problem.map(|problem| *problem));
        }
        problems
    }

    fn report(&mut self, problems: Vec<Problem>) {
        let resources: Vec<_> = self.devices.iter().map(|it| &*it.device.resource).collect();
        let messages: Vec<_> = problems.iter().map(|problem| &*problem.message).collect();
        self.reporter.set_status(&match messages[..] {
            [] => format!("offering {}", resources.join(", ")),
            _ => messages.join(" "),
        });
        let healthy = self.devices.iter().filter(|it| *it.healthy.borrow()).count();
        let help = "Kinds of device that are offered as healthy.";
        self.reporter.set_gauge("healthy_devices", help, healthy as u64);
        self.reporter.pass_succeeded();
        self.open.set(problems.into_iter().chain(self.watch.failure()));
    }
}
