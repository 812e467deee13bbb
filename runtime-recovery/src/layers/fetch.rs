//! Fetches a layer's blob again, from the registry that its image came from.
//!
//! A pull would skip the blob, because the layer exists. `ctr content fetch` does not. It runs in the
//! background, since a download can be long and new layers must be synced meanwhile. When it ends,
//! containerd reports a change of the images, and the next pass mends the layer.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use common::problem::Problem;
use common::report::Reporter;
use common::text;
use tokio::process::Command;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use super::files;
use crate::code::Code;
use crate::containerd::{Blob, Containerd, Image, Lease, NAMESPACE};

const FIRST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(60 * 60);
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// The next try goes on where this one stopped.
const FETCH_TIMEOUT: Duration = Duration::from_secs(60 * 60);
/// It holds nothing. Its release makes the garbage collector run.
const LEASE: Lease = Lease("relight-blob-removal");

/// An image from which a layer's blob can be had.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    /// `HOST/REPOSITORY@DIGEST`, so that a tag that has moved changes nothing on the node.
    reference: String,
    blob: String,
    /// What the fetch would add to the disk.
    size: u64,
}

/// The images of `layer` that were pulled. The name of one that was built here is never sent to a registry.
pub fn sources(
    containerd: &Containerd,
    layer: &str,
    images: &[Image],
    stored: &[Blob],
) -> Vec<Source> {
    let find = |digest: &str| stored.iter().find(|blob| blob.digest == digest);
    let source = |image: &Image| {
        let repository = pulled_from(&image.name, &find(&image.target.digest)?.labels)?;
        containerd.paths.blobs().manifests(&image.target).into_iter().find_map(|manifest| {
            let blob = manifest.layers.iter().find(|it| it.chain_id == layer)?.blob.digest.clone();
            let missing = manifest.layers.iter().filter(|it| find(&it.blob.digest).is_none());
            let size = missing.map(|it| it.blob.size.unsigned_abs()).fold(0, u64::saturating_add);
            Some(Source { reference: format!("{repository}@{}", image.target.digest), blob, size })
        })
    };
    let mut sources: Vec<_> = images.iter().filter_map(source).collect();
    sources.sort();
    sources.dedup();
    sources
}

/// `name` without its tag or digest, if the labels of the image's top blob say that a pull brought it from there.
fn pulled_from(name: &str, labels: &BTreeMap<String, String>) -> Option<String> {
    let (host, rest) = name.split_once('/')?;
    let path = rest.split([':', '@']).next()?;
    let host_name = host.split(':').next()?;
    let paths = labels.get(&format!("containerd.io/distribution.source.{host_name}"))?;
    paths.split(',').any(|it| it == path).then(|| format!("{host}/{path}"))
}

#[derive(Debug)]
pub struct Fetcher {
    registry_hosts: PathBuf,
    /// By layer.
    wanted: BTreeMap<String, Vec<Source>>,
    task: Option<JoinHandle<BTreeMap<String, Problem>>>,
    /// Why the last try failed, by layer.
    failures: BTreeMap<String, Problem>,
    next_try: Instant,
    pause: Duration,
}

impl Fetcher {
    pub fn new(registry_hosts: &Path) -> Self {
        Self {
            registry_hosts: registry_hosts.into(),
            wanted: BTreeMap::new(),
            task: None,
            failures: BTreeMap::new(),
            next_try: Instant::now(),
            pause: FIRST_PAUSE,
        }
    }

    pub fn want(&mut self, layer: &str, sources: Vec<Source>) {
        self.wanted.insert(layer.into(), sources);
    }

    pub fn retain(&mut self, is_needed: impl Fn(&str) -> bool) {
        self.wanted.retain(|layer, sources| !sources.is_empty() && is_needed(layer));
        if self.wanted.is_empty() {
            self.pause = FIRST_PAUSE;
        }
    }

    /// Begins to fetch what is wanted, unless a try is under way or was made a short time ago.
    pub fn start(&mut self, containerd: &Containerd, reporter: &Reporter) {
        if self.wanted.is_empty() || self.task.is_some() || Instant::now() < self.next_try {
            return;
        }
        let ctr =
            Ctr { containerd: containerd.clone(), registry_hosts: self.registry_hosts.clone() };
        self.task = Some(tokio::spawn(ctr.fetch_all(self.wanted.clone(), reporter.clone())));
    }

