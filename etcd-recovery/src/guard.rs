//! Looks after etcd: while it runs, it keeps what a repair needs, and while it does not, it checks the data.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Context as _;
use common::disk::durable;
use common::disk::lock::Lock;
use common::problem::Problem;
use common::program::Context;
use common::time::Backoff;
use common::{systemd, text};
use proto::etcd::StatusResponse;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use crate::cli::Settings;
use crate::client::Etcd;
use crate::cluster::{Cluster, Identity};
use crate::code::Code;
use crate::data::Data;
use crate::data::process::{self, State};
use crate::member::Member;
use crate::repair::{Repair, aside};
use crate::snapshots::schedule::Schedule;
use crate::snapshots::{self, Snapshot, Snapshots};
use crate::tools::Tools;

const INTERVAL_WHILE_WELL: Duration = Duration::from_secs(15);
/// This is less than the kubelet waits before it starts a failed container again.
const INTERVAL_WHILE_DOWN: Duration = Duration::from_secs(3);
/// After this many failed starts, data that looks whole is given a trial.
const STARTS_BEFORE_TRIAL: u32 = 3;
/// A repair that fails has copied the data, so it is not tried at each of etcd's starts.
const MOST_TRIES: u32 = 3;
const FIRST_PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(6 * 60 * 60);

/// The name, size and time of everything in etcd's folder. Each of etcd's starts changes it, even one that fails.
type Stamp = Vec<(PathBuf, u64, SystemTime)>;

/// What is known since etcd last answered.
#[derive(Default)]
struct Outage {
    seen: Option<Stamp>,
    judged: Option<Stamp>,
    judgements: u32,
    tries: u32,
    problem: Option<Problem>,
}

pub struct Guard<'a> {
    context: &'a Context,
    settings: &'a Settings,
    dry_run: bool,
    is_first_look: bool,
    /// It is there while etcd answers.
    etcd: Option<Etcd>,
    outage: Outage,
    schedule: Schedule,
    /// Why the last snapshot failed, and when the next may be tried.
    failure: Option<(Problem, Instant)>,
    pauses: Backoff,
}

impl<'a> Guard<'a> {
    pub fn new(
        context: &'a Context,
        settings: &'a Settings,
        dry_run: bool,
        snapshot_delay: Duration,
    ) -> Self {
        Self {
            context,
            settings,
            dry_run,
            is_first_look: true,
            etcd: None,
            outage: Outage::default(),
            schedule: Schedule::new(snapshot_delay),
            failure: None,
            pauses: Backoff::between(FIRST_PAUSE_AFTER_FAILURE, LONGEST_PAUSE_AFTER_FAILURE),
        }
    }

    /// Returns the problems that are left.
    pub async fn look(&mut self) -> anyhow::Result<Vec<Problem>> {
        let (is_first_look, etcd) = (std::mem::take(&mut self.is_first_look), self.etcd.take());
        let Some(member) = Member::read(&self.settings.kubernetes_dir)? else {
            return Ok(Vec::new());
        };
        let _lock = lock(self.dry_run).await?;
        let mut problems = Vec::new();
        if let State::Stopped(lock) = process::state(&member.folder())? {
            self.look_at_data(&member, lock, is_first_look).await?;
            problems.extend(self.outage.problem.clone());
        }
        systemd::ready();
        match ask(&member, etcd).await {
            Ok((etcd, status)) => {
                (self.etcd, self.outage) = (Some(etcd.clone()), Outage::default());
                problems = self.keep_up(&member, &etcd, status).await?;
            }
            Err(error) if self.outage.problem.is_none() => {
                problems.push(unreachable(&member, &error))
            }
            Err(_) => problems = self.outage.problem.iter().cloned().collect(),
        }
        Ok(problems.into_iter().chain(aside::reminder(&member)).collect())
    }

    /// Waits until it is time for the next look.
    pub async fn pause(&mut self) {
        let is_down = self.etcd.is_none() && self.outage.seen.is_some();
        let interval = if is_down { INTERVAL_WHILE_DOWN } else { INTERVAL_WHILE_WELL };
        if self.etcd.is_some() && self.failure.is_none() && !self.dry_run {
            let _ = timeout(interval, self.schedule.changed()).await;
        } else {
            tokio::time::sleep(interval).await;
        }
    }

    /// For a clean stop. From now on, members and Nodes can join unseen.
    pub fn stop(&self) -> io::Result<()> {
        if !self.dry_run
            && self.outage.problem.is_none()
            && Cluster::read().is_ok_and(|it| it.is_some())
        {
            Cluster::update(|cluster| cluster.is_current = false)?;
        }
        Ok(())
    }

    async fn look_at_data(
        &mut self,
        member: &Member,
        lock: Option<Lock>,
        is_first_look: bool,
    ) -> anyhow::Result<()> {
        let (outage, folder) = (&mut self.outage, member.folder());
        let stamp = Some(stamp(&folder)?);
        // Data that is changing may be in a person's hands.
        let is_still = std::mem::replace(&mut outage.seen, stamp.clone()) == stamp;
        if outage.judged == stamp || !(is_still || is_first_look) {
            return Ok(());
        }
        (outage.judged, outage.judgements) = (stamp, outage.judgements + 1);
        if systemd::is_starting() {
            systemd::extend_start();
            if spawn_blocking(move || Data::looks_whole(&folder)).await?? {
                return Ok(());
            }
        }
        let repair = Repair::examine(self.settings, member, lock).await?;
        let damage = repair.damage();
        let is_suspect = outage.judgements == 1 + STARTS_BEFORE_TRIAL;
        outage.problem = match (self.context.obstacle(self.dry_run), damage) {
            (_, Some(_)) if outage.tries >= MOST_TRIES => outage.problem.take(),
            (Some(why), Some(damage)) => {
                Some(repair.problem(&damage, why, "Without that, it would be repaired."))
            }
            (None, damage) if damage.is_some() || is_suspect => {
                outage.tries += 1;
                repair.run(self.context, damage).await?
            }
            _ => None,
        };
        Ok(())
    }

