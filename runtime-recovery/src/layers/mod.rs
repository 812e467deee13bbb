//! Syncs new layers, checks those that a power cut may have damaged, and mends them.
//!
//! containerd records a layer as unpacked while its files are still in the page cache. A pass syncs each
//! new layer and then puts it in the `record`, so after a reboot only the layers outside it need a `check`.

pub mod catalog;
mod check;
pub mod files;
mod problems;
pub mod record;

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use anyhow::Context as _;
use common::problem::Problem;
use common::program::Context;
use common::time::Boot;
use common::{systemd, text};
use futures::future::join_all;
use proto::containerd::services::containers::v1::Container;
use tokio::task::spawn_blocking;

use self::catalog::{Origin, Snapshots};
use self::check::{Cause, Finding, LEASE};
use self::problems::Subject;
use self::record::{Entry, Record, State};
use crate::code::Code;
use crate::containerd::Containerd;
use crate::pods::{Cri, Pod};

/// Which layers a pass checks. Each includes those of the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Suspect layers, and those below a container that failed to start, unless a check has been tried.
    New,
    /// Also the layers that an earlier check left with a problem.
    Retry,
    All,
}

pub struct Layers<'a> {
    context: &'a Context,
    dry_run: bool,
    /// A dry run keeps this in memory only.
    pub record: Record,
    /// Whether the file holds all that `record` does.
    is_saved: bool,
    /// The exited containers whose exit has been looked at.
    seen_exits: BTreeSet<String>,
}

impl<'a> Layers<'a> {
    pub fn new(context: &'a Context, dry_run: bool) -> Self {
        Self {
            context,
            dry_run,
            record: Record::default(),
            is_saved: true,
            seen_exits: BTreeSet::new(),
        }
    }

    /// Returns the problems that are left. Only one pass may run at a time, in any process.
    pub async fn pass(
        &mut self,
        containerd: &Containerd,
        containers: &[Container],
        scope: Scope,
    ) -> anyhow::Result<Vec<Problem>> {
        let snapshots = Snapshots::list(containerd).await?;
        self.sync(containerd, &snapshots).await?;
        // A check that was interrupted has left its scratch snapshots.
        containerd.release(LEASE).await?;

        let cri = Cri::new(containerd);
        let failed = cri.failed_starts(&mut self.seen_exits).await.unwrap_or_else(|error| {
            tracing::debug!("cannot ask which containers have failed: {error}");
            Vec::new()
        });
        let failed = containers.iter().filter(|container| failed.contains(&container.id));
        let below_failed: BTreeSet<_> = failed.flat_map(|it| snapshots.below(it)).collect();
        let due = self.record.layers.iter();
        let due =
            due.filter(|(name, entry)| is_due(entry, scope, below_failed.contains(name.as_str())));
        let due: Vec<_> = due.map(|(name, _)| name.clone()).collect();
        if !due.is_empty() {
            self.check_all(containerd, &snapshots, containers, due).await?;
        }

        let not_restarted = self.restart_pods(&cri).await?;
        Ok(self.record.problems().chain(not_restarted).collect())
    }

    /// Brings the record up to date. Each layer in it was listed before a sync that has ended.
    async fn sync(&mut self, containerd: &Containerd, snapshots: &Snapshots) -> anyhow::Result<()> {
        // `run --once` may have written the record since the last pass.
        if self.is_saved {
            self.record = self.read_record()?;
        }
        let mut record = self.record.clone();
        let new = record.update(&Boot::now()?.id, snapshots.layers());
        if record.layers.values().any(|entry| is_due(entry, Scope::New, false)) {
            systemd::extend_start();
        }
        if new > 0 && !self.dry_run {
            let folder = containerd.paths.snapshots();
            spawn_blocking(move || files::sync_filesystem(&folder))
                .await?
                .context("cannot sync new layers")?;
            let message = format!("Synced {} to the disk.", text::count(new, "new layer"));
            self.context.reporter.changed(
                "sync",
                "new-layer",
                containerd.paths.snapshotter.display(),
                message,
            );
        }
        if record != self.record || !self.is_saved {
            self.record = record;
            self.save();
        }
        Ok(())
    }

