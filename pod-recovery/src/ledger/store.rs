//! Keeps the ledger in a file under `/run`, and its unfinished deletions in one that outlasts the boot.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use common::disk::durable::{self, missing_is_fine};
use common::disk::stored::Format;
use common::time::Boot;
use serde::{Deserialize, Serialize};

use super::{Deletion, Deletions, Ledger, OwnerRecord, Owners};

/// Each later format only adds fields, which have defaults.
const LEDGER_FORMAT: Format = Format { version: 4, size_limit: 16 << 20 };
const UNFINISHED_FORMAT: Format = Format { version: 1, size_limit: 16 << 20 };

/// With no earlier boot on record, a first start later than this is an installation on a running node.
const INSTALLATION_UPTIME: Duration = Duration::from_secs(15 * 60);
/// A boot can take hours to check its disks. A first start later than this is by hand, on a running node.
const SLOWEST_BOOT: Duration = Duration::from_secs(12 * 60 * 60);

/// What the next boot needs in order to go on waiting for the replacements of deleted pods.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Unfinished {
    deletions: Deletions,
    owners: Owners,
}

pub struct Store {
    pub ledger: Ledger,
    /// Why the unfinished deletions are not on the disk. A full disk must not stop a recovery.
    pub disk_error: Option<io::Error>,
    /// Set in a dry run, which writes nothing.
    pub is_read_only: bool,
    ledger_path: PathBuf,
    unfinished_path: PathBuf,
    saved_ledger: Option<Ledger>,
    saved_unfinished: Unfinished,
}

impl Store {
    /// Opens this boot's ledger, or begins one. `last_boot` is the latest ID in the history of boots.
    pub fn open(
        run_dir: &Path,
        state_folder: &Path,
        boot: &Boot,
        last_boot: Option<&str>,
    ) -> anyhow::Result<Self> {
        let unfinished_path = state_folder.join("pod-recovery.deletions.json");
        let unfinished = missing_is_fine(UNFINISHED_FORMAT.read::<Unfinished>(&unfinished_path))
            .inspect_err(|error| tracing::warn!("ignoring {}: {error}", unfinished_path.display()));
        let unfinished = unfinished.ok().flatten().unwrap_or_default();

        let has_rebooted = last_boot.is_some_and(|id| id != boot.id);
        let restart_deadline = |it: &Deletion| Deletion { at: boot.uptime, ..it.clone() };
        let ledger = read_ledger(run_dir, boot)?.unwrap_or_else(|| Ledger {
            boot_id: boot.id.clone(),
            wants_boot_pass: boot.uptime
                < if has_rebooted { SLOWEST_BOOT } else { INSTALLATION_UPTIME },
            deletions: (unfinished.deletions.iter())
                .map(|(uid, deletion)| (uid.clone(), restart_deadline(deletion)))
                .collect(),
            owners: unfinished.owners.clone(),
            ..Ledger::default()
        });
        Ok(Self {
            ledger,
            disk_error: None,
            is_read_only: false,
            ledger_path: ledger_path(run_dir),
            unfinished_path,
            saved_ledger: None,
            saved_unfinished: unfinished,
        })
    }

    /// Writes whatever has changed.
    pub fn save(&mut self) -> io::Result<()> {
        let is_saved = self.saved_ledger.as_ref() == Some(&self.ledger);
        if self.is_read_only || is_saved && self.disk_error.is_none() {
            return Ok(());
        }
        LEDGER_FORMAT.write(&self.ledger_path, &self.ledger)?;
        self.saved_ledger = Some(self.ledger.clone());
        self.disk_error = self.save_unfinished().err();
        Ok(())
    }

    pub fn state_folder(&self) -> &Path {
        durable::parent(&self.unfinished_path)
    }

    fn save_unfinished(&mut self) -> io::Result<()> {
        let unfinished = Unfinished::of(&self.ledger);
        if unfinished != self.saved_unfinished {
            UNFINISHED_FORMAT.save(&self.unfinished_path, 0o700, &unfinished)?;
            self.saved_unfinished = unfinished;
        }
        Ok(())
    }
}

impl Unfinished {
    /// Takes every deletion of each owner that is a pod short, since the finished ones say which of its
    /// pods already replace another. Uptimes mean nothing in the next boot, so they are cleared.
    fn of(ledger: &Ledger) -> Self {
        let short = ledger.short_owners();
        let mut unfinished = Self::default();
        for (uid, deletion) in &ledger.deletions {
            if deletion.owner_uid().is_some_and(|owner| short.contains(owner)) {
                let carried = Deletion {
                    at: Duration::ZERO,
                    gone_at: None,
                    is_from_earlier_boot: true,
                    // If etcd is restored, the pod may exist again.
                    confirmed: !deletion.awaits_replacement(),
                    has_event: true,
                    ..deletion.clone()
                };
                unfinished.deletions.insert(uid.clone(), carried);
            }
        }
        for (uid, owner) in ledger.owners.iter().filter(|(uid, _)| short.contains(uid.as_str())) {
            let original_pods = owner.original_pods.clone();
            let carried = OwnerRecord { original_pods, ..OwnerRecord::default() };
            unfinished.owners.insert(uid.clone(), carried);
        }
        unfinished
    }
}

