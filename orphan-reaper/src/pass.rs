//! One look at everything, with a verdict on each thing as it is met.
//!
//! The disk is read before the witnesses are asked, so whatever is on it was made before they answered.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use common::api::Credential;

use crate::ages::Ages;
use crate::cli::Settings;
use crate::decide::cni::{Fault, Owners};
use crate::decide::pods::{ORPHAN, Orphan, Standing, stuck_without_record};
use crate::decide::{self, remaining, safe_mode};
use crate::disk::{self, Stamp};
use crate::look::cni::CniFile;
use crate::look::credential::TornCredential;
use crate::look::folder::{self, Volume};
use crate::look::mounts::Mounts;
use crate::look::runtime::{self, Activity, Runtime};
use crate::look::state::{self, Torn};
use crate::look::{Kind, Unreadable, cni, credential};
use crate::verdict::Verdict;
use crate::witnesses::Witnesses;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Torn files alone, with no API server: the boot waits for this.
    Early,
    /// Everything, but the API server is spared while the runtime knows every folder.
    Routine,
    Once,
    /// Every pod's folder in detail, and each verdict as it will be after its short wait.
    Status,
}

#[derive(Debug)]
pub struct Finding {
    pub kind: Kind,
    pub path: PathBuf,
    pub verdict: Verdict,
    pub pod: Option<PodFolder>,
}

#[derive(Debug)]
pub struct PodFolder {
    /// `NAMESPACE/NAME`.
    pub name: Option<String>,
    pub standing: Standing,
    pub volumes: Vec<Volume>,
}

/// What kept a pass from judging everything.
#[derive(Debug, Default)]
pub struct Gaps {
    pub unreadable: Unreadable,
    /// Why a witness is missing, if a pod's folder needed it.
    pub witness: Option<String>,
    /// Whether CNI files wait for the runtime's answer.
    pub awaits_runtime: bool,
}

/// What lasts from pass to pass.
pub struct Inspector<'a> {
    settings: &'a Settings,
    node: String,
    credential: Credential,
    pub ages: Ages,
    /// A settings file has a mistake, so nothing may be deleted.
    safe_mode: bool,
    /// The CNI files that we saw while no runtime ran. Unlike a date, this needs no right clock.
    before_runtime: HashSet<Stamp>,
}

impl<'a> Inspector<'a> {
    pub fn new(settings: &'a Settings) -> anyhow::Result<Self> {
        Ok(Self {
            settings,
            node: settings.node.resolve()?,
            credential: Credential::new(common::legacy::reporter(), &settings.api.kubeconfig),
            ages: Ages::default(),
            safe_mode: common::legacy::safe_mode::reason().is_some(),
            before_runtime: HashSet::new(),
        })
    }

    /// Hands each finding to `handle` at once, so that it is acted on while it is fresh.
    pub async fn pass(&mut self, scope: Scope, handle: impl AsyncFnMut(Finding)) -> Gaps {
        let settings = self.settings;
        let mut unreadable = Unreadable::default();
        let torn = state::of_node(&settings.kubelet, &mut unreadable);
        let credentials = credential::torn(&settings.kubelet, &mut unreadable);
        let temporary = state::temporary_files(&settings.kubelet, &mut unreadable);
        let cni_files = cni::files(&settings.cni_root, &mut unreadable);
        let pods =
            unreadable.note(disk::open_root(&settings.kubelet.pods()), || settings.kubelet.pods());
        let folders = pods.as_ref().map(|pods| folder::list(pods.as_fd())).transpose();
        let folders = unreadable.note(folders, || settings.kubelet.pods());

        let witnesses =
            Witnesses::hear(settings, (&self.credential, &self.node), scope, folders.as_deref())
                .await;
        if matches!(witnesses.runtime, Runtime::Absent) {
            self.before_runtime = cni_files.iter().map(|file| file.stamp).collect();
        }
        let mut pass = Pass {
            settings,
            node: &self.node,
            scope,
            safe_mode: self.safe_mode,
            witnesses: &witnesses,
            ages: &mut self.ages,
            now: Instant::now(),
            activity: runtime::activity(settings, &witnesses.runtime),
            gaps: Gaps { unreadable, witness: witnesses.failure.clone(), awaits_runtime: false },
            names_in_logs: None,
            handle,
        };
        pass.credentials(credentials).await;
        pass.torn_files(torn).await;
        pass.temporary_files(temporary).await;
        pass.cni_files(&cni_files, &self.before_runtime).await;
        if let Some((pods, folders)) = pods.zip(folders)
            && let Err(error) = pass.pod_folders(pods.as_fd(), &folders).await
        {
            pass.gaps.unreadable.0.push((settings.kubelet.pods(), error));
        }
        pass.ages.end_pass();
        pass.gaps
    }
}

