//! What the runtime and the API server say, as far as each can be believed.

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use common::api::Credential;
use common::text;

use crate::cli::Settings;
use crate::decide::pods::{self, Standing};
use crate::look::cluster::{self, Cluster};
use crate::look::runtime::{self, Runtime, Sandboxes};
use crate::pass::Scope;

/// Well inside the unit's start time-out.
const EARLY_PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Witnesses {
    pub runtime: Runtime,
    runtime_is_the_kubelets: bool,
    cluster: Option<Cluster>,
    /// Why one of them is missing, if a pod's folder needs it.
    pub failure: Option<String>,
}

impl Witnesses {
    /// `folders` are those in `pods/`, if that exists.
    pub async fn hear(
        settings: &Settings,
        (credential, node): (&Credential, &str),
        scope: Scope,
        folders: Option<&[OsString]>,
    ) -> Self {
        let patience = if scope == Scope::Early { EARLY_PATIENCE } else { PATIENCE };
        let runtime = runtime::ask(settings, patience).await;
        let mut heard =
            Self { runtime, runtime_is_the_kubelets: false, cluster: None, failure: None };
        let sandboxes = match &heard.runtime {
            _ if scope == Scope::Early => return heard,
            Runtime::Answered(sandboxes) => Ok(sandboxes),
            Runtime::Silent(why) => Err(format!("the runtime does not answer ({why})")),
            Runtime::Absent => {
                Err("no runtime serves its socket; start it, or set --runtime-endpoint".into())
            }
        };
        let known = sandboxes.as_ref().ok().copied();
        let in_doubt = |uid: &OsString| match scope {
            Scope::Routine => pods::standing(uid, known, None) == Standing::Unknown,
            _ => !pods::may_be_static(&uid.to_string_lossy()),
        };
        let is_needed = folders.unwrap_or_default().iter().any(in_doubt);
        let wants_names = scope == Scope::Status && !folders.unwrap_or_default().is_empty();
        if is_needed && known.is_some() || wants_names {
            match cluster::ask(credential, node).await {
                Ok(cluster) => heard.cluster = Some(cluster),
                Err(error) => heard.failure = Some(text::causes(error.as_ref())),
            }
        }
        match sandboxes {
            Ok(sandboxes) if pods::is_the_kubelets(sandboxes, heard.cluster.as_ref(), folders) => {
                heard.runtime_is_the_kubelets = true;
            }
            Ok(_) => {
                let doubt = "the runtime knows none of the node's pods; check --runtime-endpoint";
                heard.failure.get_or_insert(doubt.into());
            }
            Err(why) => heard.failure = Some(why),
        }
        heard.failure = heard.failure.filter(|_| is_needed);
        heard
    }

    /// The sandboxes, if the kubelet's own runtime has listed them.
    pub fn sandboxes(&self) -> Option<&Sandboxes> {
        match &self.runtime {
            Runtime::Answered(sandboxes) if self.runtime_is_the_kubelets => Some(sandboxes),
            _ => None,
        }
    }

    pub fn standing(&self, uid: &OsStr) -> Standing {
        pods::standing(uid, self.sandboxes(), self.cluster.as_ref())
    }

    pub fn is_overdue(&self, uid: &OsStr) -> bool {
        let listed = self.cluster.as_ref().and_then(|cluster| cluster.pods.get(uid.to_str()?));
        listed.is_some_and(|pod| pod.overdue)
    }

    pub fn volumes_in_use(&self) -> &[String] {
        self.cluster.as_ref().map_or(&[], |cluster| &cluster.volumes_in_use)
    }

    pub fn name(&self, uid: &str) -> Option<String> {
        let listed = self.cluster.as_ref().and_then(|cluster| cluster.pods.get(uid));
        listed.map(|pod| &pod.name).or_else(|| self.sandboxes()?.pods.get(uid)).cloned()
    }
}
