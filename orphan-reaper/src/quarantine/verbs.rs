//! The commands `quarantine list`, `restore` and `purge`.

use std::io;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail, ensure};
use common::disk::tree;
use common::problem::Problem;
use common::report::{self, Outcome, Report, Row};
use common::text;
use serde::Serialize;

use super::{Item, Quarantine};
use crate::cli::{QuarantineVerb, Settings};
use crate::code::Code;
use crate::look::folder::{self, Role};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    id: String,
    /// Where the data is now.
    path: String,
    origin: Option<String>,
    time: Option<String>,
    reason: Option<String>,
    pub size_bytes: Option<u64>,
}

impl Row for Listed {
    const HEADER: &[&str] = &["ID", "TIME", "SIZE", "ORIGIN", "REASON"];

    fn cells(&self) -> Vec<String> {
        let cells = [
            Some(self.id.clone()),
            self.time.clone(),
            self.size_bytes.map(text::size),
            self.origin.clone(),
            self.reason.clone(),
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".into())).into()
    }
}

pub fn run(settings: &Settings, verb: QuarantineVerb) -> anyhow::Result<Outcome> {
    let quarantine = Quarantine::new(settings);
    match verb {
        QuarantineVerb::List(output) => return list(&quarantine)?.print(output),
        QuarantineVerb::Restore { id, to } => {
            restore(settings, find(&quarantine.items()?, &id)?, to)?;
        }
        QuarantineVerb::Purge { ids, all } => {
            let items = quarantine.items()?;
            // All IDs are checked first, so that a wrong one deletes nothing.
            let mut chosen =
                ids.iter().map(|id| find(&items, id)).collect::<Result<Vec<_>, _>>()?;
            chosen.extend(items.iter().filter(|_| all));
            chosen.sort_by_key(|item| &item.id);
            chosen.dedup_by_key(|item| &item.id);
            purge(&chosen)?;
        }
    }
    Ok(Outcome::Fine)
}

pub fn list(quarantine: &Quarantine) -> io::Result<Report<Listed>> {
    let mut report = Report::default();
    for item in quarantine.items()? {
        let mut warn = |error: io::Error| {
            let (code, id) = (Code::QuarantineItemUnreadable, &item.id);
            let message = format!("The quarantined item {id} cannot be read in full ({error}).");
            let remedy = "Its data is untouched. Restore it with --to, or purge it.";
            report.problems.push(Problem::warning(code, id, message, remedy));
        };
        let record = item.record().map_err(&mut warn).ok();
        let size_bytes = tree::size(&item.data()).map_err(&mut warn).ok();
        report.items.push(Listed {
            path: item.data().display().to_string(),
            id: item.id,
            origin: record.as_ref().map(|record| record.origin().display().to_string()),
            time: record.as_ref().map(|record| record.time.clone()),
            reason: record.map(|record| record.reason),
            size_bytes,
        });
    }
    let bytes = report.items.iter().filter_map(|item| item.size_bytes).sum();
    report.summary = match report.items.len() {
        0 => "The quarantine is empty.".into(),
        count => {
            format!("The quarantine holds {} ({}).", text::count(count, "item"), text::size(bytes))
        }
    };
    Ok(report)
}

fn find<'a>(items: &'a [Item], id: &str) -> anyhow::Result<&'a Item> {
    let found = items.iter().find(|item| item.id == id);
    found.ok_or_else(|| anyhow!("the quarantine has no item {id:?}; see `quarantine list`"))
}

fn restore(settings: &Settings, item: &Item, to: Option<PathBuf>) -> anyhow::Result<()> {
    let to = match to {
        Some(to) => to,
        None => item.record().context("its origin is unknown, so give --to")?.origin(),
    };
    let pods = settings.kubelet.pods();
    let mut note = "";
    if let Some(within) = super::within(&pods, &to)? {
        // The kubelet spares only what is in a mount point, and deletes the rest of a dead pod's folder.
        let (names, is_folder) =
            (folder::within_pod(&within), item.data().symlink_metadata()?.is_dir());
        let is_spared = is_folder && folder::role(&names) == Role::MountPoint;
        let is_the_kubelets =
            !is_folder && (folder::role(&names) == Role::Record || names == ["userns"]);
        ensure!(
            is_spared || is_the_kubelets && item.record()?.origin() == to,
            "the kubelet may delete what is put at {}; give --to, with a path outside {}",
            to.display(),
            pods.display()
        );
        note = "; move it out of there, or it returns to quarantine";
    }
    match item.restore(&to) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            bail!("{} exists and is left as it is; give --to, with a new path", to.display())
        }
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => bail!(
            "{} is on another mount; copy {} there with `cp -a`, and then purge the item",
            to.display(),
            item.data().display()
        ),
        result => result?,
    }
    Ok(report::print(&(text::printable(&format!("restored {}{note}", to.display())) + "\n"))?)
}

fn purge(items: &[&Item]) -> anyhow::Result<()> {
    let mut failures = Vec::new();
    for item in items {
        match item.purge() {
            Ok(()) => report::print(&format!("purged {}\n", item.id))?,
            Err(error) => failures.push(error.to_string()),
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}
