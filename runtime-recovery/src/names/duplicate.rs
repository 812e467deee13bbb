//! Lets containerd start when two of its sandboxes or containers have one name.
//!
//! On a full disk, CRI can fail to make a container, fail to remove its record, and give the name to the
//! next try. At its next start it finds both records, and ends containerd. The API is then out of reach,
//! so the record is removed by a second containerd that has nothing but `meta.db`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use common::disk::bolt::{self, Item};
use common::disk::{self, durable};
use common::grpc::{self, socket};
use common::problem::Problem;
use common::program::Context;
use common::text;
use prost::Message;
use proto::containerd::types::Any;
use serde::Deserialize;
use tokio::process::Command;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use crate::code::Code;
use crate::containerd::{self, NAMESPACE};
use crate::databases::Inventory;

/// The second containerd runs without CRI, and without all that acts by itself: the garbage collector,
/// the restarting of containers, and what makes folders, sockets or mounts outside its own folder.
const CONFIG: &str = r#"
version = 2
disabled_plugins = [
  "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images", "io.containerd.cri.v1.runtime",
  "io.containerd.gc.v1.scheduler", "io.containerd.internal.v1.restart", "io.containerd.monitor.container.v1.restart",
  "io.containerd.nri.v1.nri", "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.overlayfs",
  "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.erofs",
]
"#;
/// It includes the wait for `meta.db`, which the failing containerd locks at each of its starts.
const TIME_LIMIT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// What CRI stores with each of its sandboxes and containers.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Extension {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Metadata {
    name: String,
}

struct Duplicates {
    inventory: Inventory,
    /// The IDs that have each name. A sandbox and a container may share one, so the key has the kind too.
    ids: BTreeMap<(String, String), BTreeSet<String>>,
}

/// For `status`, when containerd does not answer.
pub fn diagnose() -> Option<Problem> {
    let remedy = "runtime-recovery removes the dead one. If it does not, this command says why.";
    Some(Duplicates::find()?.problem("", remedy).with_command("runtime-recovery run --once"))
}

/// For when containerd does not answer. `None` if there is no duplicate, or else what is left to a person.
pub async fn clear(context: &Context, dry_run: bool) -> Option<Vec<Problem>> {
    let duplicates = Duplicates::find()?;
    let why = match context.obstacle(dry_run) {
        Some(why) => why.into(),
        None => match duplicates.remove(context).await {
            Ok(()) => return Some(Vec::new()),
            Err(error) => format!("{error:#}"),
        },
    };
    let remedy = "Fix that cause. Or start containerd with CRI among its disabled_plugins, \
        and remove the dead one with `ctr -n k8s.io containers rm ID`.";
    Some(vec![duplicates.problem(&format!(" None was removed ({why})."), remedy)])
}

