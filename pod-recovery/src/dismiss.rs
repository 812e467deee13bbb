//! `dismiss`: the operator says that a deleted pod needs no replacement.
//!
//! The kubelet's credential cannot see that an owner was deleted or scaled down. Only the daemon writes
//! the ledger, so this command leaves a marker file beside it, named after the pod's UID.

use std::path::{Path, PathBuf};

use common::disk::durable;
use common::report::{self, Outcome};
use common::settings::UsageError;
use common::text;
use common::time::Boot;

use crate::ledger::{DeletionState, Ledger, store};

pub fn dismiss(run_dir: &Path, pod: &str) -> anyhow::Result<Outcome> {
    let deletions = store::read_ledger(run_dir, &Boot::now()?)?.unwrap_or_default().deletions;
    let awaited =
        deletions.iter().filter(|(_, it)| it.awaits_replacement() && it.pod.to_string() == pod);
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
    for (uid, deletion) in &mut ledger.deletions {
        if deletion.awaits_replacement() && marker(run_dir, uid).exists() {
            deletion.state = DeletionState::Unwanted;
        }
    }
}

fn marker(run_dir: &Path, uid: &str) -> PathBuf {
    run_dir.join(format!("dismissed-{}", uid.replace('/', "-")))
}
