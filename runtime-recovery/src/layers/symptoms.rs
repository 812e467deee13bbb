//! Finds the layers that may be why a pod does not start. A symptom proves nothing: it only leads to a check.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use prost::Message;
use proto::containerd::services::containers::v1::Container;
use proto::containerd::services::events::v1::{Envelope, SnapshotPrepare};
use proto::cri::PodSandboxState;

use super::Scope;
use super::catalog::Snapshots;
use super::check::Effort;
use crate::containerd::{self, Containerd};
use crate::pods::{Cri, START_TIME};

/// One start that came to nothing may be of a pod that was deleted at once.
const FAILURES_IN_A_ROW: u32 = 3;

type Ids = BTreeSet<String>;

/// CRI has begun to make a sandbox or a container.
///
/// With a damaged sandbox image or `/etc/passwd`, that fails and leaves no failed container behind.
#[derive(Debug)]
pub struct Start {
    id: String,
    top_layer: String,
    began: Instant,
}

impl Start {
    pub fn of(envelope: &Envelope) -> Option<Self> {
        let event = envelope.event.as_ref().filter(|_| envelope.topic == "/snapshot/prepare")?;
        let SnapshotPrepare { key, parent } = SnapshotPrepare::decode(&*event.value).ok()?;
        let is_id = key.len() == 64 && key.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_id.then(|| Self { id: key, top_layer: parent, began: Instant::now() })
    }
}

#[derive(Debug, Default)]
pub struct Symptoms {
    /// Those whose outcome is still open.
    pub starts: Vec<Start>,
    /// How many starts in a row have failed, by their top layer.
    failures: BTreeMap<String, u32>,
    /// The exited containers whose exit has been looked at.
    seen_exits: Ids,
    /// The layers that have a symptom, with the check that it calls for.
    due: BTreeMap<String, Effort>,
    /// The checks that symptoms have led to since the last pass with [`Scope::Retry`]. They are not repeated.
    done: BTreeMap<String, Effort>,
}

impl Symptoms {
    pub async fn update(
        &mut self,
        containerd: &Containerd,
        cri: &Cri,
        snapshots: &Snapshots,
        containers: &[Container],
        scope: Scope,
    ) -> anyhow::Result<()> {
        if scope >= Scope::Retry {
            self.done.clear();
        }
        self.due.clear();
        if lacks_folder(containerd).await? {
            self.due.extend(snapshots.layers().map(|(name, _)| (name.into(), Effort::EvidentOnly)));
        }
        let failed = self.failed_snapshots(cri, containers).await.unwrap_or_else(|error| {
            tracing::debug!("cannot ask which containers have failed: {error}");
            Vec::new()
        });
        let below_failed = failed.iter().flat_map(|top| snapshots.chain(top));
        self.due.extend(below_failed.map(|name| (name.into(), Effort::Full)));
        Ok(())
    }

    /// The check that the symptoms of `layer` call for. The caller must make it.
    pub fn take(&mut self, layer: &str) -> Option<Effort> {
        let effort = self.due.remove(layer)?;
        if self.done.get(layer).is_some_and(|done| *done >= effort) {
            return None;
        }
        self.done.insert(layer.into(), effort);
        Some(effort)
    }

    /// The top snapshot of each container that has failed to start, and of starts that keep failing.
    async fn failed_snapshots(
        &mut self,
        cri: &Cri,
        containers: &[Container],
    ) -> containerd::Result<Vec<String>> {
        self.count_failures(cri).await?;
        let ids = cri.failed_starts(&mut self.seen_exits).await?;
        let failed = containers.iter().filter(|container| ids.contains(&container.id));
        let failing = self.failures.extract_if(.., |_, count| *count >= FAILURES_IN_A_ROW);
        Ok(failed.map(|it| it.snapshot_key.clone()).chain(failing.map(|(top, _)| top)).collect())
    }

    async fn count_failures(&mut self, cri: &Cri) -> containerd::Result<()> {
        if self.starts.is_empty() {
            return Ok(());
        }
        let sandboxes = cri.sandboxes().await?.into_iter();
        let ready = sandboxes.filter(|it| it.state() == PodSandboxState::SandboxReady);
        let containers = cri.containers().await?.into_iter().map(|it| it.id).collect();
        self.judge_starts(&ready.map(|it| it.id).collect(), &containers, Instant::now());
        Ok(())
    }

    /// A sandbox whose program is damaged is ready for a moment too, so only one that has lasted counts.
    fn judge_starts(&mut self, ready_sandboxes: &Ids, containers: &Ids, now: Instant) {
        for start in std::mem::take(&mut self.starts) {
            let is_over = now > start.began + START_TIME;
            if containers.contains(&start.id) || is_over && ready_sandboxes.contains(&start.id) {
                self.failures.remove(&start.top_layer);
            } else if is_over {
                *self.failures.entry(start.top_layer).or_default() += 1;
            } else {
                self.starts.push(start);
            }
        }
    }
}

/// Whether there are more snapshots than folders. A start on a layer that has lost its folder fails without any event.
async fn lacks_folder(containerd: &Containerd) -> anyhow::Result<bool> {
    let before = containerd.count_all_snapshots().await?;
    let entries = fs_err::read_dir(containerd.paths.snapshots()).into_iter().flatten().flatten();
    // containerd makes a folder as `new-NUMBER`, and a cut can leave that behind.
    let numbered = entries.filter(|it| it.file_name().to_string_lossy().parse::<u64>().is_ok());
    let folders = numbered.filter(|entry| entry.path().join("fs").exists()).count();
    // Some may have been removed meanwhile.
    Ok(folders < before && folders < containerd.count_all_snapshots().await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_fails_if_nothing_that_lasts_comes_of_it_and_a_success_ends_the_row() {
        let began = Instant::now();
        let start = |(id, top): (&str, &str)| Start { id: id.into(), top_layer: top.into(), began };
        let starts = [("1", "bad"), ("2", "bad"), ("3", "good"), ("4", "good")].map(start).into();
        let mut symptoms = Symptoms { starts, ..Symptoms::default() };
        symptoms.judge_starts(&["2".into()].into(), &Ids::new(), began + START_TIME);
        assert!(symptoms.failures.is_empty());
        symptoms.judge_starts(&["4".into()].into(), &Ids::new(), began + 2 * START_TIME);
        assert_eq!(symptoms.failures, [("bad".into(), 2)].into());
    }
}
