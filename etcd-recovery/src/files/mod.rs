//! Keeps the control plane's files whole: its manifests, kubeconfigs, keys and certificates.
//!
//! kubeadm and most editors do not sync what they write. Each `look` syncs what has changed, and puts it in
//! the `store`. `decide` says what goes back from there, and `certificates` renews what has expired.

mod certificates;
mod decide;
mod formats;
mod look;
mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use common::disk::durable;
use common::disk::folder_watch::FolderWatch;
use common::problem::Problem;
use common::program::Context;
use common::{systemd, text};

use self::certificates::Expired;
use self::formats::State;
use self::look::Found;
use self::store::Store;
use crate::cli::Settings;
use crate::code::Code;

const RESCAN_INTERVAL: Duration = Duration::from_secs(60);
/// A file that is being replaced is missing or empty for a moment.
const SETTLING_TIME: Duration = Duration::from_secs(5);
/// A renewal makes a key, which takes a slow node seconds.
const RENEWAL_RETRY_INTERVAL: Duration = Duration::from_secs(10 * 60);
/// Three renewals of every certificate.
const MOST_KEPT_RENEWALS: usize = 36;

pub struct Files<'a> {
    context: &'a Context,
    settings: &'a Settings,
    dry_run: bool,
    watch: FolderWatch,
    /// Since when each file has been torn, missing or mismatched. It is `None` before the first look.
    odd_since: Option<BTreeMap<PathBuf, Instant>>,
    failed_renewals: BTreeMap<PathBuf, (Instant, Problem)>,
}

impl<'a> Files<'a> {
    pub fn new(context: &'a Context, settings: &'a Settings, dry_run: bool) -> Self {
        let watch = FolderWatch::with_writes();
        Self {
            context,
            settings,
            dry_run,
            watch,
            odd_since: None,
            failed_renewals: BTreeMap::new(),
        }
    }

    /// Waits until it is time for the next look.
    pub async fn pause(&mut self) {
        let is_settling =
            self.odd_since.iter().flatten().any(|(_, since)| since.elapsed() < SETTLING_TIME);
        self.watch.changed(if is_settling { SETTLING_TIME } else { RESCAN_INTERVAL }).await;
    }

    /// Returns the problems that are left.
    pub async fn look(&mut self) -> anyhow::Result<Vec<Problem>> {
        look::folders(self.settings).iter().for_each(|(folder, _)| self.watch.add(folder));
        let (found, stored) = (look::look(self.settings)?, Store::read()?);
        let mismatches: Vec<_> = decide::mismatches(&found, &stored.files).collect();
        let missing = stored.files.keys().filter(|path| !found.contains_key(*path));
        let settled = self.settle(
            decide::torn(&found).chain(missing).chain(mismatches.iter().map(|(path, _)| *path)),
        );

        let mismatches = mismatches.into_iter().filter(|(path, _)| settled.contains(*path));
        let mut problems: Vec<_> =
            mismatches.map(|(_, problem)| problem).chain(self.watch.failure()).collect();
        // The repairs come before the copies, which a full disk would stop.
        for path in decide::torn(&found).filter(|path| settled.contains(*path)) {
            problems.extend(
                self.restore(path, &found, &stored)
                    .err()
                    .map(|why| decide::torn_problem(path, &why)),
            );
        }
        let mut store = stored.clone();
        store.files.retain(|path, _| found.contains_key(path) || !settled.contains(path));
        let found = look::look(self.settings)?;
        if !self.dry_run {
            let changed =
                found.iter().filter(|(path, file)| store.files.get(*path) != Some(&file.text));
            changed
                .filter(|(_, file)| file.state != State::Torn)
                .try_for_each(|(path, _)| sync(path))?;
            let copies: Vec<_> = decide::to_copy(&found, &store.files).collect();
            store.files.extend(copies.into_iter().map(|(path, text)| (path.clone(), text.clone())));
            // What another CA has signed must never come back, as after `kubeadm reset`.
            let authority = self.settings.kubernetes_dir.join("pki/ca.crt");
            if store.files.get(&authority) != stored.files.get(&authority) {
                store.before_renewal.clear();
            }
            if store != stored {
                store.write()?;
            }
        }
        problems.extend(
            self.mend_certificates(with_kubelets_certificate(self.settings, found)?, store).await?,
        );
        Ok(problems)
    }

