//! How containerd's snapshots, images and containers belong together.

use std::collections::{BTreeMap, BTreeSet};

use proto::containerd::services::containers::v1::Container;
use proto::containerd::services::snapshots::v1::{Info, Kind};

use crate::containerd::{self, Containerd, Image, SNAPSHOTTER};
use crate::content::{Blobs, Layer};

/// Every snapshot, by its name.
#[derive(Debug)]
pub struct Snapshots(BTreeMap<String, Info>);

impl Snapshots {
    pub async fn list(containerd: &Containerd) -> containerd::Result<Self> {
        let list = containerd.snapshots().await?;
        Ok(Self(list.into_iter().map(|info| (info.name.clone(), info)).collect()))
    }

    /// The name of each layer, and when it was made, in nanoseconds.
    pub fn layers(&self) -> impl Iterator<Item = (&str, i64)> {
        self.0.values().filter(|info| info.kind() == Kind::Committed).map(|info| {
            let time = info.created_at.unwrap_or_default();
            (
                info.name.as_str(),
                time.seconds.wrapping_mul(1_000_000_000).wrapping_add(time.nanos.into()),
            )
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The snapshot `name` and those below it, from the top down.
    pub fn chain(&self, name: &str) -> impl Iterator<Item = &str> {
        let chain = std::iter::successors(self.0.get(name), |info| self.0.get(&info.parent));
        // A damaged database could hold a loop.
        chain.take(self.0.len()).map(|info| info.name.as_str())
    }

    /// It is empty for an image's first layer.
    pub fn parent(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |info| &info.parent)
    }

    pub fn below(&self, container: &Container) -> impl Iterator<Item = &str> {
        self.chain(&container.snapshot_key).filter(|_| container.snapshotter == SNAPSHOTTER)
    }
}

/// What the images say of one layer.
#[derive(Debug, Default)]
pub struct Origin {
    pub images: BTreeSet<String>,
    /// There are several if images have compressed the layer in different ways.
    pub sources: Vec<Layer>,
}

impl Origin {
    pub fn of_image(name: &str) -> Self {
        Self { images: [name.into()].into(), sources: Vec::new() }
    }

    /// The images' names. CRI also lists each image under its digests, which are shown only if it has no tag.
    pub fn names(&self) -> Vec<&str> {
        let rank = |name: &str| (name.starts_with("sha256:"), name.contains('@'));
        let best = self.images.iter().map(|name| rank(name)).min();
        self.images.iter().map(String::as_str).filter(|name| Some(rank(name)) == best).collect()
    }
}

/// The origin of each layer of `images`, by chain ID.
pub fn origins(blobs: &Blobs, images: &[Image]) -> BTreeMap<String, Origin> {
    let mut origins = BTreeMap::<_, Origin>::new();
    for image in images {
        for layer in blobs.manifests(&image.target).into_iter().flat_map(|it| it.layers) {
            let origin = origins.entry(layer.chain_id.clone()).or_default();
            origin.images.insert(image.name.clone());
            if origin.sources.iter().all(|source| source.blob.digest != layer.blob.digest) {
                origin.sources.push(layer);
            }
        }
    }
    origins
}
