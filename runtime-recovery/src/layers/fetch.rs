//! Fetches a layer's blob again, from the registry that its image came from.
//!
//! A pull would skip the blob, because the layer exists. `ctr content fetch` does not. It runs in the
//! background, since a download can be long and new layers must be synced meanwhile. When it ends,
//! containerd reports a change of the images, and the next pass mends the layer.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use common::disk::durable;
use common::problem::Problem;
use common::report::Reporter;
use common::time::Backoff;
use common::{child, text};
use tokio::task::{JoinHandle, spawn_blocking};

use super::files;
use crate::code::Code;
use crate::containerd::{Blob, Containerd, Image, Lease, NAMESPACE};

const FIRST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(60 * 60);
/// The next try goes on where this one stopped.
const FETCH_TIMEOUT: Duration = Duration::from_secs(60 * 60);
const LEASE: Lease = Lease("relight-blob-fetch");
/// k3s and RKE2 put this on the images that they import, and then label the blobs as a pull would.
const IMPORTED_LABELS: [&str; 2] = ["io.cattle.k3s.pinned", "io.cattle.rke2.pinned"];

/// An image from which a layer's blob can be had.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    /// It begins with the registry's host.
    repository: String,
    /// The image's. Its tag may have moved.
    digest: String,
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
        let mut names = images.iter().filter(|other| other.target == image.target);
        if names.any(|it| IMPORTED_LABELS.iter().any(|label| it.labels.contains_key(*label))) {
            return None;
        }
        let repository = pulled_from(&image.name, &find(&image.target.digest)?.labels)?;
        containerd.paths.blobs().manifests(&image.target).into_iter().find_map(|manifest| {
            let blob = manifest.layers.iter().find(|it| it.chain_id == layer)?.blob.digest.clone();
            let missing = manifest.layers.iter().filter(|it| find(&it.blob.digest).is_none());
            let size = missing.map(|it| it.blob.size.unsigned_abs()).fold(0, u64::saturating_add);
            Some(Source {
                repository: repository.clone(),
                digest: image.target.digest.clone(),
                blob,
                size,
            })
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
    /// By layer.
    wanted: BTreeMap<String, Vec<Source>>,
    task: Option<JoinHandle<BTreeMap<String, Problem>>>,
    /// Why the last try failed, by layer.
    failures: BTreeMap<String, Problem>,
    next_try: Instant,
    backoff: Backoff,
}

impl Fetcher {
    pub fn new() -> Self {
        Self {
            wanted: BTreeMap::new(),
            task: None,
            failures: BTreeMap::new(),
            next_try: Instant::now(),
            backoff: Backoff::between(FIRST_PAUSE, LONGEST_PAUSE),
        }
    }

    pub fn want(&mut self, layer: &str, sources: Vec<Source>) {
        self.wanted.insert(layer.into(), sources);
    }

    pub fn retain(&mut self, is_needed: impl Fn(&str) -> bool) {
        self.wanted.retain(|layer, sources| !sources.is_empty() && is_needed(layer));
        if self.wanted.is_empty() {
            self.backoff.reset();
        }
    }

    /// Begins to fetch what is wanted, unless a try is under way or was made a short time ago.
    pub fn start(&mut self, containerd: &Containerd, reporter: &Reporter) {
        if self.wanted.is_empty() || self.task.is_some() || Instant::now() < self.next_try {
            return;
        }
        let work = fetch_all(containerd.clone(), self.wanted.clone(), reporter.clone());
        self.task = Some(tokio::spawn(work));
    }

    /// Waits for the try that is under way, and returns whether there was one.
    pub async fn finish(&mut self) -> bool {
        let Some(task) = self.task.take() else { return false };
        self.failures = task.await.unwrap_or_default();
        self.next_try = Instant::now() + self.backoff.pause();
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

/// Tries the sources of each layer until one gives its blob.
async fn fetch_all(
    containerd: Containerd,
    wanted: BTreeMap<String, Vec<Source>>,
    reporter: Reporter,
) -> BTreeMap<String, Problem> {
    let mut failures = BTreeMap::new();
    for (layer, sources) in wanted {
        for source in sources {
            let image = format!("{}@{}", source.repository, source.digest);
            let Err(error) = replace_blob(&containerd, &source).await else {
                let message = format!("Fetched the blob {} of {image} again.", source.blob);
                reporter.changed("fetch", "lost-blob", image, message);
                failures.remove(&layer);
                break;
            };
            let message = format!("{image} cannot be fetched again ({error:#}).");
            let remedy =
                "It is tried again later. The layer's own problem says how to do it by hand.";
            let problem = Problem::warning(Code::ImageNotFetched, image, message, remedy);
            failures.insert(layer.clone(), problem);
        }
    }
    failures
}

/// A fetch skips a blob that has a record or a file, whatever is in it. So the record is deleted, and a
/// damaged file is moved out of the way. Both go back unless a good blob has arrived.
///
/// After an interruption the layer still lacks its blob, so the next try finishes the work.
async fn replace_blob(containerd: &Containerd, source: &Source) -> anyhow::Result<()> {
    let (blobs, digest) = (containerd.paths.blobs(), source.blob.clone());
    let path = blobs.path(&digest).context("the blob's digest is not SHA-256")?;
    let aside = containerd.paths.content.join(format!("relight-damaged-{digest}"));
    let record = containerd.blobs().await?.into_iter().find(|blob| blob.digest == digest);
    if spawn_blocking(move || blobs.is_damaged(&digest)).await?? {
        fs_err::rename(&path, &aside)?;
    }
    let result = async {
        if !fs_err::exists(&path)? {
            containerd.delete_blob(&source.blob).await?;
        }
        fetch(containerd, source).await?;
        ensure!(fs_err::exists(&path)?, "ctr has not stored the blob");
        Ok(())
    };
    let result = result.await;
    if fs_err::exists(&path)? {
        durable::missing_is_fine(fs_err::remove_file(&aside))?;
    } else if let Some(file) = durable::missing_is_fine(fs_err::metadata(&aside))? {
        durable::rename(&aside, &path)?;
        let labels = record.map(|it| it.labels).unwrap_or_default();
        let blob = Blob { digest: source.blob.clone(), size: file.len().try_into()?, labels };
        containerd.take(LEASE).await?;
        containerd.adopt_blob(LEASE, &blob).await?;
        containerd.release(LEASE).await?;
    }
    result
}

async fn fetch(containerd: &Containerd, source: &Source) -> anyhow::Result<()> {
    let Source { repository, digest, size, .. } = source;
    // On a full disk, the kubelet would delete other images.
    let has_room = *size == 0 || files::has_room(&containerd.paths.content, *size, false)?;
    ensure!(has_room, "the disk has too little room for {}", text::size(*size));
    let process = containerd.process.as_ref().context("containerd's executable is unknown")?;
    let host = repository.split('/').next().unwrap_or_default();

    // A fetch replaces the image of the name that it is given, labels and all. So it gets a name of its own.
    let name = format!("{repository}:relight-fetch@{digest}");
    let hosts = process.hosts_folder(host).await?;
    let run = async |flags: &[&str]| {
        let mut ctr = process.ctr()?;
        ctr.arg("--address").arg(&containerd.socket).args(["--namespace", NAMESPACE]);
        ctr.args(["content", "fetch", "--hosts-dir"]).arg(&hosts).args(flags).args(["--", &name]);
        // It prints its progress ten times a second.
        child::output(ctr.stdout(Stdio::null()), FETCH_TIMEOUT).await
    };
    match run(&[]).await {
        // CRI accepts plain HTTP from a registry on the node itself. The ctr of containerd 1.6 must be told to.
        Err(_) if matches!(host.split(':').next(), Some("localhost" | "127.0.0.1")) => {
            run(&["--plain-http"]).await?
        }
        result => result?,
    };
    Ok(containerd.delete_image(&name).await?)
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