    /// Notes which files are `odd` now, and returns those that have been so for long enough. At the first look, all have.
    fn settle<'p>(&mut self, odd: impl Iterator<Item = &'p PathBuf>) -> BTreeSet<PathBuf> {
        let now = Instant::now();
        let since = |path: &PathBuf| match &self.odd_since {
            Some(earlier) => earlier.get(path).copied().unwrap_or(now),
            None => now.checked_sub(SETTLING_TIME).unwrap_or(now),
        };
        let odd: BTreeMap<_, _> = odd.map(|path| (path.clone(), since(path))).collect();
        let settled = odd
            .iter()
            .filter(|(_, since)| now - **since >= SETTLING_TIME)
            .map(|(path, _)| path.clone())
            .collect();
        self.odd_since = Some(odd);
        settled
    }

    /// The error says why the torn `path` was not put back.
    fn restore(&self, path: &PathBuf, found: &Found, store: &Store) -> Result<(), String> {
        let files = decide::to_restore(path, found, &store.files)?;
        self.context.obstacle(self.dry_run).map_or(Ok(()), Err)?;
        for (file, copy) in files {
            let Some(now) =
                look::read(file).map_err(|it| it.to_string())?.filter(|now| now.text != *copy)
            else {
                continue;
            };
            if found.get(file).is_none_or(|seen| seen.text != now.text) {
                return Err("it has just changed".into());
            }
            let (name, has_content) =
                (file.display(), !now.text.trim_matches(['\0', '\n']).is_empty());
            let mut message = match now.state {
                State::Torn => format!(
                    "{name} was empty or cut short, and was put back from its last good copy."
                ),
                _ => format!(
                    "{name} was put back from its last good copy, to match {}.",
                    path.display()
                ),
            };
            if has_content {
                store::set_aside(file).map_err(|it| it.to_string())?;
                message +=
                    &format!(" What it held is in {}.", store::place_to_set_aside(file).display());
            }
            store::overwrite(file, copy).map_err(|it| it.to_string())?;
            self.context.reporter.repaired(
                "restore",
                "torn-file",
                Problem::repaired(Code::TornControlPlaneFile, name, message),
            );
        }
        Ok(())
    }

    async fn mend_certificates(
        &mut self,
        found: Found,
        mut store: Store,
    ) -> anyhow::Result<Vec<Problem>> {
        let (now, obstacle) = (SystemTime::now(), self.context.obstacle(self.dry_run));
        let due = store
            .before_renewal
            .iter()
            .filter(|it| obstacle.is_none() && certificates::is_due_back(it, &found, now));
        for (path, text) in due.flatten() {
            store::overwrite(path, text)?;
            let message = format!(
                "{} was renewed while the clock was ahead. The earlier one is valid now, and was put back.",
                path.display()
            );
            self.context.reporter.repaired(
                "restore",
                "clock-went-back",
                Problem::repaired(Code::CertificatesPutBack, path.display(), message),
            );
        }

        let mut problems = Vec::new();
        self.failed_renewals.retain(|_, (failed, _)| failed.elapsed() < RENEWAL_RETRY_INTERVAL);
        for expired in certificates::expired(self.settings, &found, now) {
            if let Some(why) = obstacle {
                problems.push(expired.problem(why));
            } else if let Some((_, problem)) = self.failed_renewals.get(&expired.path) {
                problems.push(problem.clone());
            } else if let Err(error) = self.renew(&expired, &found, &mut store, now).await {
                let problem = expired.problem(&format!("{error:#}"));
                self.failed_renewals.insert(expired.path, (Instant::now(), problem.clone()));
                problems.push(problem);
            }
        }
        Ok(problems)
    }

    async fn renew(
        &self,
        expired: &Expired,
        found: &Found,
        store: &mut Store,
        now: SystemTime,
    ) -> anyhow::Result<()> {
        systemd::extend_start();
        let renewed = expired.renew(self.settings, found, now).await?;
        let earlier = expired.files(found);
        if !store.before_renewal.contains(&earlier) {
            store.before_renewal.push(earlier);
            store
                .before_renewal
                .drain(..store.before_renewal.len().saturating_sub(MOST_KEPT_RENEWALS));
            store.write()?;
        }
        // The key comes before the certificate. After a cut in between, that is still expired, and is renewed again.
        renewed.iter().rev().try_for_each(|(path, text)| store::overwrite(path, text))?;
        let name = expired.path.display();
        let message = format!(
            "{name} expired on {}, and was renewed. The old one is kept, in case the clock is wrong.",
            expired.since()
        );
        self.context.reporter.repaired(
            "renew",
            "expired",
            Problem::repaired(Code::CertificateExpired, name, message),
        );
        Ok(())
    }
}

/// For `status`: a few words on the files, and their problems as they are before any repair.
pub fn status(settings: &Settings) -> anyhow::Result<(String, Vec<Problem>)> {
    const NOT_TRIED: &str = "that has not been tried yet";
    let (found, store) = (look::look(settings)?, Store::read()?);
    let torn = |path: &PathBuf| {
        decide::torn_problem(
            path,
            decide::to_restore(path, &found, &store.files).err().unwrap_or(NOT_TRIED),
        )
    };
    let mut problems: Vec<_> = decide::torn(&found).map(torn).collect();
    problems.extend(decide::mismatches(&found, &store.files).map(|(_, problem)| problem));
    let copied = found.keys().filter(|path| store.files.contains_key(*path)).count();
    let summary = format!("{}, of which {copied} have a copy", text::count(found.len(), "file"));
    let expired = certificates::expired(
        settings,
        &with_kubelets_certificate(settings, found)?,
        SystemTime::now(),
    );
    problems.extend(expired.iter().map(|it| it.problem(NOT_TRIED)));
    Ok((summary, problems))
}

/// That one is not copied, since the kubelet keeps its earlier ones.
fn with_kubelets_certificate(settings: &Settings, mut found: Found) -> anyhow::Result<Found> {
    let path = certificates::of_kubelet(settings);
    found.extend(look::read(&path)?.map(|file| (path, file)));
    Ok(found)
}

fn sync(path: &Path) -> std::io::Result<()> {
    durable::missing_is_fine(
        durable::sync(path).and_then(|()| durable::sync(durable::parent(path))),
    )
    .map(drop)
}