/// This boot's ledger, if it has been begun.
pub fn read_ledger(run_dir: &Path, boot: &Boot) -> anyhow::Result<Option<Ledger>> {
    let path = ledger_path(run_dir);
    let stored =
        missing_is_fine(LEDGER_FORMAT.read_since::<Ledger>(1, &path)).with_context(|| {
            let path = path.display();
            format!("cannot read {path} (without that file, labelled pods may restart again)")
        })?;
    Ok(stored.filter(|ledger| ledger.boot_id == boot.id))
}

fn ledger_path(run_dir: &Path) -> PathBuf {
    run_dir.join("boot.json")
}

#[cfg(test)]
mod tests {
    use common::testing::{check_size_limit, damaged, seeded};
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    const FIXTURE_1: &str = include_str!("../../tests/boot-format-1.json");
    const FIXTURE_2: &str = include_str!("../../tests/boot-format-2.json");
    const FIXTURE_3: &str = include_str!("../../tests/boot-format-3.json");
    const FIXTURE_4: &str = include_str!("../../tests/boot-format-4.json");
    const UNFINISHED: &str = include_str!("../../tests/deletions-format-1.json");

    fn boot(id: &str, minutes: u64) -> Boot {
        Boot { id: id.into(), uptime: Duration::from_secs(minutes * 60) }
    }

    fn open_with(folder: &Path, content: &[u8]) -> anyhow::Result<Store> {
        std::fs::write(ledger_path(folder), content).unwrap();
        Store::open(folder, folder, &boot("b", 1), None)
    }

    fn json(text: &str) -> Value {
        serde_json::from_str(text).unwrap()
    }

    #[test]
    fn a_slow_boot_gets_its_pass_and_a_late_installation_gets_none() {
        let folder = tempfile::tempdir().unwrap();
        let open = |id, minutes, last_boot| {
            Store::open(folder.path(), folder.path(), &boot(id, minutes), last_boot).unwrap()
        };
        assert!(open("a", 14, None).ledger.wants_boot_pass);
        assert!(!open("a", 16, None).ledger.wants_boot_pass);
        assert!(!open("a", 16, Some("a")).ledger.wants_boot_pass);
        assert!(open("b", 600, Some("a")).ledger.wants_boot_pass);
        assert!(!open("b", 721, Some("a")).ledger.wants_boot_pass);

        open("b", 600, Some("a")).save().unwrap();
        assert!(open("b", 601, Some("b")).ledger.wants_boot_pass, "a restart forgot the pass");
        assert!(!open("c", 601, None).ledger.wants_boot_pass, "another boot's ledger counted");
    }

    #[test]
    fn formats_1_to_4_are_read_whole_and_a_later_one_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let saved_again = |fixture: &str| {
            open_with(folder.path(), fixture.as_bytes()).unwrap().save().unwrap();
            json(&std::fs::read_to_string(ledger_path(folder.path())).unwrap())
        };
        let as_format_4 = |fixture| {
            let mut upgraded = json(fixture);
            (upgraded["format"], upgraded["pressure"]) = (json!(4), json!(null));
            upgraded
        };
        assert_eq!(saved_again(FIXTURE_4), json(FIXTURE_4));
        assert_eq!(saved_again(FIXTURE_3), as_format_4(FIXTURE_3));

        let mut upgraded = as_format_4(FIXTURE_2);
        upgraded["pass"]["awaited"] = json!({});
        assert_eq!(saved_again(FIXTURE_2), upgraded);

        let mut upgraded = as_format_4(FIXTURE_1);
        upgraded["inPlace"] = json!({});
        (upgraded["pass"]["extended"], upgraded["pass"]["awaited"]) = (json!(null), json!({}));
        upgraded["held"]["b"]["cause"] = json!("apiServer");
        for it in upgraded["actions"].as_object_mut().unwrap().values_mut() {
            (it["wasMisplaced"], it["isFromEarlierBoot"]) = (json!(false), json!(false));
            (it["replacement"], it["rejectedAt"]) = (json!(null), json!(null));
        }
        assert_eq!(saved_again(FIXTURE_1), upgraded);

        let later = FIXTURE_4.replace("\"format\": 4", "\"format\": 5");
        assert!(open_with(folder.path(), later.as_bytes()).is_err());
    }

    #[test]
    fn format_1_of_the_unfinished_deletions_is_read_whole() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("pod-recovery.deletions.json"), UNFINISHED).unwrap();
        let store = Store::open(folder.path(), folder.path(), &boot("b", 1), None).unwrap();
        let mut saved_again = json!(Unfinished::of(&store.ledger));
        saved_again["format"] = json!(1);
        assert_eq!(saved_again, json(UNFINISHED));
    }

    #[test]
    fn a_torn_ledger_is_never_taken_for_an_empty_one() {
        let folder = tempfile::tempdir().unwrap();
        proptest!(seeded(), |(content in damaged(FIXTURE_2.as_bytes()))| {
            if let Ok(store) = open_with(folder.path(), &content) {
                let boot_id = &json(&String::from_utf8_lossy(&content))["bootId"];
                prop_assert_eq!(store.ledger.deletions.is_empty(), boot_id != "b");
            }
        });
    }

    #[test]
    fn a_ledger_may_have_16_mib() {
        let folder = tempfile::tempdir().unwrap();
        let read = || read_ledger(folder.path(), &boot("b", 1));
        check_size_limit(&ledger_path(folder.path()), FIXTURE_2.as_bytes(), 16 << 20, read)
            .unwrap();
    }
}
