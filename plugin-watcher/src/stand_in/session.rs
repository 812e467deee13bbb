//! Takes one socket through registration.

use std::cell::{Cell, RefCell};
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
use super::step::Step;
use crate::cli::StandIn;
use crate::rules::{self, Accepted, Rules};

// The kubelet's own limits.
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(122);

/// What all sessions share.
pub struct Shared {
    pub options: StandIn,
    /// Whether the reader of the output has gone, so that there is no point in going on.
    pub is_closed: Cell<bool>,
    /// The registered plugins, by the paths of their sockets.
    pub registered: RefCell<HashMap<PathBuf, Plugin>>,
}

impl Shared {
    fn print(&self, socket: &Path, name: Option<&str>, step: &Step) {
        self.is_closed.set(step.print(self.options.output, socket, name).is_err());
    }

    /// Like the kubelet, this goes by name, so a newer CSI or device plugin of that name goes too.
    pub fn deregister(&self, socket: &Path) {
        let mut registered = self.registered.borrow_mut();
        let Some(gone) = registered.remove(socket) else { return };
        self.print(socket, Some(&gone.name), &Step::Deregistered);
        let has_same_name = |other: &Plugin| {
            other.name == gone.name
                && matches!(
                    (&gone.accepted, &other.accepted),
                    (Accepted::Csi(_), Accepted::Csi(_)) | (Accepted::Device, Accepted::Device)
                )
        };
        for (socket, other) in registered.extract_if(|_, other| has_same_name(other)) {
            self.print(&socket, Some(&other.name), &Step::Deregistered);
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
                Attempt::Retry if self.shared.options.once => return Outcome::NeedsAttention,
                Attempt::Retry => tokio::time::sleep(backoff.pause()).await,
            }
        }
    }

    async fn attempt(&self) -> Attempt {
        let (found, StandIn { legacy, once, .. }) = (&self.found, self.shared.options);
        let is_ignored = found.is_deprecated && !legacy;
        let info = match self.ask().await {
            Ok(info) => info,
            // The old folder is full of drivers' endpoints, and of dead sockets that nobody clears.
            Err(error)
                if found.is_deprecated && (error == GetInfoError::NotAPlugin || !found.is_live) =>
            {
                return Attempt::Done(Outcome::Fine);
            }
            Err(_) if is_ignored && once => return Attempt::Done(Outcome::Fine),
            Err(_) if is_ignored => return Attempt::Retry,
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
        if is_ignored {
            let reason =
                "no kubelet since 1.16 looks in this folder; use plugins_registry, or --legacy";
            print(Step::Ignored { reason: reason.into() });
            return Attempt::Done(Outcome::NeedsAttention);
        }

        let accepted = match self.validate(&info) {
            Ok(accepted) => accepted,
            Err(reason) => {
                self.notify(&info, Some(reason)).await;
                return Attempt::Retry;
            }
        };
        print(Step::Validated { version: accepted.to_string() });
        let failure = handlers::register(&info, &accepted, &print).await.err();
        if failure.is_some() {
            self.shared.registered.borrow_mut().remove(&found.path);
        }
        let is_ok = self.notify(&info, failure.map(|error| format!("{error:#}"))).await
            && (accepted != Accepted::Device || handlers::list_devices(&info, once, &print).await);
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

    /// Checks the plugin and reserves its name. A CSI driver can take that from another only with a higher version.
    fn validate(&self, info: &Info) -> Result<Accepted, String> {
        let rules = if self.shared.options.legacy { Rules::Legacy } else { Rules::Current };
        let accepted = rules::validate(info, rules, self.found.is_deprecated)?;
        let mut registered = self.shared.registered.borrow_mut();
        for (socket, other) in registered.iter().filter(|(_, other)| other.name == info.name) {
            if let (Accepted::Csi(new), Accepted::Csi(old)) = (&accepted, &other.accepted)
                && new <= old
            {
                let socket = socket.display();
                return Err(format!("{socket} has this name already, with version {old}"));
            }
        }
        let plugin = Plugin { name: info.name.clone(), accepted: accepted.clone() };
        registered.insert(self.found.path.clone(), plugin);
        Ok(accepted)
    }

    /// Tells the plugin its verdict, and returns whether it is registered and knows it.
    async fn notify(&self, info: &Info, refusal: Option<String>) -> bool {
        let (plugin_registered, error) = (refusal.is_none(), refusal.clone().unwrap_or_default());
        let mut plugin = RegistrationClient::new(grpc::channel(&self.found.path));
        let call =
            plugin.notify_registration_status(RegistrationStatus { plugin_registered, error });
        let told = grpc::within(NOTIFY_TIMEOUT, call).await;
        let print = |step| self.print(Some(&info.name), step);
        print(refusal.map_or(Step::Registered, |reason| Step::Refused { reason }));
        if let Err(error) = &told {
            print(Step::Failed { reason: format!("NotifyRegistrationStatus: {error:#}") });
        }
        plugin_registered && told.is_ok()
    }

    fn print(&self, name: Option<&str>, step: Step) {
        self.shared.print(&self.found.path, name, &step);
    }
}
