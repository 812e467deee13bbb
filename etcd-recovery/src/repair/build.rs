//! Builds a new folder for etcd by one plan, beside the old one, and checks it.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use common::disk::{self, durable, tree};
use common::{child, systemd, text};
use tokio::task::spawn_blocking;

use super::Unfit;
use super::plan::{Plan, Replay, Source};
use super::trial::{self, Found};
use crate::data::{self, Data, REVISION_BUMP};
use crate::member::Member;
use crate::tools::Tools;

/// etcd sets aside two files of its WAL at once, and the database grows in a replay.
const SPARE_ROOM: u64 = 256 << 20;
pub const REPLAY_STAGE: &str = "relight-replay";
pub const RESTORE_STAGE: &str = "relight-restore";
const RESTORE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// A data folder that is being made. It is removed when it is dropped, unless it has been moved away.
#[derive(Debug)]
pub struct Stage(pub PathBuf);

impl Stage {
    /// It lies in etcd's data folder, because that is often a disk of its own.
    fn new(member: &Member, name: &str) -> io::Result<Self> {
        let folder = member.data_dir.join(name);
        tree::remove(&folder)?;
        durable::create_folder(&folder, 0o700).map(|()| Self(folder))
    }

    pub fn member(&self) -> PathBuf {
        self.0.join("member")
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if let Err(error) = tree::remove(&self.0) {
            tracing::warn!("{error}");
        }
    }
}

pub struct Builder<'a> {
    pub member: &'a Member,
    pub tools: &'a Tools,
    /// The highest revision that the cluster is known to have had.
    pub known_revision: i64,
    /// etcd's own database has at least this one.
    pub own_revision: i64,
}

