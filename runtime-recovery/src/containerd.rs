//! The calls to containerd's own API. All are in Kubernetes' namespace, and for the overlayfs snapshotter.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use common::disk::{durable, mountinfo};
use common::grpc::{self, socket};
use common::problem::Problem;
use common::text;
use futures::{TryStreamExt, stream};
use proto::containerd::services::containers::v1 as containers;
use proto::containerd::services::content::v1 as content;
use proto::containerd::services::diff::v1 as diff;
use proto::containerd::services::events::v1 as events;
use proto::containerd::services::images::v1 as images;
use proto::containerd::services::introspection::v1 as introspection;
use proto::containerd::services::leases::v1 as leases;
use proto::containerd::services::namespaces::v1 as namespaces;
use proto::containerd::services::snapshots::v1 as snapshots;
use proto::containerd::types;
use serde::{Deserialize, Serialize};
use tonic::metadata::MetadataValue;
use tonic::transport::Channel;
use tonic::{Request, Response, Streaming};

use crate::code::Code;
use crate::content::{Blobs, Descriptor};
use crate::process::Process;

pub const NAMESPACE: &str = "k8s.io";
pub const SNAPSHOTTER: &str = "overlayfs";

const NAMESPACE_HEADER: &str = "containerd-namespace";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Most calls sync a database, which takes long while a large layer is written to a slow disk.
const CALL_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const UNPACK_TIMEOUT: Duration = Duration::from_secs(60 * 60);
pub const MESSAGE_SIZE_LIMIT: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{code:?}: {}", text::shorten(message, 512))]
pub struct Error {
    pub code: tonic::Code,
    message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

/// Where containerd keeps its data, as it reports that itself.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Paths {
    /// `meta.db`.
    pub database: PathBuf,
    pub content: PathBuf,
    pub snapshotter: PathBuf,
}

impl Paths {
    /// containerd's root, in which each plugin has a folder.
    pub fn root(&self) -> &Path {
        durable::parent(durable::parent(&self.database))
    }

    pub fn blobs(&self) -> Blobs {
        Blobs(self.content.join("blobs"))
    }

