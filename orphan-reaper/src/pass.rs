//! One pass over the node. It gathers the facts, gives each file and folder its age, and has `decide`
//! judge it.
//!
//! The disk is read before the runtime and the API server are asked. So a pod that starts in between
//! is in their answers, and its new files cannot be taken for leftovers.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use common::api::Credential;
use common::problem::Problem;
use common::program::Context;

use crate::ages::Ages;
use crate::cli::Settings;
use crate::code::Code;
use crate::decide::cni::{Fault, Owners};
use crate::decide::cni_config::Outage;
use crate::decide::orphan::{self, ORPHAN_REASON, Orphan};
use crate::decide::pods::{self, FolderState};
use crate::decide::{self, remaining, safe_mode};
use crate::disk::{self, FileStamp};
use crate::known_pods::KnownPods;
use crate::look::cni::{self, CniFile};
use crate::look::folder::{self, Volume};
use crate::look::mounts::Mounts;
use crate::look::runtime::{self, Activity, Runtime, network};
use crate::look::{
    self, Kind, Leftover, Unreadable, cluster, cni_config, credential, refusal, state,
};
use crate::saved_config;
use crate::scope::Scope;
use crate::verdict::Verdict;

/// The kubelet is down for a few seconds in every boot. That is not worth a search of the journal.
const KUBELET_START_TIME: Duration = Duration::from_secs(5);

/// A file or a pod folder, with the verdict on it.
#[derive(Debug)]
pub struct Entry {
    pub kind: Kind,
    pub path: PathBuf,
    pub verdict: Verdict,
    pub pod: Option<PodFolder>,
}

#[derive(Debug)]
pub struct PodFolder {
    /// `NAMESPACE/NAME`.
    pub name: Option<String>,
    pub state: FolderState,
    pub volumes: Vec<Volume>,
}

/// What kept a pass from judging everything.
#[derive(Debug, Default)]
pub struct Gaps {
    pub unreadable: Vec<Problem>,
    /// Why orphaned pod folders could not be told from those in use.
    pub pods_unknown: Option<Problem>,
    /// Whether something cannot be judged until the runtime answers, or the kubelet has tried to start.
    pub retry_soon: bool,
}

/// Makes passes, and keeps what must be remembered between them.
pub struct Inspector<'a> {
    pub context: &'a Context,
    pub settings: &'a Settings,
    pub node: String,
    pub credential: Credential,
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

    /// Gives each entry to `handle` as soon as it is judged, so that no action rests on old facts.
    pub async fn pass(&mut self, scope: Scope, handle: impl AsyncFnMut(Entry)) -> Gaps {
        let (settings, pods) = (self.settings, self.settings.kubelet.pods());
        let mut unreadable = Unreadable::default();
        let mut leftovers = credential::torn(&settings.kubelet, &mut unreadable);
        leftovers.extend(state::of_node(&settings.kubelet, &mut unreadable));
        let cni_files = cni::files(&settings.cni_root, &mut unreadable);
        let opened = unreadable.check(disk::open_root(&pods), &pods);
        let folders = opened.as_ref().map(|opened| folder::list(opened.as_fd())).transpose();
        let folders = unreadable.check(folders, &pods);

        let known =
            KnownPods::ask(settings, &self.credential, &self.node, scope, folders.as_deref()).await;
        if matches!(known.runtime, Runtime::Absent) {
            self.older_than_runtime = cni_files.iter().map(|file| file.stamp).collect();
        }
        let mut pass = Pass {
            safe_mode: self.context.safe_mode.reason().is_some(),
            inspector: self,
            scope,
            known: &known,
            now: Instant::now(),
            activity: runtime::activity(settings, &known.runtime),
            unreadable: &mut unreadable,
            names_in_logs: None,
            handle,
        };
        pass.leftovers(leftovers).await;
        pass.cni_files(&cni_files).await;
        // These two rest on the word of the runtime and the kubelet, which the boot pass comes before.
        let mut retry_soon = known.sandboxes().is_none() && !cni_files.is_empty();
        if scope != Scope::Boot {
            retry_soon |= pass.network_config().await;
            retry_soon |= pass.refused_state().await;
        }
        if let Some((opened, folders)) = opened.zip(folders) {
            let result = pass.pod_folders(opened.as_fd(), &folders).await;
            unreadable.check(result, &pods);
        }
        self.ages.end_pass();
        Gaps { unreadable: unreadable.0, pods_unknown: known.failure, retry_soon }
    }
}

struct Pass<'a, 'b, H> {
    inspector: &'a mut Inspector<'b>,
    scope: Scope,
    safe_mode: bool,
    known: &'a KnownPods,
    /// When `known` was asked. Later time does not count towards a grace period.
    now: Instant,
    activity: Activity,
    unreadable: &'a mut Unreadable,
    /// This is read when it is first needed.
    names_in_logs: Option<HashMap<String, String>>,
    handle: H,
}