    /// Waits for the try that is under way, and returns whether there was one.
    pub async fn finish(&mut self) -> bool {
        let Some(task) = self.task.take() else { return false };
        self.failures = task.await.unwrap_or_default();
        self.next_try = Instant::now() + self.pause;
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        true
    }

    pub async fn problems(&mut self) -> Vec<Problem> {
        if self.task.as_ref().is_some_and(JoinHandle::is_finished) {
            self.finish().await;
        }
        self.failures.retain(|layer, _| self.wanted.contains_key(layer));
        let mut problems: Vec<_> = self.failures.values().cloned().collect();
        problems.sort();
        problems.dedup_by(|one, other| one.object == other.object);
        problems
    }
}

struct Ctr {
    containerd: Containerd,
    registry_hosts: PathBuf,
}

impl Ctr {
    /// Tries the sources of each layer until one gives its blob.
    async fn fetch_all(
        self,
        wanted: BTreeMap<String, Vec<Source>>,
        reporter: Reporter,
    ) -> BTreeMap<String, Problem> {
        let mut failures = BTreeMap::new();
        for (layer, sources) in wanted {
            for source in sources {
                let reference = &source.reference;
                let Err(error) = self.fetch(&source).await else {
                    let message =
                        format!("Fetched {reference} again, for the blob {}.", source.blob);
                    reporter.changed("fetch", "lost-blob", reference, message);
                    failures.remove(&layer);
                    break;
                };
                let message = format!("{reference} cannot be fetched again ({error:#}).");
                let remedy = "It is tried again later. Importing the image does the same.";
                let problem = Problem::warning(Code::ImageNotFetched, reference, message, remedy);
                failures.insert(layer.clone(), problem);
            }
        }
        failures
    }

    async fn fetch(&self, Source { reference, blob, size }: &Source) -> anyhow::Result<()> {
        let Self { containerd, .. } = self;
        // On a full disk, the kubelet would delete other images.
        let has_room = *size == 0 || files::has_room(&containerd.paths.content, *size, false)?;
        ensure!(has_room, "the disk has too little room for {}", text::size(*size));
        // This only reads the manifest. With no registry in reach, nothing on the node changes.
        self.run("fetch-object", reference, PROBE_TIMEOUT).await?;

        // A fetch skips a blob whose file exists, whatever is in it.
        let (blobs, digest) = (containerd.paths.blobs(), blob.clone());
        if spawn_blocking(move || blobs.is_damaged(&digest)).await?? {
            containerd.delete_blob(blob).await?;
            containerd.take(LEASE).await?;
            containerd.release(LEASE).await?;
        }
        self.run("fetch", reference, FETCH_TIMEOUT).await
    }

    async fn run(&self, verb: &str, reference: &str, limit: Duration) -> anyhow::Result<()> {
        let beside = self.containerd.program.as_ref().map(|it| it.with_file_name("ctr"));
        let ctr = beside.filter(|ctr| ctr.exists()).context("there is no ctr beside containerd")?;
        let mut command = Command::new(ctr);
        command.arg("--address").arg(&self.containerd.socket).args(["--namespace", NAMESPACE]);
        command.args(["content", verb, "--hosts-dir"]).arg(&self.registry_hosts);
        command.args(["--", reference]).stdin(Stdio::null()).stdout(Stdio::null());
        let child = command.stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
        let output =
            timeout(limit, child.wait_with_output()).await.context("it takes too long")??;
        let errors = String::from_utf8_lossy(&output.stderr);
        let last = errors.lines().last().unwrap_or_default();
        ensure!(output.status.success(), "{}", text::shorten(last, 400));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_repository_that_a_pull_came_from_is_asked() {
        let label = ("containerd.io/distribution.source.example.test".into(), "a/b,c".into());
        let pulled = |name| pulled_from(name, &BTreeMap::from([label.clone()]));
        assert_eq!(pulled("example.test:5000/a/b:1").unwrap(), "example.test:5000/a/b");
        assert_eq!(pulled("example.test/c@sha256:00").unwrap(), "example.test/c");
        for name in ["example.test/private:1", "other.test/c:1", "sha256:00"] {
            assert_eq!(pulled(name), None, "{name}");
        }
    }
}