impl Duplicates {
    /// Finds nothing while containerd has `meta.db` open, if that is damaged, or with another snapshotter.
    fn find() -> Option<Self> {
        let inventory = Inventory::read(&Inventory::latest()).ok()??;
        if !inventory.other_snapshotters.is_empty() {
            return None;
        }
        let file = fs_err::File::open(&inventory.paths.database).ok()?.into_file();
        file.try_lock().ok()?;
        let mut ids = BTreeMap::<_, BTreeSet<_>>::new();
        let visit = |item: Item<'_>| {
            if let Some((id, name)) = name_in(item) {
                ids.entry((item.name.to_owned(), name)).or_default().insert(id);
            }
        };
        let is_sound = bolt::find_damage(&file, visit).ok()?.is_none();
        ids.retain(|_, ids| ids.len() > 1);
        (is_sound && !ids.is_empty()).then_some(Self { inventory, ids })
    }

    async fn remove(&self, context: &Context) -> anyhow::Result<()> {
        let program =
            self.inventory.program.as_ref().context("containerd's executable is unknown")?;
        // This folder is in memory, as the disk may still be full.
        fs_err::create_dir_all(disk::status_folder())?;
        let folder = tempfile::Builder::new().prefix("cd").tempdir_in(disk::status_folder())?;
        let [config, root, state, address] =
            ["config.toml", "root", "state", "socket"].map(|name| folder.path().join(name));
        fs_err::write(&config, CONFIG)?;
        let database = root.join("io.containerd.metadata.v1.bolt/meta.db");
        fs_err::create_dir_all(durable::parent(&database))?;
        fs_err::os::unix::fs::symlink(&self.inventory.paths.database, database)?;

        let mut command = Command::new(program);
        for (flag, path) in
            [("--config", &config), ("--root", &root), ("--state", &state), ("--address", &address)]
        {
            command.arg(flag).arg(path);
        }
        command.args(["--log-level", "fatal"]).env_clear().stdin(Stdio::null()).kill_on_drop(true);
        let mut second =
            command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
        let work = async { self.remove_through(&connect(&address).await, context).await };
        let result = tokio::select! {
            status = second.wait() => bail!("a second containerd ended with {}", status?),
            result = timeout(TIME_LIMIT, work) => result,
        };
        second.kill().await?;
        result.context("a second containerd did not answer")?
    }

    /// Of each name, it keeps the one that runs, or else the newest.
    async fn remove_through(&self, channel: &Channel, context: &Context) -> anyhow::Result<()> {
        let mut containers = containerd::list_containers(channel).await?;
        let mounted = containerd::mounted_containers()?;
        containers.sort_by_key(|it| {
            (mounted.contains(&it.id), it.created_at.map(|time| (time.seconds, time.nanos)))
        });
        for ((_, name), ids) in &self.ids {
            let name = text::brief(name);
            let mut namesakes = containers.iter().map(|it| &it.id).filter(|id| ids.contains(*id));
            let _kept = namesakes.next_back();
            for id in namesakes {
                ensure!(
                    !mounted.contains(id),
                    "two that are named {name} still run; reboot the node"
                );
                containerd::delete_container(channel, id).await?;
                let message = format!(
                    "Two sandboxes or containers were named {name}, so containerd could not start. The dead one, {id}, was removed."
                );
                let repair = Problem::repaired(Code::DuplicateName, &name, message);
                context.reporter.repaired("remove", "duplicate-name", repair);
            }
        }
        Ok(())
    }

    fn problem(&self, outcome: &str, remedy: &str) -> Problem {
        let groups = self.ids.iter().map(|((_, name), ids)| {
            format!("{name} is the name of {}", Vec::from_iter(ids.clone()).join(" and "))
        });
        let message = format!(
            "containerd cannot start, because sandboxes or containers share a name: {}.{outcome}",
            text::shorten(&groups.collect::<Vec<_>>().join("; "), 600)
        );
        Problem::error(
            Code::DuplicateName,
            self.inventory.paths.database.display(),
            message,
            remedy,
        )
    }
}

async fn connect(address: &Path) -> Channel {
    while !socket::is_served(address).unwrap_or(false) {
        sleep(POLL_INTERVAL).await;
    }
    // A socket counts as served a moment before it listens.
    sleep(POLL_INTERVAL).await;
    grpc::channel(address)
}

/// The ID and the name, if `item` is CRI's record in `v1/k8s.io/containers/ID/extensions`.
fn name_in(item: Item<'_>) -> Option<(String, String)> {
    let [_, namespace, kind, id, bucket] = item.path else { return None };
    let is_record = [namespace, kind, bucket] == [NAMESPACE, "containers", "extensions"]
        && ["io.cri-containerd.sandbox.metadata", "io.cri-containerd.container.metadata"]
            .contains(&item.name);
    let json = Any::decode(item.value.filter(|_| is_record)?).ok()?.value;
    Some((id.clone(), serde_json::from_slice::<Extension>(&json).ok()?.metadata.name))
}
