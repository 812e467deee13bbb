//! One socket, from its finding to its verdict.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::grpc;
use common::grpc::socket;
use common::kubelet::plugin_info::{self, Info, Silence};
use common::report::Outcome;
use common::time::Backoff;
use proto::registration::RegistrationStatus;
use proto::registration::registration_client::RegistrationClient;
use tokio::time::Instant;

use super::handlers;
use super::step::{Printer, Step};
use crate::rules::{self, Accepted, Rules};
use crate::walk::Found;

// The kubelet's own limits.
const NOTIFY_PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(122);

/// What all sessions share.
pub struct Stage {
    pub rules: Rules,
    pub once: bool,
    pub printer: Printer,
    /// By socket.
    pub registered: RefCell<HashMap<PathBuf, Plugin>>,
}

impl Stage {
    /// As the kubelet does it: by name, so that a CSI or device plugin's successor goes too.
    pub fn deregister(&self, socket: &Path) {
        let mut registered = self.registered.borrow_mut();
        let Some(gone) = registered.remove(socket) else { return };
        self.printer.print(socket, Some(&gone.name), &Step::Deregistered);
        let is_namesake = |other: &Plugin| {
            other.name == gone.name
                && matches!(
                    (&gone.accepted, &other.accepted),
                    (Accepted::Csi(_), Accepted::Csi(_)) | (Accepted::Device, Accepted::Device)
                )
        };
        for (socket, other) in registered.extract_if(|_, other| is_namesake(other)) {
            self.printer.print(&socket, Some(&other.name), &Step::Deregistered);
        }
    }
}

pub struct Plugin {
    name: String,
    accepted: Accepted,
}

pub struct Session<'a> {
    pub stage: &'a Stage,
    pub found: Found,
}

enum End {
    For(Outcome),
    /// The kubelet retries what fails up to validation, and nothing after it.
    Retry,
}

impl Session<'_> {
    pub async fn run(self) -> Outcome {
        if !self.found.deprecated {
            self.print(None, Step::Found { deprecated_folder: false });
        }
        let mut backoff = Backoff::up_to(LONGEST_PAUSE);
        loop {
            match self.attempt().await {
                End::For(outcome) => return outcome,
                End::Retry if self.stage.once => return Outcome::NeedsAttention,
                End::Retry => tokio::time::sleep(backoff.pause()).await,
            }
        }
    }

    async fn attempt(&self) -> End {
        let (found, rules) = (&self.found, self.stage.rules);
        let info = match self.ask().await {
            Ok(info) => info,
            // The old folder is full of drivers' endpoints, and of dead sockets that nobody clears.
            Err(silence)
                if found.deprecated
                    && (silence == Silence::NotAPlugin
                        || !found.alive
                        || (self.stage.once && rules == Rules::Today)) =>
            {
                return End::For(Outcome::Fine);
            }
            Err(_) if found.deprecated && rules == Rules::Today => return End::Retry,
            Err(silence) => {
                let reason =
                    if found.alive { silence.to_string() } else { "the socket is dead".into() };
                self.print(None, Step::Failed { reason });
                return End::Retry;
            }
        };
        let print = |step| self.print(Some(&info.name), step);
        if found.deprecated {
            self.print(None, Step::Found { deprecated_folder: true });
        }
        print(Step::Info {
            r#type: info.kind.clone(),
            versions: info.versions.clone(),
            endpoint: info.endpoint.display().to_string(),
        });
        if found.deprecated && rules == Rules::Today {
            print(Step::Ignored {
                reason:
                    "no kubelet since 1.16 looks in this folder; use plugins_registry, or --legacy"
                        .into(),
            });
            return End::For(Outcome::NeedsAttention);
        }

        let accepted = match rules::validate(&info, rules, found.deprecated)
            .and_then(|accepted| self.claim(&info, accepted))
        {
            Ok(accepted) => accepted,
            Err(reason) => {
                self.notify(&info, Err(reason)).await;
                return End::Retry;
            }
        };
        print(Step::Validated { version: handlers::version(&accepted) });
        let result = handlers::register(&info, &accepted, &print)
            .await
            .map_err(|error| format!("{error:#}"));
        if result.is_err() {
            self.stage.registered.borrow_mut().remove(&found.path);
        }
        let well = self.notify(&info, result).await
            && (accepted != Accepted::Device
                || handlers::list_devices(&info, self.stage.once, &print).await);
        End::For(Outcome::attention_if(!well))
    }

    /// Like the kubelet's dial, this bears with a socket that is bound and not listening yet.
    async fn ask(&self) -> Result<Info, Silence> {
        let deadline = Instant::now() + handlers::DIAL_PATIENCE;
        loop {
            match plugin_info::ask(&self.found.path).await {
                Err(Silence::NoAnswer(how))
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

    /// Takes the plugin's name, which a CSI driver gets from another only with a higher version.
    fn claim(&self, info: &Info, accepted: Accepted) -> Result<Accepted, String> {
        let mut registered = self.stage.registered.borrow_mut();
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
        let told = grpc::within(NOTIFY_PATIENCE, plugin.notify_registration_status(status)).await;
        let well = verdict.is_ok() && told.is_ok();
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
        well
    }

    fn print(&self, name: Option<&str>, step: Step) {
        self.stage.printer.print(&self.found.path, name, &step);
    }
}