    /// Holds a numbered folder for each snapshot, with the snapshot's files in `fs` below that.
    pub fn snapshots(&self) -> PathBuf {
        self.snapshotter.join("snapshots")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Image {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub target: Descriptor,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Blob {
    pub digest: String,
    pub size: i64,
    pub labels: BTreeMap<String, String>,
}

/// Keeps what is made under it from the garbage collector.
///
/// It has no expiry, because a clock that jumps forward would end it in the middle of the work. Its name
/// is fixed instead, so that the next run finds one that was left behind.
#[derive(Clone, Copy, Debug)]
pub struct Lease(pub &'static str);

impl Lease {
    /// The name of the lease's own snapshot for `purpose`.
    pub fn key(self, purpose: &str) -> String {
        format!("{}-{purpose}", self.0)
    }
}

/// A writable snapshot, which lasts as long as its lease.
#[derive(Debug)]
pub struct Scratch {
    pub folder: PathBuf,
    mounts: Vec<types::Mount>,
}

#[derive(Clone, Debug)]
pub struct Containerd {
    pub socket: PathBuf,
    pub channel: Channel,
    pub paths: Paths,
    /// Whether a namespace can take a blob that is in the store without sending it again. That is the default.
    pub shares_blobs: bool,
    pub process: Option<Process>,
}

impl Containerd {
    /// Connects to the first of `sockets` that is served.
    pub async fn connect(sockets: &[PathBuf]) -> std::result::Result<Self, Problem> {
        let Some(socket) = sockets.iter().find(|path| socket::is_served(path).unwrap_or(true))
        else {
            let names: Vec<_> = sockets.iter().map(|path| path.display().to_string()).collect();
            return Err(Problem::runtime_unreachable(
                names.join(" or "),
                "nothing serves its socket",
            ));
        };
        let channel = grpc::channel(socket);
        let mut client =
            introspection::introspection_client::IntrospectionClient::new(channel.clone());
        let call = client.plugins(request(introspection::PluginsRequest {}));
        let plugins = match within(CONNECT_TIMEOUT, call).await {
            Ok(answer) => answer.into_inner().plugins,
            Err(error) if error.code == tonic::Code::Unimplemented => {
                return Err(unsupported(socket, "The runtime is not containerd"));
            }
            Err(error) => return Err(Problem::runtime_unreachable(socket.display(), error)),
        };
        let export = |kind: &str, id: &str, key: &str| {
            let plugin = plugins.iter().find(|it| it.r#type == kind && it.id == id)?;
            plugin.exports.get(key).filter(|_| plugin.init_err.is_none())
        };
        let (Some(database), Some(content)) = (
            export("io.containerd.metadata.v1", "bolt", "path"),
            export("io.containerd.content.v1", "content", "root"),
        ) else {
            return Err(Problem::runtime_unreachable(
                socket.display(),
                "it has not opened its data",
            ));
        };
        let snapshotter = export("io.containerd.snapshotter.v1", SNAPSHOTTER, "root")
            .ok_or_else(|| unsupported(socket, "containerd has no overlayfs snapshotter"))?;
        let policy = export("io.containerd.metadata.v1", "bolt", "policy");
        Ok(Self {
            socket: socket.clone(),
            channel,
            paths: Paths {
                database: database.into(),
                content: content.into(),
                snapshotter: snapshotter.into(),
            },
            shares_blobs: policy.is_some_and(|policy| policy == "shared"),
            process: Process::behind(socket).await,
        })
    }

    /// Gives each event that matches one of `filters` to `handle`, until the connection ends.
    pub async fn subscribe(
        &self,
        filters: &[&str],
        mut handle: impl FnMut(events::Envelope),
    ) -> tonic::Result<()> {
        let filters = filters.iter().map(ToString::to_string).collect();
        let mut client = events::events_client::EventsClient::new(self.channel.clone());
        let mut events =
            client.subscribe(request(events::SubscribeRequest { filters })).await?.into_inner();
        while let Some(event) = events.message().await? {
            handle(event);
        }
        Ok(())
    }

    pub async fn namespaces(&self) -> Result<Vec<String>> {
        let mut client = namespaces::namespaces_client::NamespacesClient::new(self.channel.clone());
        let list = call(client.list(request(namespaces::ListNamespacesRequest {}))).await?;
        Ok(list.namespaces.into_iter().map(|namespace| namespace.name).collect())
    }

    pub async fn containers(&self) -> Result<Vec<containers::Container>> {
        list_containers(&self.channel).await
    }

    pub async fn images(&self) -> Result<Vec<Image>> {
        let mut client = images::images_client::ImagesClient::new(self.channel.clone())
            .max_decoding_message_size(MESSAGE_SIZE_LIMIT);
        let list = call(client.list(request(images::ListImagesRequest {}))).await?;
        let convert = |images::Image { name, labels, target }| {
            let types::Descriptor { media_type, digest, size } = target?;
            let target = Descriptor { media_type, digest, size };
            Some(Image { name, labels: labels.into_iter().collect(), target })
        };
        Ok(list.images.into_iter().filter_map(convert).collect())
    }

    /// Leaves an image that already has this name as it is.
    pub async fn create_image(&self, Image { name, labels, target }: Image) -> Result<()> {
        let labels = labels.into_iter().collect();
        let image = Some(images::Image { name, labels, target: Some(to_message(target)) });
        let mut client = images::images_client::ImagesClient::new(self.channel.clone());
        let created = call(client.create(request(images::CreateImageRequest { image }))).await;
        ignoring(tonic::Code::AlreadyExists, created)
    }

    /// Removes this name, and no other of the image.
    pub async fn delete_image(&self, name: &str) -> Result<()> {
        let mut client = images::images_client::ImagesClient::new(self.channel.clone());
        let message = images::DeleteImageRequest { name: name.into() };
        ignoring(tonic::Code::NotFound, call(client.delete(request(message))).await)
    }

    pub async fn blobs(&self) -> Result<Vec<Blob>> {
        let mut client = content::content_client::ContentClient::new(self.channel.clone());
        let list = collect(client.list(request(content::ListContentRequest {}))).await?;
        let convert = |content::Info { digest, size, labels }| Blob {
            digest,
            size,
            labels: labels.into_iter().collect(),
        };
        Ok(list.into_iter().flat_map(|batch| batch.info).map(convert).collect())
    }

    pub async fn blob_digests(&self) -> Result<BTreeSet<String>> {
        Ok(self.blobs().await?.into_iter().map(|blob| blob.digest).collect())
    }

    /// Records a blob whose file is already in the store. No data is sent, and containerd checks none.
    pub async fn adopt_blob(&self, lease: Lease, blob: &Blob) -> Result<()> {
        let commit = content::WriteContentRequest {
            action: content::WriteAction::Commit.into(),
            r#ref: format!("{}-{}", lease.0, blob.digest),
            total: blob.size,
            expected: blob.digest.clone(),
            offset: blob.size,
            labels: blob.labels.clone().into_iter().collect(),
        };
        let mut client = content::content_client::ContentClient::new(self.channel.clone());
        let written = collect(client.write(leased(lease, stream::iter([commit])))).await;
        ignoring(tonic::Code::AlreadyExists, written)
    }

    /// Has the collector keep `layer` and those below it for as long as it keeps the blob `config`.
    pub async fn keep_layers(&self, config: &str, layer: &str) -> Result<()> {
        let label = format!("containerd.io/gc.ref.snapshot.{SNAPSHOTTER}");
        let update_mask = Some(content::FieldMask { paths: vec![format!("labels.{label}")] });
        let labels = [(label, layer.into())].into();
        let info = Some(content::Info { digest: config.into(), size: 0, labels });
        let mut client = content::content_client::ContentClient::new(self.channel.clone());
        call(client.update(request(content::UpdateRequest { info, update_mask }))).await.map(drop)
    }

    /// The file stays until the next collection, or for as long as another namespace has the blob.
    pub async fn delete_blob(&self, digest: &str) -> Result<()> {
        let mut client = content::content_client::ContentClient::new(self.channel.clone());
        let message = content::DeleteContentRequest { digest: digest.into() };
        ignoring(tonic::Code::NotFound, call(client.delete(request(message))).await)
    }

    pub async fn snapshots(&self) -> Result<Vec<snapshots::Info>> {
        let message = snapshots::ListSnapshotsRequest { snapshotter: SNAPSHOTTER.into() };
        let list = collect(self.snapshotter().list(request(message))).await?;
        Ok(list.into_iter().flat_map(|batch| batch.info).collect())
    }

    /// How many snapshots all namespaces have together. They share the snapshotter's folder.
    pub async fn count_all_snapshots(&self) -> anyhow::Result<usize> {
        let mut count = 0;
        for namespace in self.namespaces().await? {
            let mut list =
                request(snapshots::ListSnapshotsRequest { snapshotter: SNAPSHOTTER.into() });
            list.metadata_mut().insert(NAMESPACE_HEADER, namespace.parse()?);
            let batches = collect(self.snapshotter().list(list)).await?;
            count += batches.iter().map(|batch| batch.info.len()).sum::<usize>();
        }
        Ok(count)
    }

    /// The size and the number of files that `layer` had when it was unpacked.
    pub async fn usage(&self, layer: &str) -> Result<snapshots::UsageResponse> {
        let message =
            snapshots::UsageRequest { snapshotter: SNAPSHOTTER.into(), key: layer.into() };
        call(self.snapshotter().usage(request(message))).await
    }

    /// The folder with the files of `layer`, which may be missing. The lease keeps the layer from being removed.
    pub async fn layer_folder(&self, lease: Lease, layer: &str) -> anyhow::Result<PathBuf> {
        let message = snapshots::ViewSnapshotRequest {
            snapshotter: SNAPSHOTTER.into(),
            key: lease.key(&format!("view-{layer}")),
            parent: layer.into(),
        };
        match call(self.snapshotter().view(leased(lease, message))).await {
            Ok(view) => self.snapshot_folder(mounted_folder(&view.mounts, "lowerdir=")),
            // Only the error names the folder of a layer that has lost it.
            Err(error) => match missing_folder(&error.message) {
                Some(folder) => self.snapshot_folder(Some(folder)),
                None => Err(error.into()),
            },
        }
    }

    /// Makes an empty snapshot on top of `parent`. `key` tells it from the lease's other snapshots.
    pub async fn prepare(&self, lease: Lease, key: &str, parent: &str) -> anyhow::Result<Scratch> {
        let message = snapshots::PrepareSnapshotRequest {
            snapshotter: SNAPSHOTTER.into(),
            key: lease.key(key),
            parent: parent.into(),
        };
        let mounts = call(self.snapshotter().prepare(leased(lease, message))).await?.mounts;
        Ok(Scratch { folder: self.snapshot_folder(mounted_folder(&mounts, "upperdir="))?, mounts })
    }

    /// Removes the snapshot that was prepared with `key`, if there is one.
    pub async fn remove_scratch(&self, lease: Lease, key: &str) -> Result<()> {
        let message = snapshots::RemoveSnapshotRequest {
            snapshotter: SNAPSHOTTER.into(),
            key: lease.key(key),
        };
        ignoring(tonic::Code::NotFound, call(self.snapshotter().remove(request(message))).await)
    }

    /// Makes the snapshot that was prepared with the key `layer` that layer.
    pub async fn commit(&self, lease: Lease, layer: &str) -> Result<()> {
        let message = snapshots::CommitSnapshotRequest {
            snapshotter: SNAPSHOTTER.into(),
            name: layer.into(),
            key: lease.key(layer),
        };
        call(self.snapshotter().commit(leased(lease, message))).await.map(drop)
    }

    /// Unpacks `blob` into `scratch`, and returns the digest of the archive that was in it.
    pub async fn unpack(&self, blob: &Descriptor, scratch: &Scratch) -> Result<String> {
        let message = diff::ApplyRequest {
            diff: Some(to_message(blob.clone())),
            mounts: scratch.mounts.clone(),
        };
        let mut client = diff::diff_client::DiffClient::new(self.channel.clone());
        let answer = within(UNPACK_TIMEOUT, client.apply(request(message))).await?;
        Ok(answer.into_inner().applied.unwrap_or_default().digest)
    }

    pub async fn take(&self, lease: Lease) -> Result<()> {
        let mut client = leases::leases_client::LeasesClient::new(self.channel.clone());
        let created =
            call(client.create(request(leases::CreateRequest { id: lease.0.into() }))).await;
        ignoring(tonic::Code::AlreadyExists, created)
    }

    /// Returns once the garbage collector has removed what only this lease kept.
    pub async fn release(&self, lease: Lease) -> Result<()> {
        let mut client = leases::leases_client::LeasesClient::new(self.channel.clone());
        let message = leases::DeleteRequest { id: lease.0.into(), sync: true };
        ignoring(tonic::Code::NotFound, call(client.delete(request(message))).await)
    }

    fn snapshotter(&self) -> snapshots::snapshots_client::SnapshotsClient<Channel> {
        snapshots::snapshots_client::SnapshotsClient::new(self.channel.clone())
    }

    /// Accepts only `snapshots/NUMBER/fs`, since a repair renames this folder.
    fn snapshot_folder(&self, folder: Option<&str>) -> anyhow::Result<PathBuf> {
        let is_expected = |folder: &&str| {
            let below = Path::new(folder).strip_prefix(self.paths.snapshots()).ok();
            let number = below.and_then(|below| below.to_str()?.strip_suffix("/fs"));
            number.is_some_and(|number| number.parse::<u64>().is_ok())
        };
        let expected = folder.filter(is_expected).map(PathBuf::from);
        expected.with_context(|| format!("containerd gave an unexpected folder, {folder:?}"))
    }
}

pub async fn list_containers(channel: &Channel) -> Result<Vec<containers::Container>> {
    let mut client = containers::containers_client::ContainersClient::new(channel.clone())
        .max_decoding_message_size(MESSAGE_SIZE_LIMIT);
    let list = collect(client.list_stream(request(containers::ListContainersRequest {}))).await?;
    Ok(list.into_iter().filter_map(|message| message.container).collect())
}

/// containerd does not check that the container has stopped.
pub async fn delete_container(channel: &Channel, id: &str) -> Result<()> {
    let mut client = containers::containers_client::ContainersClient::new(channel.clone());
    let message = containers::DeleteContainerRequest { id: id.into() };
    ignoring(tonic::Code::NotFound, call(client.delete(request(message))).await)
}

/// The IDs of Kubernetes' containers and sandboxes that have a task, and so may run.
pub fn mounted_containers() -> io::Result<BTreeSet<String>> {
    // A task's root is mounted at `STATE/io.containerd.runtime.*/NAMESPACE/ID/rootfs`.
    let id = |mount: &mountinfo::Mount| {
        let (_, below) = mount.point.to_str()?.split_once("/io.containerd.runtime.")?;
        let mut parts = below.split('/').skip(1);
        (parts.next()? == NAMESPACE).then_some(parts.next()?.to_owned())
    };
    Ok(mountinfo::read()?.iter().filter_map(id).collect())
}

/// `why` is the start of a sentence.
pub fn unsupported(socket: &Path, why: &str) -> Problem {
    Problem::warning(
        Code::UnsupportedRuntime,
        socket.display(),
        format!("{why}, so runtime-recovery does nothing."),
        "If the kubelet uses another socket, set RELIGHT_RUNTIME_ENDPOINT in relight.env to it.",
    )
}

/// The source of a bind mount, or else the first folder in an overlay's `option`, which is the top one.
fn mounted_folder<'a>(mounts: &'a [types::Mount], option: &str) -> Option<&'a str> {
    match mounts {
        [mount] if mount.r#type == "bind" => Some(&mount.source),
        [mount] => mount.options.iter().find_map(|it| it.strip_prefix(option))?.split(':').next(),
        _ => None,
    }
}

fn missing_folder(error: &str) -> Option<&str> {
    let (_, rest) = error.split_once("failed to stat parent: stat ")?;
    Some(rest.split_once(": no such file or directory")?.0)
}

fn to_message(Descriptor { media_type, digest, size }: Descriptor) -> types::Descriptor {
    types::Descriptor { media_type, digest, size }
}

fn request<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert(NAMESPACE_HEADER, MetadataValue::from_static(NAMESPACE));
    request
}

fn leased<T>(lease: Lease, message: T) -> Request<T> {
    let mut request = request(message);
    request.metadata_mut().insert("containerd-lease", MetadataValue::from_static(lease.0));
    request
}

/// Like [`grpc::within`], but the error keeps its code.
pub async fn within<T>(limit: Duration, call: impl Future<Output = tonic::Result<T>>) -> Result<T> {
    let too_late = |_| Err(tonic::Status::deadline_exceeded(format!("no answer in {limit:?}")));
    let answer = tokio::time::timeout(limit, call).await.unwrap_or_else(too_late);
    answer.map_err(|status| Error { code: status.code(), message: status.message().into() })
}

pub async fn call<T>(call: impl Future<Output = tonic::Result<Response<T>>>) -> Result<T> {
    within(CALL_TIMEOUT, call).await.map(Response::into_inner)
}

async fn collect<T>(
    call: impl Future<Output = tonic::Result<Response<Streaming<T>>>>,
) -> Result<Vec<T>> {
    within(CALL_TIMEOUT, async { call.await?.into_inner().try_collect().await }).await
}

pub fn ignoring<T>(code: tonic::Code, result: Result<T>) -> Result<()> {
    match result {
        Err(error) if error.code != code => Err(error),
        _ => Ok(()),
    }
}
