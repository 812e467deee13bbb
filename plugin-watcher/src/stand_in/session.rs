//! Takes one socket through registration.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::grpc;
use common::grpc::socket;
use common::kubelet::plugin_info::{self, GetInfoError, Info};
use common::kubelet::plugin_registry::PluginSocket;
use common::report::Outcome;
use common::time::Backoff;
use proto::registration::RegistrationStatus;
use proto::registration::registration_client::RegistrationClient;
use tokio::time::Instant;

use super::handlers;
use super::step::{Printer, Step};
use crate::rules::{self, Accepted, Rules};

// The kubelet's own limits.
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(122);

/// What all sessions share.
pub struct Shared {
    pub rules: Rules,
    pub once: bool,
    pub printer: Printer,
    /// The registered plugins, by the paths of their sockets.
    pub registered: RefCell<HashMap<PathBuf, Plugin>>,
}

impl Shared {
    /// Like the kubelet, this goes by name, so a newer CSI or device plugin of that name goes too.
    pub fn deregister(&self, socket: &Path) {
        let mut registered = self.registered.borrow_mut();
        let Some(gone) = registered.remove(socket) else { return };
        self.printer.print(socket, Some(&gone.name), &Step::Deregistered);
        let has_same_name = |other: &Plugin| {
            other.name == gone.name
                && matches!(
                    (&gone.accepted, &other.accepted),
                    (Accepted::Csi(_), Accepted::Csi(_)) | (Accepted::Device, Accepted::Device)
                )
        };
        for (socket, other) in registered.extract_if(|_, other| has_same_name(other)) {
            self.printer.print(&socket, Some(&other.name), &Step::Deregistered);
        }
    }
}

pub struct Plugin {
    name: String,
    accepted: Accepted,
}

pub struct Session<'a> {
    pub shared: &'a Shared,
    pub found: PluginSocket,
}

enum Attempt {
    Done(Outcome),
    /// The kubelet retries what fails up to validation, and nothing after it.
    Retry,
}

impl Session<'_> {
    pub async fn run(self) -> Outcome {
        if !self.found.is_deprecated {
            self.print(None, Step::Found { deprecated_folder: false });
        }
        let mut backoff = Backoff::up_to(LONGEST_PAUSE);
        loop {
            match self.attempt().await {
                Attempt::Done(outcome) => return outcome,
                Attempt::Retry if self.shared.once => return Outcome::NeedsAttention,
                Attempt::Retry => tokio::time::sleep(backoff.pause()).await,
            }
        }
    }

    async fn attempt(&self) -> Attempt {
        let (found, rules) = (&self.found, self.shared.rules);
        let info = match self.ask().await {
            Ok(info) => info,
            // The old folder is full of drivers' endpoints, and of dead sockets that nobody clears.
            Err(error)
                if found.is_deprecated
                    && (error == GetInfoError::NotAPlugin
                        || !found.is_live
                        || (self.shared.once && rules == Rules::Current)) =>
            {
                return Attempt::Done(Outcome::Fine);
            }
            Err(_) if found.is_deprecated && rules == Rules::Current => return Attempt::Retry,
            Err(error) => {
                let reason =
                    if found.is_live { error.to_string() } else { "the socket is dead".into() };
                self.print(None, Step::Failed { reason });
                return Attempt::Retry;
            }
        };
        let print = |step| self.print(Some(&info.name), step);
        if found.is_deprecated {
            self.print(None, Step::Found { deprecated_folder: true });
        }
        print(Step::Info {
            r#type: info.kind.clone(),
            versions: info.versions.clone(),
            endpoint: info.endpoint.display().to_string(),
        });
        if found.is_deprecated && rules == Rules::Current {
            print(Step::Ignored {
                reason:
                    "no kubelet since 1.16 looks in this folder; use plugins_registry, or --legacy"
                        .into(),
            });
            return Attempt::Done(Outcome::NeedsAttention);
        }

        let accepted = match rules::validate(&info, rules, found.is_deprecated)
            .and_then(|accepted| self.claim(&info, accepted))
        {
            Ok(accepted) => accepted,
            Err(reason) => {
                self.notify(&info, Err(reason)).await;
                return Attempt::Retry;
            }
        };
        print(Step::Validated { version: handlers::version(&accepted) });
        let result = handlers::register(&info, &accepted, &print)
            .await
            .map_err(|error| format!("{error:#}"));
        if result.is_err() {
            self.shared.registered.borrow_mut().remove(&found.path);
        }
        let is_ok = self.notify(&info, result).await
            && (accepted != Accepted::Device
                || handlers::list_devices(&info, self.shared.once, &print).await);
        Attempt::Done(Outcome::attention_if(!is_ok))
    }

    /// Like the kubelet's dial, this waits for a socket that is bound and not listening yet.
    async fn ask(&self) -> Result<Info, GetInfoError> {
        let deadline = Instant::now() + handlers::DIAL_TIMEOUT;
        loop {
            match plugin_info::ask(&self.found.path).await {
                Err(GetInfoError::NoAnswer(how))
                    if how.contains("refused")
                        && Instant::now() < deadline
                        && socket::is_served(&self.found.path).unwrap_or(false) =>
                {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                answer => return answer,
            }
        }
    }

    /// Reserves the plugin's name. A CSI driver can take it from another only with a higher version.
    fn claim(&self, info: &Info, accepted: Accepted) -> Result<Accepted, String> {
        let mut registered = self.shared.registered.borrow_mut();
        for (socket, other) in registered.iter().filter(|(_, other)| other.name == info.name) {
            if let (Accepted::Csi(new), Accepted::Csi(old)) = (&accepted, &other.accepted)
                && new <= old
            {
                return Err(format!(
                    "{} has this name already, with version {old}",
                    socket.display()
                ));
            }
        }
        registered.insert(
            self.found.path.clone(),
            Plugin { name: info.name.clone(), accepted: accepted.clone() },
        );
        Ok(accepted)
    }

    /// Tells the plugin its verdict, and returns whether it is registered and knows it.
    async fn notify(&self, info: &Info, verdict: Result<(), String>) -> bool {
        let status = RegistrationStatus {
            plugin_registered: verdict.is_ok(),
            error: verdict.clone().err().unwrap_or_default(),
        };
        let mut plugin = RegistrationClient::new(grpc::channel(&self.found.path));
        let told = grpc::within(NOTIFY_TIMEOUT, plugin.notify_registration_status(status)).await;
        let is_ok = verdict.is_ok() && told.is_ok();
        self.print(
            Some(&info.name),
            verdict.map_or_else(|reason| Step::Refused { reason }, |()| Step::Registered),
        );
        if let Err(error) = told {
            self.print(
                Some(&info.name),
                Step::Failed { reason: format!("NotifyRegistrationStatus: {error:#}") },
            );
        }
        is_ok
    }

    fn print(&self, name: Option<&str>, step: Step) {
        self.shared.printer.print(&self.found.path, name, &step);
    }
}
