//! One pass over the facts. It gives each file and folder its age, and has `decide` judge it.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::ages::Ages;
use crate::cli::Settings;
use crate::decide::cni::{Fault, Owners};
use crate::decide::orphan::{self, ORPHAN_REASON, Orphan};
use crate::decide::pods::{self, FolderState};
use crate::decide::{self, remaining, safe_mode};
use crate::disk::FileStamp;
use crate::known_pods::KnownPods;
use crate::look::cni::{self, CniFile};
use crate::look::credential::TornCredential;
use crate::look::folder::{self, Volume};
use crate::look::mounts::Mounts;
use crate::look::runtime::{self, Activity};
use crate::look::state::{self, TornFile};
use crate::look::{Kind, Unreadable};
use crate::scope::Scope;
use crate::verdict::Verdict;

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

pub struct Pass<'a, H> {
    pub settings: &'a Settings,
    pub node: &'a str,
    pub scope: Scope,
    pub safe_mode: bool,
    pub known: &'a KnownPods,
    pub ages: &'a mut Ages,
    /// When `known` was asked. Later time does not count towards a grace period.
    pub now: Instant,
    pub activity: Activity,
    pub unreadable: &'a mut Unreadable,
    /// This is read when it is first needed.
    pub names_in_logs: Option<HashMap<String, String>>,
    pub handle: H,
}

