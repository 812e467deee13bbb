//! `dismiss`: an operator's word that a deleted pod needs no replacement.
//!
//! The kubelet's credential cannot see that an owner was deleted or scaled down. The daemon is the
//! ledger's only writer, so the word is left beside it, as a file named by the pod's UID.

use std::path::{Path, PathBuf};

use common::disk::durable;
use common::report::{self, Outcome};
use common::settings::UsageError;
use common::text;
use common::time::Boot;

use crate::ledger::{Fate, Ledger};

pub fn dismiss(run_dir: &Path, pod: &str) -> anyhow::Result<Outcome> {
    let ledger = Ledger::load(run_dir, &Boot::now()?)?;
    let awaited =
        ledger.actions.iter().filter(|(_, it)| it.is_awaited() && it.pod.to_string() == pod);
    let markers: Vec<_> = awaited.map(|(uid, _)| marker(run_dir, uid)).collect();
    if markers.is_empty() {
        let problem =
            format!("no replacement of {pod} is awaited; `pod-recovery status` names the pods");
        return Err(UsageError(problem).into());
    }
    markers.iter().try_for_each(|marker| durable::write(marker, b""))?;
    report::print(&format!("A replacement of {} is no longer awaited.\n", text::printable(pod)))?;
    Ok(Outcome::Fine)
}

/// Stops waiting for the replacements that have been dismissed.
pub fn apply(run_dir: &Path, ledger: &mut Ledger) {
    for (uid, action) in &mut ledger.actions {
        if action.is_awaited() && marker(run_dir, uid).exists() {
            action.result = Fate::Unwanted;
        }
    }
}

fn marker(run_dir: &Path, uid: &str) -> PathBuf {
    run_dir.join(format!("dismissed-{}", uid.replace('/', "-")))
}