    /// Brings the record, the tools and the snapshots up to date.
    async fn keep_up(
        &mut self,
        member: &Member,
        etcd: &Etcd,
        status: StatusResponse,
    ) -> anyhow::Result<Vec<Problem>> {
        if self.dry_run {
            return Ok(Vec::new());
        }
        if self.failure.as_ref().is_some_and(|(_, next_try)| Instant::now() < *next_try) {
            record(self.context, member, etcd).await?;
        } else if let Err(error) = self.snapshot_if_due(member, etcd, status).await {
            let folder = Snapshots::of(self.settings).folder;
            let message = format!(
                "No new snapshot of etcd can be taken ({error:#}), so a repair may lose more, or fail."
            );
            let problem = Problem::error(
                Code::SnapshotFailed,
                folder.display(),
                message,
                "Fix that cause, and take one.",
            );
            self.failure = Some((
                problem.with_command("etcd-recovery snapshot; systemctl restart etcd-recovery"),
                Instant::now() + self.pauses.pause(),
            ));
        } else {
            self.failure = None;
            self.pauses.reset();
        }
        Ok(self.failure.iter().map(|(problem, _)| problem.clone()).collect())
    }

    async fn snapshot_if_due(
        &mut self,
        member: &Member,
        etcd: &Etcd,
        status: StatusResponse,
    ) -> anyhow::Result<()> {
        let identity = record(self.context, member, etcd).await?;
        save_tools(member, status).await?;
        let snapshots = Snapshots::of(self.settings).list()?;
        if let Some(reason) =
            self.schedule.reason(etcd, &member.folder(), identity, snapshots.first())?
        {
            take_snapshot(self.context, self.settings, member, etcd, reason).await?;
        }
        Ok(())
    }
}

/// Keeps the service and the commands from working at the same time. A dry run makes no folder for it.
pub async fn lock(dry_run: bool) -> io::Result<Option<Lock>> {
    if !dry_run {
        durable::create_folder(&crate::state_folder(), 0o700)?;
    }
    durable::missing_is_fine(Lock::wait(&crate::state_folder()).await)
}

/// Asks for etcd's status, over `known` or else a new connection.
pub async fn ask(member: &Member, known: Option<Etcd>) -> anyhow::Result<(Etcd, StatusResponse)> {
    let etcd = known.map_or_else(|| Etcd::of(member), Ok)?;
    etcd.status().await.map(|status| (etcd, status))
}

pub fn unreachable(member: &Member, error: &anyhow::Error) -> Problem {
    member.lost_address().unwrap_or_else(|| {
        let message = format!("etcd does not answer ({error:#}), so the cluster has no API here.");
        let remedy = "If the kubelet runs, etcd's log gives the cause.";
        let problem =
            Problem::error(Code::EtcdUnreachable, member.data_dir.display(), message, remedy);
        problem.with_command("tail /var/log/pods/kube-system_etcd-*/etcd/*.log").expected_at_boot()
    })
}

/// Notes how many members and which Nodes the cluster has.
pub async fn record(context: &Context, member: &Member, etcd: &Etcd) -> anyhow::Result<Identity> {
    let identity = Identity::assign(&member.folder())?;
    let members = etcd.count_members().await?;
    // A second member is recorded first. Until it has started, etcd has no leader and does not list its keys.
    Cluster::update(|it| it.members = it.members.max(members))?;
    let nodes = etcd.nodes().await?;
    Cluster::update(|it| {
        let is_current = context.is_service || it.is_current && it.id == identity.cluster;
        *it = Cluster { id: identity.cluster, members, nodes, is_current, ..*it };
    })?;
    Ok(identity)
}

pub async fn save_tools(member: &Member, status: StatusResponse) -> anyhow::Result<()> {
    let member = member.clone();
    spawn_blocking(move || Tools::save(&member, status.version))
        .await?
        .context("cannot keep etcd's tools")
}

pub async fn take_snapshot(
    context: &Context,
    settings: &Settings,
    member: &Member,
    etcd: &Etcd,
    reason: &str,
) -> anyhow::Result<Snapshot> {
    let (folder, authority) = (member.folder(), snapshots::authority(&settings.kubernetes_dir));
    let snapshot =
        Snapshots::of(settings).take(etcd, &folder, Identity::assign(&folder)?, authority).await?;
    let message =
        format!("Took snapshot {} of etcd, of {}.", snapshot.id, text::size(snapshot.size));
    context.reporter.changed("snapshot", reason, snapshot.folder.display(), message);
    Ok(snapshot)
}

fn stamp(member: &Path) -> io::Result<Stamp> {
    let mut stamp = Vec::new();
    for folder in [member.to_owned(), member.join("snap"), member.join("wal")] {
        for entry in durable::missing_is_fine(fs_err::read_dir(folder))?.into_iter().flatten() {
            let entry = entry?;
            if let Some(metadata) = durable::missing_is_fine(entry.metadata())? {
                stamp.push((entry.path(), metadata.size(), metadata.modified()?));
            }
        }
    }
    stamp.sort();
    Ok(stamp)
}