impl<H: AsyncFnMut(Entry)> Pass<'_, '_, H> {
    async fn leftovers(&mut self, leftovers: Vec<Leftover>) {
        for leftover in leftovers {
            // A kubelet may have started since the pass began.
            if !self.activity.is_busy() {
                self.activity = runtime::activity(self.inspector.settings, &self.known.runtime);
            }
            let path = leftover.base.join(&leftover.path);
            if let Some(age) = self.age(&path, leftover.file.as_ref().map(|file| file.stamp))
                && let Some(verdict) = decide::torn::judge(&leftover, &self.activity, age)
            {
                let verdict = decide::settle(verdict, &self.activity, age);
                self.hand_over(Entry { kind: leftover.kind, path, verdict, pod: None }).await;
            }
        }
    }

    async fn cni_files(&mut self, files: &[CniFile]) {
        let (settings, listed) = (self.inspector.settings, self.known.sandboxes());
        let (root, default) =
            (&settings.cni_root, cni_config::default_network(&settings.cni_config));
        let owners = Owners::of(files, self.unreadable, listed, default.as_deref());
        for file in files {
            let (path, stamp) = (root.join(&file.path), Some(file.stamp));
            let verdict = match (owners.fault(file, listed), listed) {
                (Some(Fault::Torn), _) => {
                    let Some(age) = self.age(&path, stamp) else { continue };
                    decide::settle(
                        owners.judge_torn(root, file, &self.activity),
                        &self.activity,
                        age,
                    )
                }
                (Some(Fault::TornUnknownOwner), _) => decide::cni::torn_of_unknown_owner(&path),
                (Some(Fault::Stale), Some(runtime)) => {
                    // This is the real age for `status` too: a new lease is most often a starting pod's.
                    let Some(age) = self.inspector.ages.see(&path, stamp, self.now) else {
                        continue;
                    };
                    let is_older = self.inspector.older_than_runtime.contains(&file.stamp)
                        || runtime.started.is_some_and(|started| file.stamp.changed < started);
                    decide::cni::judge_stale(root, file, runtime, is_older, age, settings.cni_grace)
                }
                _ => continue,
            };
            self.hand_over(Entry { kind: file.kind, path, verdict, pod: None }).await;
        }
    }

    /// Returns whether a torn file may be keeping the network down.
    async fn network_config(&mut self) -> bool {
        let Settings { cni_config: folder, runtime, grace, kubelet, .. } = self.inspector.settings;
        let found = cni_config::read(folder);
        if found.torn.is_empty() {
            return false;
        }
        // A torn file does no harm if the runtime skips it, or reads another folder.
        let is_ready = match self.known.runtime {
            Runtime::Answered(_) => network::is_ready(&runtime.candidates()).await,
            Runtime::Absent | Runtime::Unreachable(_) => None,
        };
        let pods_can_start = is_ready == Some(false)
            && kubelet.is_running().unwrap_or(false)
            && cluster::ask(&self.inspector.credential, &self.inspector.node).await.is_ok();
        let waited = if pods_can_start { self.age(folder, None) } else { None };
        let saved = saved_config::read();
        let outage = Outage { folder, found: &found, saved: saved.as_ref(), grace: *grace, waited };
        for file in &found.torn {
            let path = folder.join(&file.path);
            let Some(age) = self.age(&path, Some(file.stamp)) else { continue };
            let verdict = match is_ready {
                Some(true) => Verdict::Keep("it is torn, but the runtime has a network".into()),
                None => Verdict::Keep("it is torn, and the runtime has not answered".into()),
                Some(false) => {
                    let verdict = outage.judge(file, cni_config::opened_by(&path));
                    let verdict = self.limit_repeats(Code::TornCniConfig, &path, verdict);
                    decide::settle(verdict, &self.activity, age)
                }
            };
            self.hand_over(Entry { kind: Kind::CniConfig, path, verdict, pod: None }).await;
        }
        is_ready != Some(true)
    }

    /// Returns whether the kubelet is not up yet, and so may be about to refuse its state.
    async fn refused_state(&mut self) -> bool {
        let settings = self.inspector.settings;
        if !refusal::may_have_happened(&settings.kubelet) {
            return false;
        }
        let down_for = self.age(settings.kubelet.root(), None);
        if self.scope == Scope::Routine && down_for.is_some_and(|age| age < KUBELET_START_TIME) {
            return true;
        }
        if let Some(refused) = refusal::find(&settings.kubelet).await {
            let root = settings.kubelet.root();
            let path = root.join(&refused.file.path);
            let activity = runtime::activity_of_pods(settings, &self.known.runtime);
            let verdict = decide::refusal::judge(root, &refused, &activity);
            let verdict = self.limit_repeats(Code::RefusedKubeletState, &path, verdict);
            self.hand_over(Entry { kind: Kind::KubeletState, path, verdict, pod: None }).await;
        }
        true
    }

