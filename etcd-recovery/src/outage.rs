//! While etcd does not run: decides when its data is checked, and has it repaired.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use common::disk::durable::missing_is_fine;
use common::disk::lock::Lock;
use common::problem::Problem;
use common::program::Context;
use common::systemd;
use tokio::task::spawn_blocking;

use crate::cli::Settings;
use crate::data::Data;
use crate::member::Member;
use crate::repair::Repair;
use crate::snapshots::Snapshots;

/// The first check is for etcd's stop, and each further one for a start that has failed.
const CHECKS_BEFORE_TRIAL: u32 = 4;
/// A repair that fails has copied the data, so it is not tried at each of etcd's starts.
const MOST_BUILDS: u32 = 3;

/// The name, size and time of everything in etcd's folder. Each of etcd's starts changes it, even one that fails.
type Listing = Vec<(PathBuf, u64, SystemTime)>;

/// What is known since etcd last answered.
#[derive(Default)]
pub struct Outage {
    at_last_look: Option<Listing>,
    at_last_check: Option<Listing>,
    checks: u32,
    /// How often a repair has got as far as copying data.
    builds: u32,
    /// Damage that only a trial has shown.
    proved: Option<String>,
    pub problem: Option<Problem>,
}

impl Outage {
    pub fn has_begun(&self) -> bool {
        self.at_last_look.is_some()
    }

    /// Whether the data has changed since its last check, and has come to rest. While it changes, it may be in a person's hands.
    pub fn is_due(&mut self, member: &Member, is_first_look: bool) -> io::Result<bool> {
        let listing = Some(list(&member.folder())?);
        let is_at_rest = std::mem::replace(&mut self.at_last_look, listing.clone()) == listing;
        Ok(self.at_last_check != listing && (is_at_rest || is_first_look))
    }

    /// Returns whether it has made a repair. `lock` is that of etcd's database.
    pub async fn check(
        &mut self,
        context: &Context,
        settings: &Settings,
        member: &Member,
        lock: Option<Lock>,
        dry_run: bool,
    ) -> anyhow::Result<bool> {
        (self.at_last_check, self.checks) = (self.at_last_look.clone(), self.checks + 1);
        if systemd::is_starting() {
            systemd::extend_start();
            let (folder, baseline) = (member.folder(), Snapshots::of(settings).baseline(member));
            let data = spawn_blocking(move || Data::read_newest(&folder, baseline)).await??;
            if data.damage().is_none() {
                return Ok(false);
            }
        }
        let (repair, obstacle) =
            (Repair::examine(settings, member, lock).await?, context.obstacle(dry_run));
        let mut damage = repair.damage();
        // What a trial has shown may not hold for the data as it is now, so each repair needs a new one.
        let needs_trial = self.checks == CHECKS_BEFORE_TRIAL || self.proved.is_some();
        if damage.is_none() && needs_trial && obstacle.is_none() && self.builds < MOST_BUILDS {
            self.builds += 1;
            self.proved = repair.try_as_it_is().await?;
            damage.clone_from(&self.proved);
        }
        match (damage, obstacle) {
            (None, _) if self.proved.is_none() => self.problem = None,
            (Some(damage), Some(why)) => {
                self.problem =
                    Some(repair.problem(&damage, why, "Without that, it would be repaired."))
            }
            (Some(damage), None) if self.builds < MOST_BUILDS => {
                self.problem = repair.run(context, &damage, &mut self.builds).await;
                self.proved.take_if(|_| self.problem.is_none());
                return Ok(self.problem.is_none());
            }
            (Some(damage), None) => {
                let remedy = "To try once more, run `etcd-recovery run --once`.";
                self.problem.get_or_insert_with(|| {
                    repair.problem(&damage, "earlier repairs have not helped", remedy)
                });
            }
            (None, _) => {}
        }
        Ok(false)
    }
}

fn list(member: &Path) -> io::Result<Listing> {
    let mut listing = Vec::new();
    for folder in [member.to_owned(), member.join("snap"), member.join("wal")] {
        for entry in missing_is_fine(fs_err::read_dir(folder))?.into_iter().flatten() {
            let entry = entry?;
            if let Some(metadata) = missing_is_fine(entry.metadata())? {
                listing.push((entry.path(), metadata.len(), metadata.modified()?));
            }
        }
    }
    listing.sort();
    Ok(listing)
}