impl Builder<'_> {
    /// The error is [`Unfit`] if the plan's files are to blame, so that another plan may do.
    pub async fn build(&self, plan: &Plan) -> anyhow::Result<(Stage, Found)> {
        let (database, revision) = match &plan.source {
            Source::Own => (Some(data::database_path(&self.member.folder())), self.own_revision),
            Source::Snapshot(snapshot) => (Some(snapshot.database()), snapshot.record.revision),
            Source::Nothing => (None, 0),
        };
        let (replayed, restored) =
            (Stage::new(self.member, REPLAY_STAGE)?, Stage::new(self.member, RESTORE_STAGE)?);
        let files = database.iter().chain(plan.replay.iter().flat_map(|replay| &replay.wal));
        let size = files.map(|file| Ok(fs_err::metadata(file)?.len())).sum::<io::Result<u64>>()?;
        let needed = 2 * size + SPARE_ROOM;
        ensure!(
            disk::room(&self.member.data_dir, 0)? > needed,
            "the repair needs {} of free space",
            text::size(needed)
        );

        let Some(replay) = &plan.replay else {
            if let Source::Snapshot(snapshot) = plan.source.clone() {
                let is_whole = blocking(move || snapshot.unpack(&mut io::sink())).await?;
                ensure!(is_whole, Unfit("it does not match its digest".into()));
            }
            return self
                .restore(&database.context("there is no database")?, revision, restored)
                .await;
        };
        let (source, files, member) = (plan.source.clone(), replay.clone(), replayed.member());
        let is_whole =
            blocking(move || copy_for_replay(&source, database, &files, &member)).await?;
        ensure!(is_whole, Unfit("it does not match its digest".into()));
        let found = self.check(&replayed, revision).await?;
        ensure!(
            found.applied_index >= replay.last_index,
            Unfit("etcd has not applied the whole WAL".into())
        );
        if !plan.is_lossy {
            return Ok((replayed, found));
        }
        self.restore(&data::database_path(&replayed.member()), found.revision, restored).await
    }

    /// Gives `database`, which has at least `revision`, a new WAL and a revision that no client has seen.
    async fn restore(
        &self,
        database: &Path,
        revision: i64,
        stage: Stage,
    ) -> anyhow::Result<(Stage, Found)> {
        let (name, url) = (self.member.name(), self.member.flag("initial-advertise-peer-urls"));
        let urls = url.context("etcd has no --initial-advertise-peer-urls=URL")?;
        let peers: Vec<_> = urls.split(',').map(|url| format!("{name}={url}")).collect();
        // An earlier restore may have raised the revision far above this database's.
        let bump = REVISION_BUMP + self.known_revision.saturating_sub(revision).max(0);

        let mut restore = self.tools.restorer()?;
        restore
            .args(["snapshot", "restore", "--skip-hash-check", "--mark-compacted"])
            .arg(database);
        restore.arg("--data-dir").arg(&stage.0).args([
            format!("--name={name}"),
            format!("--initial-cluster={}", peers.join(",")),
            format!("--initial-advertise-peer-urls={urls}"),
            format!("--bump-revision={bump}"),
        ]);
        restore.args(
            self.member
                .flag("initial-cluster-token")
                .map(|it| format!("--initial-cluster-token={it}")),
        );
        systemd::extend_start();
        if let Err(error) = child::output(restore.stdout(Stdio::null()), RESTORE_TIMEOUT).await {
            // It checks little of what it reads. Its other errors are of the disk or of its flags.
            let why = error.to_string();
            return Err(if why.starts_with("panic: runtime error") {
                Unfit(why).into()
            } else {
                error
            });
        }
        let found = self.check(&stage, self.known_revision + REVISION_BUMP / 2).await?;
        Ok((stage, found))
    }

    async fn check(&self, stage: &Stage, least_revision: i64) -> anyhow::Result<Found> {
        let found = trial::run(self.tools, self.member, &stage.0).await?;
        ensure!(found.members == 1, "the result has {} members", found.members);
        ensure!(
            found.revision >= least_revision,
            Unfit(format!("its revision is only {}", found.revision))
        );
        let (member, old) = (stage.member(), fs_err::metadata(self.member.folder())?);
        let is_whole = blocking(move || {
            set_owner(&member, old.uid(), old.gid())?;
            Ok(Data::read_newest(&member, None)?.damage().is_none())
        });
        ensure!(is_whole.await?, Unfit("the result is damaged too".into()));
        Ok(found)
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    systemd::extend_start();
    spawn_blocking(work).await?
}

/// Returns false if the source is a snapshot that is damaged.
fn copy_for_replay(
    source: &Source,
    database: Option<PathBuf>,
    replay: &Replay,
    member: &Path,
) -> io::Result<bool> {
    let (snap, wal) = (member.join("snap"), member.join("wal"));
    [member, &snap, &wal].iter().try_for_each(|folder| durable::create_folder(folder, 0o700))?;
    let copies = replay
        .snap
        .iter()
        .map(|file| (file, &snap))
        .chain(replay.wal.iter().map(|file| (file, &wal)));
    for (file, folder) in copies {
        fs_err::copy(file, folder.join(file.file_name().unwrap_or_default()))?;
    }
    replay
        .earlier_record
        .iter()
        .try_for_each(|it| data::wal::repeat_snapshot_record(member, it))?;
    let to = data::database_path(member);
    match (source, database) {
        (Source::Snapshot(snapshot), _) => {
            durable::write(&to, b"")?;
            snapshot.unpack(&mut fs_err::File::create(&to)?)
        }
        (_, Some(database)) => fs_err::copy(database, to).map(|_| true),
        (_, None) => Ok(true),
    }
}

/// etcd may run as a user of its own.
fn set_owner(path: &Path, user: u32, group: u32) -> io::Result<()> {
    if fs_err::symlink_metadata(path)?.is_dir() {
        fs_err::read_dir(path)?.try_for_each(|entry| set_owner(&entry?.path(), user, group))?;
    }
    fs_err::os::unix::fs::lchown(path, Some(user), Some(group))
}