    fn limit_repeats(&self, code: Code, path: &Path, verdict: Verdict) -> Verdict {
        let program = self.inspector.context.reporter.program();
        decide::limit_repeats(path, verdict, look::repairs_in_this_boot(program, code))
    }

    /// `opened` is the kubelet's `pods/`, and `uids` are the folders in it.
    async fn pod_folders(&mut self, opened: BorrowedFd<'_>, uids: &[OsString]) -> io::Result<()> {
        let Settings { kubelet, grace, unmount, .. } = self.inspector.settings;
        let pods = kubelet.pods();
        let mut mounts = Mounts::under(&pods)?;
        let in_use = self.unaccounted_volumes(opened, uids);
        for uid in uids {
            tokio::task::consume_budget().await;
            let (path, state) = (pods.join(uid), self.folder_state(uid));
            let is_orphan = state == FolderState::Orphan;
            let orphaned_for = if is_orphan { self.age(&path, None) } else { None };
            let is_due = orphaned_for.is_some_and(|age| age >= *grace);
            // An orphan's torn files need no verdict of their own if the whole folder is about to go. Nor do
            // they while pods run: they could only be reported, and the folder goes after its grace period.
            let goes_whole = is_orphan && (self.activity.is_busy() || (is_due && !self.safe_mode));
            if !goes_whole {
                let leftovers = state::of_pod(&pods, opened, uid, self.unreadable);
                self.leftovers(leftovers).await;
            }

            let is_overdue = self.known.is_deletion_overdue(uid);
            let (verdict, volumes) = match orphaned_for.and_then(|age| remaining(*grace, age)) {
                Some(left) => (Verdict::Wait(left, ORPHAN_REASON.into()), Vec::new()),
                // Scanning a folder is costly, so the daemon skips those of ordinary pods.
                None if !is_due && !is_overdue && self.scope != Scope::Status => continue,
                None => {
                    let contents = folder::scan(kubelet, opened, uid);
                    let verdict = match state {
                        _ if is_overdue && pods::has_lost_volume_records(&contents.volumes) => {
                            let name = self.name(uid).unwrap_or_default();
                            Verdict::Report(pods::stuck_without_record(&path, &name))
                        }
                        FolderState::Kept(why) => Verdict::Keep(why.into()),
                        FolderState::Unknown => {
                            Verdict::Keep("the runtime or the API server has not answered".into())
                        }
                        FolderState::Orphan => {
                            let (mounts, in_use) = (&mounts.of(uid)?, &in_use);
                            Orphan { pods: &pods, uid, contents: &contents, mounts, in_use }
                                .judge(*unmount)
                        }
                    };
                    (verdict, contents.volumes)
                }
            };
            let pod = Some(PodFolder { name: self.name(uid), state, volumes });
            self.hand_over(Entry { kind: Kind::PodFolder, path, verdict, pod }).await;
        }
        Ok(())
    }

    async fn hand_over(&mut self, mut entry: Entry) {
        if self.safe_mode {
            entry.verdict = safe_mode::restrict(&entry.path, entry.verdict);
        }
        (self.handle)(entry).await;
        // The action may have blocked the thread. This lets a signal or the boot pass's time limit act.
        tokio::task::yield_now().await;
    }

    /// How long `path` has been a leftover. `None` means that this run ignores it: see [`Ages::close`].
    fn age(&mut self, path: &Path, stamp: Option<FileStamp>) -> Option<Duration> {
        match self.scope {
            Scope::Status => Some(Duration::MAX),
            _ => self.inspector.ages.see(path, stamp, self.now),
        }
    }

    /// The entries of the Node's `volumesInUse` that no existing pod's CSI record explains.
    fn unaccounted_volumes(&self, pods: BorrowedFd<'_>, uids: &[OsString]) -> Vec<String> {
        let mut left = self.known.volumes_in_use().to_vec();
        for uid in uids {
            if !left.is_empty() && self.known.folder_state(uid) != FolderState::Orphan {
                let volumes = folder::scan(&self.inspector.settings.kubelet, pods, uid).volumes;
                let names: Vec<_> = volumes.iter().filter_map(orphan::name_in_use).collect();
                left.retain(|name| !names.contains(name));
            }
        }
        left
    }

    fn folder_state(&mut self, uid: &OsStr) -> FolderState {
        match self.known.folder_state(uid) {
            FolderState::Orphan => {
                pods::orphan_unless_static(self.name(uid).as_deref(), &self.inspector.node)
            }
            other => other,
        }
    }

    fn name(&mut self, uid: &OsStr) -> Option<String> {
        let uid = uid.to_str()?;
        let in_logs =
            || self.names_in_logs.get_or_insert_with(folder::names_in_logs).get(uid).cloned();
        self.known.name(uid).or_else(in_logs)
    }
}