    fn read_record(&self) -> io::Result<Record> {
        match Record::read() {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                let (path, aside) = (Record::path(), Record::path().with_extension("unreadable"));
                tracing::warn!(
                    "cannot read {} ({error}), so it is unknown which layers need a check; \
                     `runtime-recovery run --once --all` checks them all",
                    path.display()
                );
                if !self.dry_run {
                    fs_err::rename(path, aside)?;
                }
                Ok(Record::default())
            }
            result => result,
        }
    }

    /// A record that cannot be written stops no repair. The old one only leads to more checks.
    fn save(&mut self) {
        let warn =
            |error: &_| tracing::warn!("cannot record which layers are on the disk: {error}");
        self.is_saved = !self.dry_run && self.record.write().inspect_err(warn).is_ok();
    }

    async fn check_all(
        &mut self,
        containerd: &Containerd,
        snapshots: &Snapshots,
        containers: &[Container],
        mut due: Vec<String>,
    ) -> anyhow::Result<()> {
        let mut origins = catalog::origins(&containerd.paths.blobs(), &containerd.images().await?);
        // If an image's manifest is damaged, only its containers show which layers it has.
        for container in containers {
            for name in snapshots.below(container) {
                origins.entry(name.into()).or_insert_with(|| Origin::of_image(&container.image));
            }
        }
        let stored = containerd.blob_digests().await?;
        // Lower layers come first, because a layer is unpacked on top of its parent.
        due.sort_by_cached_key(|name| snapshots.chain(name).count());
        for name in &due {
            // A pull that was cut short leaves layers of no image. They stay suspect until one has them.
            let Some(origin) = origins.get(name) else { continue };
            let mut sources = origin.sources.clone();
            sources.retain(|source| stored.contains(&source.blob.digest));
            self.context.reporter.set_status(&format!("checking the layer {name}"));

            systemd::extend_start();
            containerd.take(LEASE).await?;
            let is_suspect =
                self.record.layers.get(name).is_some_and(|it| it.state == State::Suspect);
            // A kubelet that runs would delete images if the copy took its reserve.
            let is_urgent = is_suspect && systemd::is_starting();
            let finding =
                check::check(containerd, name, snapshots.parent(name), &sources, is_urgent).await;
            let finding = finding.unwrap_or_else(|error| Finding::NoCopy {
                damage: None,
                cause: Cause::Failed(error),
            });
            self.settle(containerd, &Subject { name, origin, socket: &containerd.socket }, finding)
                .await;
            self.save();
            containerd.release(LEASE).await?;
        }
        Ok(())
    }

    /// Acts on what a check found, and notes the result in the record.
    async fn settle(&mut self, containerd: &Containerd, layer: &Subject<'_>, finding: Finding) {
        let before = self.entry(layer).state;
        let (state, problem) = match finding {
            Finding::Whole => (State::Checked, None),
            Finding::Mendable { damage, .. } if self.dry_run => {
                (State::Damaged, Some(layer.would_be_mended(&damage)))
            }
            Finding::Mendable { damage, folder, fresh } => {
                let failure =
                    |error| Some(layer.without_copy(Some(&damage), &Cause::Failed(error)));
                let problem = self
                    .mend(containerd, layer, &damage, folder, fresh)
                    .await
                    .unwrap_or_else(failure);
                (if problem.is_some() { State::Damaged } else { State::Checked }, problem)
            }
            Finding::NoCopy { damage, cause } if damage.is_some() || before == State::Damaged => {
                let damage = damage.as_deref().unwrap_or("as an earlier check found");
                (State::Damaged, Some(layer.without_copy(Some(damage), &cause)))
            }
            // Some nodes discard every blob, and nothing speaks against this layer.
            Finding::NoCopy { cause: Cause::NoBlob, .. } if before != State::Suspect => {
                tracing::info!("the layer {} has no blob to be checked against", layer.name);
                (before, None)
            }
            Finding::NoCopy { cause, .. } => (before, Some(layer.without_copy(None, &cause))),
        };
        let entry = self.entry(layer);
        (entry.state, entry.problem) = (state, problem);
    }

    /// Puts `fresh` in the place of `folder`, or returns the problem that forbids it.
    async fn mend(
        &mut self,
        containerd: &Containerd,
        layer: &Subject<'_>,
        damage: &str,
        folder: PathBuf,
        fresh: PathBuf,
    ) -> anyhow::Result<Option<Problem>> {
        let Some(aside) = files::place_to_set_aside(&folder)? else {
            return Ok(Some(layer.mended_too_often(damage, &folder)));
        };
        // If this process dies, the record makes the next one check the layer again and restart the pods.
        let stale = containers_on(containerd, layer.name).await?;
        let earlier = self.record.stale_containers.clone();
        self.record.stale_containers.extend(stale);
        let entry = self.entry(layer);
        (entry.state, entry.problem) = (State::Damaged, None);
        self.save();

        let place = aside.clone();
        if let Err(error) = spawn_blocking(move || files::replace(&folder, &fresh, &place)).await? {
            self.record.stale_containers = earlier;
            return Err(error.into());
        }
        self.context.reporter.repaired("unpack", "damaged-layer", layer.mended(damage, &aside));
        self.entry(layer).set_aside = Some(aside);
        // The kubelet may have made more containers during the sync.
        self.record.stale_containers.extend(containers_on(containerd, layer.name).await?);
        Ok(None)
    }

    /// Restarts the pods that still have a mended layer's old files, and returns why any was not restarted.
    async fn restart_pods(&mut self, cri: &Cri) -> anyhow::Result<Vec<Problem>> {
        if self.record.stale_containers.is_empty() {
            return Ok(Vec::new());
        }
        let pods = cri.pods_with(&self.record.stale_containers).await?;
        let results = join_all(pods.iter().map(|pod| self.restart(cri, pod))).await;
        let problems: Vec<_> = results.into_iter().filter_map(Result::err).collect();
        if problems.is_empty() {
            self.record.stale_containers.clear();
            self.save();
        }
        Ok(problems)
    }

    async fn restart(&self, cri: &Cri, pod: &Pod) -> Result<(), Problem> {
        let result = if self.dry_run {
            Err("this is a dry run".into())
        } else if self.context.safe_mode.reason().is_some() {
            Err("a settings file has a mistake".into())
        } else {
            cri.restart(pod).await.map_err(|error| error.to_string())
        };
        let name = &pod.name;
        result.map_err(|why| {
            let message = format!("The pod {name} still runs on a damaged layer's old files, and was not restarted ({why}).");
            Problem::error(Code::PodOnDamagedLayer, name, message, "Fix that cause, or delete the pod.")
        })?;
        let message = format!("Restarted the pod {name}, which had started on a damaged layer.");
        let repair = Problem::repaired(Code::PodOnDamagedLayer, name, message);
        self.context.reporter.repaired("restart", "damaged-layer", repair);
        Ok(())
    }

    fn entry(&mut self, layer: &Subject<'_>) -> &mut Entry {
        self.record.layers.entry(layer.name.into()).or_default()
    }
}

fn is_due(entry: &Entry, scope: Scope, is_below_failed_container: bool) -> bool {
    match entry.state {
        _ if scope == Scope::All => true,
        _ if entry.problem.is_some() => scope == Scope::Retry,
        State::Suspect | State::Damaged => true,
        State::Synced => is_below_failed_container,
        // Many containers fail for reasons of their own, at every boot. One check of their layers is enough.
        State::Checked => false,
    }
}

async fn containers_on(containerd: &Containerd, layer: &str) -> anyhow::Result<Vec<String>> {
    // A container's snapshot is made before the container, so this order finds the snapshot of each.
    let containers = containerd.containers().await?;
    let snapshots = Snapshots::list(containerd).await?;
    let affected = containers.iter().filter(|it| snapshots.below(it).any(|name| name == layer));
    Ok(affected.map(|container| container.id.clone()).collect())
}