impl<H: AsyncFnMut(Entry)> Pass<'_, H> {
    pub async fn credentials(&mut self, credentials: Vec<TornCredential>) {
        for torn in credentials {
            let stamp = torn.file.as_ref().map(|file| file.stamp);
            let Some(age) = self.age(&torn.path(), stamp) else { continue };
            let verdict = decide::credential::judge(&torn, &self.activity, age);
            self.handle_file(torn.kind, torn.path(), verdict).await;
        }
    }

    pub async fn temporary_files(&mut self, files: Vec<(PathBuf, FileStamp)>) {
        let root = self.settings.kubelet.root();
        for (file, stamp) in files {
            self.refresh_activity();
            let (path, judge) = (root.join(&file), decide::torn::judge_temporary);
            if let Some(age) = self.age(&path, Some(stamp))
                && let Some(verdict) = judge(root, &file, stamp, &self.activity, age)
            {
                let verdict = self.hold_in_safe_mode(&path, verdict);
                self.handle_file(Kind::KubeletTemporaryFile, path, verdict).await;
            }
        }
    }

    pub async fn torn_files(&mut self, files: Vec<TornFile>) {
        for torn in files {
            self.refresh_activity();
            let Some(age) = self.age(&torn.path(), Some(torn.file.stamp)) else { continue };
            let verdict = decide::torn::judge(&torn, &self.activity, age);
            self.handle_file(torn.kind, torn.path(), verdict).await;
        }
    }

    pub async fn cni_files(&mut self, files: &[CniFile], older_than_runtime: &HashSet<FileStamp>) {
        let (root, listed) = (&self.settings.cni_root, self.known.sandboxes());
        let default = cni::default_network(&self.settings.cni_config);
        let owners = Owners::of(files, self.unreadable, listed, default.as_deref());
        for file in files {
            let Some(fault) = owners.fault(file, listed) else { continue };
            let path = root.join(&file.path);
            let verdict = match (fault, listed) {
                (Fault::Torn, _) => {
                    let Some(age) = self.age(&path, Some(file.stamp)) else { continue };
                    owners.judge_torn(root, file, &self.activity, age)
                }
                (Fault::TornUnknownOwner, _) => decide::cni::torn_of_unknown_owner(&path),
                (Fault::Stale, Some(runtime)) => {
                    // This is the real age for `status` too: a new lease is most often a starting pod's.
                    let Some(age) = self.ages.see(&path, Some(file.stamp), self.now) else {
                        continue;
                    };
                    let is_older = older_than_runtime.contains(&file.stamp)
                        || runtime.started.is_some_and(|started| file.stamp.changed < started);
                    let grace = self.settings.cni_grace;
                    let stale = decide::cni::judge_stale(root, file, runtime, is_older, age, grace);
                    self.hold_in_safe_mode(&path, stale)
                }
                (Fault::Stale, None) => continue,
            };
            self.handle_file(file.kind, path, verdict).await;
        }
    }

    /// `opened` is the kubelet's `pods/`, and `folders` are the names in it.
    pub async fn pod_folders(
        &mut self,
        opened: BorrowedFd<'_>,
        folders: &[OsString],
    ) -> io::Result<()> {
        let (kubelet, pods) = (&self.settings.kubelet, self.settings.kubelet.pods());
        let mut mounts = Mounts::under(&pods)?;
        let in_use = self.unaccounted_volumes(opened, folders);
        for uid in folders {
            tokio::task::consume_budget().await;
            let (path, state) = (pods.join(uid), self.folder_state(uid));
            let orphaned_for =
                if state == FolderState::Orphan { self.age(&path, None) } else { None };
            let is_due = orphaned_for.is_some_and(|age| age >= self.settings.grace);
            if !self.leaves_torn_files_to_the_folder(state, is_due) {
                self.torn_files_of_pod(opened, uid).await;
            }

            if let Some(left) = orphaned_for.and_then(|age| remaining(self.settings.grace, age)) {
                let verdict = Verdict::Wait(left, ORPHAN_REASON.into());
                self.handle_folder(uid, state, Vec::new(), verdict).await;
                continue;
            }
            // Scanning a folder is costly, so the daemon skips those of ordinary pods.
            let is_overdue = self.known.is_deletion_overdue(uid);
            if !is_due && !is_overdue && self.scope != Scope::Status {
                continue;
            }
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
                    let mounts = mounts.of(uid)?;
                    Orphan { pods: &pods, uid, contents: &contents, mounts, in_use: &in_use }
                        .judge(self.settings.unmount)
                }
            };
            self.handle_folder(uid, state, contents.volumes, verdict).await;
        }
        Ok(())
    }

    /// An orphan's torn files need no verdict of their own if the whole folder is about to go. Nor do they
    /// while pods run: they could only be reported, and the folder goes after its grace period anyway.
    fn leaves_torn_files_to_the_folder(&self, state: FolderState, is_due: bool) -> bool {
        let pods_may_run = matches!(self.activity, Activity::Busy(_));
        state == FolderState::Orphan && (pods_may_run || (is_due && !self.safe_mode))
    }

    async fn torn_files_of_pod(&mut self, opened: BorrowedFd<'_>, uid: &OsStr) {
        let pods = self.settings.kubelet.pods();
        let damage = state::of_pod(&pods, opened, uid, self.unreadable);
        self.torn_files(damage.torn).await;
        for volume in damage.unrecorded {
            self.refresh_activity();
            let (path, judge) = (pods.join(&volume), decide::torn::judge_unrecorded);
            if let Some(age) = self.age(&path, None)
                && let Some(verdict) = judge(&pods, &volume, &self.activity, age)
            {
                self.handle_file(Kind::VolumeRecord, path, verdict).await;
            }
        }
    }

    async fn handle_file(&mut self, kind: Kind, path: PathBuf, mut verdict: Verdict) {
        if self.safe_mode {
            verdict = safe_mode::keep_originals(&path, verdict);
        }
        (self.handle)(Entry { kind, path, verdict, pod: None }).await;
        // The action may have blocked the thread. This lets a signal or the boot pass's time limit act.
        tokio::task::yield_now().await;
    }

    async fn handle_folder(
        &mut self,
        uid: &OsStr,
        state: FolderState,
        volumes: Vec<Volume>,
        verdict: Verdict,
    ) {
        let path = self.settings.kubelet.pods().join(uid);
        let verdict = self.hold_in_safe_mode(&path, verdict);
        let pod = Some(PodFolder { name: self.name(uid), state, volumes });
        (self.handle)(Entry { kind: Kind::PodFolder, path, verdict, pod }).await;
    }

    fn hold_in_safe_mode(&self, path: &Path, verdict: Verdict) -> Verdict {
        if self.safe_mode { safe_mode::hold(path, verdict) } else { verdict }
    }

    /// How long `path` has been a leftover. `None` means that this run ignores it: see [`Ages::close`].
    fn age(&mut self, path: &Path, stamp: Option<FileStamp>) -> Option<Duration> {
        match self.scope {
            Scope::Status => Some(Duration::MAX),
            Scope::Boot | Scope::Routine | Scope::Once => self.ages.see(path, stamp, self.now),
        }
    }

    /// A kubelet may have started since the pass began.
    fn refresh_activity(&mut self) {
        if !matches!(self.activity, Activity::Busy(_)) {
            self.activity = runtime::activity(self.settings, &self.known.runtime);
        }
    }

    /// The entries of the Node's `volumesInUse` that no existing pod's CSI record explains.
    fn unaccounted_volumes(&self, pods: BorrowedFd<'_>, folders: &[OsString]) -> Vec<String> {
        let in_use = self.known.volumes_in_use();
        let mut left: HashSet<_> = in_use.iter().collect();
        for uid in folders {
            if !left.is_empty() && self.known.folder_state(uid) != FolderState::Orphan {
                let volumes = folder::scan(&self.settings.kubelet, pods, uid).volumes;
                for name in volumes.iter().filter_map(orphan::name_in_use) {
                    left.remove(&name);
                }
            }
        }
        in_use.iter().filter(|name| left.contains(name)).cloned().collect()
    }

    fn folder_state(&mut self, uid: &OsStr) -> FolderState {
        match self.known.folder_state(uid) {
            FolderState::Orphan => pods::orphan_unless_static(self.name(uid).as_deref(), self.node),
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
