//! Keeps the control plane's files whole: its manifests, kubeconfigs, keys and certificates.
//!
//! kubeadm and most editors do not sync what they write. Each `look` syncs what has changed, and puts it in
//! the `store`. `decide` says what goes back from there. `renewal` replaces the `certificates` that have expired.

mod certificates;
mod decide;
pub mod formats;
mod look;
mod renewal;
mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use common::disk::folder_watch::FolderWatch;
use common::disk::{durable, expected_mounts};
use common::problem::Problem;
use common::program::Context;
use common::text;

use self::formats::State;
use self::look::Found;
use self::renewal::{CLOCK_IS_BEHIND, Renewal};
use self::store::Store;
use crate::cli::Settings;
use crate::code::Code;

const RESCAN_INTERVAL: Duration = Duration::from_secs(60);
/// A file that is being replaced is missing or empty for a moment.
const SETTLING_TIME: Duration = Duration::from_secs(5);

pub struct Files<'a> {
    context: &'a Context,
    settings: &'a Settings,
    dry_run: bool,
    watch: FolderWatch,
    /// No cut can have torn these, so whatever becomes of them is somebody's doing, and is only reported.
    seen_whole: BTreeSet<PathBuf>,
    /// Since when each file has been torn, missing or mismatched.
    odd_since: BTreeMap<PathBuf, Instant>,
    /// Why a repair has failed, and when. Its own write would wake the next look at once.
    failures: BTreeMap<PathBuf, (Instant, String)>,
    renewal: Renewal<'a>,
}

impl<'a> Files<'a> {
    pub fn new(context: &'a Context, settings: &'a Settings, dry_run: bool) -> Self {
        Self {
            context,
            settings,
            dry_run,
            watch: FolderWatch::with_writes(),
            seen_whole: BTreeSet::new(),
            odd_since: BTreeMap::new(),
            failures: BTreeMap::new(),
            renewal: Renewal { context, settings, dry_run, failures: BTreeMap::new() },
        }
    }

    /// Waits until it is time for the next look.
    pub async fn pause(&mut self) {
        let is_settling = self.odd_since.values().any(|since| since.elapsed() < SETTLING_TIME);
        self.watch.changed(if is_settling { SETTLING_TIME } else { RESCAN_INTERVAL }).await;
    }

    /// Returns the problems that are left.
    pub async fn look(&mut self) -> anyhow::Result<Vec<Problem>> {
        look::folders(self.settings).iter().for_each(|(folder, _)| self.watch.add(folder));
        let stored = Store::read()?;
        let mut found = look::look(self.settings, &stored.files)?;
        let folders: BTreeSet<_> = found.keys().map(|path| durable::parent(path)).collect();
        folders.into_iter().for_each(|folder| self.watch.add(folder));
        let is_of_earlier_cluster = decide::is_same_cluster(&found, &stored.files) == Some(false);
        let mut store = if is_of_earlier_cluster { Store::default() } else { stored.clone() };

        // The repairs come before the copies, which a full disk would stop.
        if self.restore_torn(&found, &store) {
            found = look::look(self.settings, &store.files)?;
        }
        let mut problems = self.settled_problems(&found, &store);
        self.forget_removed(&found, &mut store)?;
        let whole = found.iter().filter(|(_, file)| file.state != State::Torn);
        self.seen_whole.extend(whole.map(|(path, _)| path.clone()));
        let kept = self.keep(&found, &mut store, &stored);
        problems.extend(
            self.renewal
                .mend(&with_kubelets_certificate(self.settings, found)?, &mut store)
                .await?,
        );
        problems.extend(
            kept.err().map(|error| crate::run::failure("the copies of the files", &error.into())),
        );
        Ok(problems.into_iter().chain(self.watch.failure()).collect())
    }

    /// Returns whether it has tried any repair.
    fn restore_torn(&mut self, found: &Found, store: &Store) -> bool {
        self.failures.retain(|_, (failed, _)| failed.elapsed() < RESCAN_INTERVAL);
        let mut due = decide::torn(found, &store.files);
        due.retain(|path| !self.seen_whole.contains(*path) && !self.failures.contains_key(*path));
        for path in &due {
            if let Err(why) = self.restore(path, found, store) {
                self.failures.insert((*path).clone(), (Instant::now(), why));
            }
        }
        !due.is_empty()
    }

