//! Gathers the facts for a pass, and keeps what must be remembered between passes.
//!
//! The disk is read before the runtime and the API server are asked. So a pod that starts in between
//! is in their answers, and its new files cannot be taken for leftovers.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::time::Instant;

use common::api::{self, Credential};
use common::problem::Problem;
use common::program::Context;

use crate::ages::Ages;
use crate::cli::Settings;
use crate::disk::{self, FileStamp};
use crate::known_pods::KnownPods;
use crate::look::runtime::{self, Runtime};
use crate::look::{Unreadable, cni, credential, folder, state};
use crate::pass::{Entry, Pass};
use crate::scope::Scope;

/// What kept a pass from judging everything.
#[derive(Debug)]
pub struct Gaps {
    pub unreadable: Unreadable,
    /// Why orphaned pod folders could not be told from those in use.
    pub pods_unknown: Option<Problem>,
    /// Whether there are CNI files that cannot be judged until the runtime answers.
    pub awaits_runtime: bool,
}

pub struct Inspector<'a> {
    context: &'a Context,
    settings: &'a Settings,
    node: String,
    credential: Credential,
    pub ages: Ages,
    /// The CNI files that were seen while no runtime ran. Unlike their dates, this needs no correct clock.
    older_than_runtime: HashSet<FileStamp>,
}

impl<'a> Inspector<'a> {
    pub fn new(context: &'a Context, settings: &'a Settings) -> anyhow::Result<Self> {
        Ok(Self {
            context,
            settings,
            node: settings.node.resolve()?,
            credential: Credential::new(&context.reporter, &settings.api.kubeconfig),
            ages: Ages::default(),
            older_than_runtime: HashSet::new(),
        })
    }

    /// Starts to keep the daemon's condition and events on the Node, with the same credential.
    pub fn report_on_node(&self) {
        api::report_on_node(self.context, &self.credential, &self.node);
    }

    /// Gives each entry to `handle` as soon as it is judged, so that no action rests on old facts.
    pub async fn pass(&mut self, scope: Scope, handle: impl AsyncFnMut(Entry)) -> Gaps {
        let (settings, kubelet) = (self.settings, &self.settings.kubelet);
        let mut unreadable = Unreadable::default();
        let torn = state::of_node(kubelet, &mut unreadable);
        let credentials = credential::torn(kubelet, &mut unreadable);
        let temporary = state::temporary_files(kubelet, &mut unreadable);
        let cni_files = cni::files(&settings.cni_root, &mut unreadable);
        let pods = unreadable.check(disk::open_root(&kubelet.pods()), || kubelet.pods());
        let folders = pods.as_ref().map(|pods| folder::list(pods.as_fd())).transpose();
        let folders = unreadable.check(folders, || kubelet.pods());

        let known =
            KnownPods::ask(settings, &self.credential, &self.node, scope, folders.as_deref()).await;
        if matches!(known.runtime, Runtime::Absent) {
            self.older_than_runtime = cni_files.iter().map(|file| file.stamp).collect();
        }
        let mut pass = Pass {
            settings,
            node: &self.node,
            scope,
            safe_mode: self.context.safe_mode.reason().is_some(),
            known: &known,
            ages: &mut self.ages,
            now: Instant::now(),
            activity: runtime::activity(settings, &known.runtime),
            unreadable: &mut unreadable,
            names_in_logs: None,
            handle,
        };
        pass.credentials(credentials).await;
        pass.torn_files(torn).await;
        pass.temporary_files(temporary).await;
        pass.cni_files(&cni_files, &self.older_than_runtime).await;
        if let Some((pods, folders)) = pods.zip(folders) {
            let result = pass.pod_folders(pods.as_fd(), &folders).await;
            unreadable.check(result, || kubelet.pods());
        }
        self.ages.end_pass();
        let awaits_runtime = known.sandboxes().is_none() && !cni_files.is_empty();
        Gaps { unreadable, pods_unknown: known.failure, awaits_runtime }
    }
}