struct Pass<'a, H> {
    settings: &'a Settings,
    node: &'a str,
    scope: Scope,
    safe_mode: bool,
    witnesses: &'a Witnesses,
    ages: &'a mut Ages,
    /// When the witnesses answered. Time that passes after that proves nothing.
    now: Instant,
    activity: Activity,
    gaps: Gaps,
    names_in_logs: Option<HashMap<String, String>>,
    handle: H,
}

impl<H: AsyncFnMut(Finding)> Pass<'_, H> {
    async fn file(&mut self, kind: Kind, path: PathBuf, verdict: Verdict) {
        let verdict = if self.safe_mode { safe_mode::keep_originals(verdict) } else { verdict };
        (self.handle)(Finding { kind, path, verdict, pod: None }).await;
        // Acting may have blocked, and a signal or the early pass's limit may be due.
        tokio::task::yield_now().await;
    }

    /// For what does not keep the node down.
    fn hold_in_safe_mode(&self, verdict: Verdict) -> Verdict {
        if self.safe_mode { safe_mode::hold(verdict) } else { verdict }
    }

    fn age(&mut self, path: &std::path::Path, stamp: Option<Stamp>) -> Option<Duration> {
        match self.scope {
            Scope::Status => Some(Duration::MAX),
            Scope::Early | Scope::Routine | Scope::Once => self.ages.see(path, stamp, self.now),
        }
    }

    /// A kubelet may have started since the pass began.
    fn refresh_activity(&mut self) {
        if !matches!(self.activity, Activity::Busy(_)) {
            self.activity = runtime::activity(self.settings, &self.witnesses.runtime);
        }
    }

    async fn credentials(&mut self, credentials: Vec<TornCredential>) {
        for torn in credentials {
            let stamp = torn.file.as_ref().map(|file| file.stamp);
            let Some(age) = self.age(&torn.path(), stamp) else { continue };
            let verdict = decide::credential::judge(&torn, &self.activity, age);
            self.file(torn.kind, torn.path(), verdict).await;
        }
    }

    async fn temporary_files(&mut self, files: Vec<(PathBuf, Stamp)>) {
        let root = self.settings.kubelet.root();
        for (file, stamp) in files {
            self.refresh_activity();
            let (path, judge) = (root.join(&file), decide::torn::judge_temporary);
            if let Some(age) = self.age(&path, Some(stamp))
                && let Some(verdict) = judge(root, (&file, stamp), &self.activity, age)
            {
                self.file(Kind::KubeletTemporaryFile, path, self.hold_in_safe_mode(verdict)).await;
            }
        }
    }

    async fn torn_files(&mut self, files: Vec<Torn>) {
        for torn in files {
            self.refresh_activity();
            let Some(age) = self.age(&torn.path(), Some(torn.file.stamp)) else { continue };
            self.file(torn.kind, torn.path(), decide::torn::judge(&torn, &self.activity, age))
                .await;
        }
    }

    async fn torn_files_of_pod(&mut self, opened: BorrowedFd<'_>, uid: &OsStr) {
        let pods = self.settings.kubelet.pods();
        let damage = state::of_pod(&pods, opened, uid, &mut self.gaps.unreadable);
        self.torn_files(damage.torn).await;
        for volume in damage.unrecorded {
            self.refresh_activity();
            let path = pods.join(&volume);
            let judge = decide::torn::judge_unrecorded;
            if let Some(age) = self.age(&path, None)
                && let Some(verdict) = judge(&pods, &volume, &self.activity, age)
            {
                self.file(Kind::VolumeRecord, path, verdict).await;
            }
        }
    }

    async fn cni_files(&mut self, files: &[CniFile], before_runtime: &HashSet<Stamp>) {
        let (root, listed) = (&self.settings.cni_root, self.witnesses.sandboxes());
        self.gaps.awaits_runtime = listed.is_none() && !files.is_empty();
        let default = cni::default_network(&self.settings.cni_config);
        let owners = Owners::of(files, &self.gaps.unreadable, listed, default.as_deref());
        for file in files {
            let Some(fault) = owners.fault(file, listed) else { continue };
            let path = root.join(&file.path);
            let verdict = match (fault, listed) {
                (Fault::Torn, _) => {
                    let Some(age) = self.age(&path, Some(file.stamp)) else { continue };
                    owners.judge_torn(root, file, &self.activity, age)
                }
                (Fault::TornOfUnknownOwner, _) => decide::cni::torn_of_unknown_owner(),
                (Fault::Stale, Some(runtime)) => {
                    let Some(age) = self.ages.see(&path, Some(file.stamp), self.now) else {
                        continue;
                    };
                    let is_older = before_runtime.contains(&file.stamp)
                        || runtime.started.is_some_and(|started| file.stamp.changed < started);
                    let grace = self.settings.cni_grace;
                    self.hold_in_safe_mode(decide::cni::judge_stale(
                        root, file, runtime, is_older, age, grace,
                    ))
                }
                (Fault::Stale, None) => continue,
            };
            self.file(file.kind, path, verdict).await;
        }
    }

    async fn pod_folders(
        &mut self,
        opened: BorrowedFd<'_>,
        folders: &[OsString],
    ) -> io::Result<()> {
        let (kubelet, pods) = (&self.settings.kubelet, self.settings.kubelet.pods());
        let mut mounts = Mounts::under(&pods)?;
        let in_use = self.unaccounted_volumes(opened, folders);
        for uid in folders {
            tokio::task::consume_budget().await;
            let (path, standing) = (pods.join(uid), self.standing(uid));
            let age = (standing == Standing::Orphan).then(|| self.age(&path, None)).flatten();
            let left = age.map(|age| remaining(self.settings.grace, age));
            let is_due = left == Some(None);
            // An orphan's torn files go with the rest of it: now, or later if pods are running.
            let goes_now = is_due && !self.safe_mode;
            let is_busy = matches!(self.activity, Activity::Busy(_));
            let goes_later = standing == Standing::Orphan && is_busy;
            if !goes_now && !goes_later {
                self.torn_files_of_pod(opened, uid).await;
            }
            let is_overdue = self.witnesses.is_overdue(uid);
            let wanted = is_due || is_overdue || self.scope == Scope::Status;
            if left.is_none() && !wanted {
                continue;
            }

            let contents =
                if wanted { folder::survey(kubelet, opened, uid) } else { Default::default() };
            let verdict = match (standing, left.flatten()) {
                _ if is_overdue && let Some(stuck) = stuck_without_record(&contents.volumes) => {
                    Verdict::Report(stuck)
                }
                (Standing::Kept(why), _) => Verdict::Keep(why.into()),
                (Standing::Unknown, _) => Verdict::Keep("a witness has not answered".into()),
                (Standing::Orphan, Some(left)) => Verdict::Wait(left, ORPHAN.into()),
                (Standing::Orphan, None) => {
                    let mounts = mounts.of(uid)?;
                    Orphan { pods: &pods, contents: &contents, mounts, in_use: &in_use }
                        .judge(self.settings.unmount)
                }
            };
            let verdict = self.hold_in_safe_mode(verdict);
            let pod = Some(PodFolder { name: self.name(uid), standing, volumes: contents.volumes });
            (self.handle)(Finding { kind: Kind::PodFolder, path, verdict, pod }).await;
        }
        Ok(())
    }

    /// The Node's volumes in use that no living pod's record names.
    fn unaccounted_volumes(&self, pods: BorrowedFd<'_>, folders: &[OsString]) -> Vec<String> {
        let in_use = self.witnesses.volumes_in_use();
        let mut left: HashSet<_> = in_use.iter().collect();
        for uid in folders {
            if !left.is_empty() && self.witnesses.standing(uid) != Standing::Orphan {
                let volumes = folder::survey(&self.settings.kubelet, pods, uid).volumes;
                for name in volumes.iter().filter_map(decide::pods::name_in_use) {
                    left.remove(&name);
                }
            }
        }
        in_use.iter().filter(|name| left.contains(name)).cloned().collect()
    }

    fn standing(&mut self, uid: &OsStr) -> Standing {
        match self.witnesses.standing(uid) {
            Standing::Orphan => {
                decide::pods::orphan_unless_static(self.name(uid).as_deref(), self.node)
            }
            other => other,
        }
    }

    fn name(&mut self, uid: &OsStr) -> Option<String> {
        let uid = uid.to_str()?;
        let in_logs =
            || self.names_in_logs.get_or_insert_with(folder::names_in_logs).get(uid).cloned();
        self.witnesses.name(uid).or_else(in_logs)
    }
}