    /// The error says why the torn `path` was not put back.
    fn restore(&self, path: &PathBuf, found: &Found, store: &Store) -> Result<(), String> {
        let files = decide::to_restore(path, found, &store.files)?;
        self.context.obstacle(self.dry_run).map_or(Ok(()), Err)?;
        for (file, copy) in files {
            // If both halves of a pair were torn, the first one's repair has mended both.
            let now = look::read(file, Some(copy)).map_err(|it| it.to_string())?;
            let Some(now) = now.filter(|now| now.text != *copy) else { continue };
            let name = file.display();
            let mut message = match now.state {
                State::Torn => format!(
                    "{name} was empty or cut short, and was put back from its last good copy."
                ),
                _ => format!(
                    "{name} was put back from its last good copy, to match {}.",
                    path.display()
                ),
            };
            if !now.text.trim_matches(['\0', '\n']).is_empty() {
                let place = store::set_aside(file).map_err(|it| it.to_string())?;
                message += &format!(" What it held is in {}.", place.display());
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

    /// Notes which files are odd, and returns the problems of those that have settled.
    fn settled_problems(&mut self, found: &Found, store: &Store) -> Vec<Problem> {
        let torn = decide::torn(found, &store.files).into_iter().map(|path| {
            let why =
                self.failures.get(path).map_or("it was changed while the node ran", |(_, why)| why);
            (path, decide::torn_problem(path, found, &store.files, why))
        });
        let odd: Vec<_> = torn.chain(decide::suspect(found, &store.files)).collect();
        let missing = store.files.keys().filter(|path| !found.contains_key(*path));
        let since = |path: &PathBuf| {
            (path.clone(), self.odd_since.get(path).copied().unwrap_or_else(Instant::now))
        };
        self.odd_since = odd.iter().map(|(path, _)| *path).chain(missing).map(since).collect();
        odd.into_iter().filter(|(path, _)| self.has_settled(path)).map(|(_, it)| it).collect()
    }

    /// Whether the file has been odd since the daemon started, or for longer than it takes to write one.
    fn has_settled(&self, path: &Path) -> bool {
        !self.seen_whole.contains(path)
            || self.odd_since.get(path).is_some_and(|it| it.elapsed() >= SETTLING_TIME)
    }

    /// Drops the copies of the files that have stayed away, unless their disk is missing.
    fn forget_removed(&self, found: &Found, store: &mut Store) -> io::Result<()> {
        for path in
            self.odd_since.keys().filter(|it| !found.contains_key(*it) && self.has_settled(it))
        {
            if expected_mounts::missing(durable::parent(path))?.is_none() {
                store.files.remove(path);
            }
        }
        Ok(())
    }

    /// Syncs what has changed, and copies what is whole. `stored` is what the store's file has now.
    fn keep(&self, found: &Found, store: &mut Store, stored: &Store) -> io::Result<()> {
        if self.dry_run {
            return Ok(());
        }
        for (path, file) in found {
            if file.state != State::Torn && store.files.get(path) != Some(&file.text) {
                durable::missing_is_fine(
                    durable::sync(path).and_then(|()| durable::sync(durable::parent(path))),
                )?;
            }
        }
        let copies = decide::to_copy(found, &store.files);
        store.files.extend(copies);
        // What another CA has signed must never come back.
        let authority = self.settings.kubernetes_dir.join("pki/ca.crt");
        if store.files.get(&authority) != stored.files.get(&authority) {
            store.before_renewal.clear();
        }
        if store == stored { Store::file().drop_previous_if_settled() } else { store.write() }
    }
}

/// For `status`: a few words on the files, and their problems as they are before any repair.
pub fn status(settings: &Settings) -> anyhow::Result<(String, Vec<Problem>)> {
    const NOT_TRIED: &str = "that has not been tried yet";
    let copies = Store::read()?.files;
    let found = look::look(settings, &copies)?;
    let torn = |path: &PathBuf| {
        let why = decide::to_restore(path, &found, &copies).err().unwrap_or(NOT_TRIED);
        decide::torn_problem(path, &found, &copies, why)
    };
    let mut problems: Vec<_> = decide::torn(&found, &copies).into_iter().map(torn).collect();
    problems.extend(decide::suspect(&found, &copies).map(|(_, problem)| problem));
    let copied = found.keys().filter(|path| copies.contains_key(*path)).count();
    let summary = format!("{}, of which {copied} have a copy", text::count(found.len(), "file"));
    let expired = certificates::expired(
        settings,
        &with_kubelets_certificate(settings, found)?,
        SystemTime::now(),
    );
    problems.extend(
        expired.iter().map(|it| it.problem(if it.is_early { CLOCK_IS_BEHIND } else { NOT_TRIED })),
    );
    Ok((summary, problems))
}

/// That one is not copied. The kubelet keeps its earlier ones, and orphan-reaper goes back to one if it is torn.
fn with_kubelets_certificate(settings: &Settings, mut found: Found) -> io::Result<Found> {
    let path = certificates::of_kubelet(settings);
    found.extend(look::read(&path, None)?.map(|file| (path, file)));
    Ok(found)
}
