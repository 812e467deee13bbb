//! What this boot has seen and done, so that a restart of the daemon repeats nothing.
//!
//! Pods are known by UID and never by a time, as these nodes often boot with the wrong date.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use common::durable::{self, missing_is_fine};
use common::small_file;
use serde::{Deserialize, Serialize};

use common::boot::Boot;

const FORMAT: u32 = 1;
const SIZE_LIMIT: u64 = 16 << 20;

/// A first start later than this is an installation, and the pods have long been well.
const LATE: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ledger {
    format: u32,
    boot_id: String,
    /// False after a first start long after the boot.
    pub boot_pass: bool,
    /// The UIDs in this boot's first list: the pods from before the boot.
    pub first_list: Option<BTreeSet<String>>,
    /// The uptime at which the pass ends, done or not. A restart weeks later would help nobody.
    #[serde(default)]
    pub ends_at: Option<Duration>,
    /// Nothing was left to do.
    #[serde(default)]
    pub complete: bool,
    /// By UID.
    pub restarted: BTreeMap<String, PodName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
}

impl std::fmt::Display for PodName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl Ledger {
    /// This boot's ledger in `folder`, or a new one.
    pub fn load(folder: &Path, boot: &Boot) -> anyhow::Result<Self> {
        let path = file_in(folder);
        let stored = missing_is_fine(small_file::read(&path, SIZE_LIMIT))?
            .map(|json| Self::parse(&json))
            .transpose()
            .with_context(|| {
                format!(
                    "cannot read {} (without that file, labelled pods may restart again)",
                    path.display()
                )
            })?;
        Ok(stored.filter(|ledger| ledger.boot_id == boot.id).unwrap_or_else(|| Self {
            format: FORMAT,
            boot_id: boot.id.clone(),
            boot_pass: boot.uptime < LATE,
            first_list: None,
            ends_at: None,
            complete: false,
            restarted: BTreeMap::new(),
        }))
    }

    pub fn save(&self, folder: &Path) -> std::io::Result<()> {
        durable::write_json(&file_in(folder), self)
    }

    fn parse(json: &[u8]) -> anyhow::Result<Self> {
        let ledger: Self = serde_json::from_slice(json)?;
        ensure!(ledger.format == FORMAT, "it has format {}, from a newer release", ledger.format);
        Ok(ledger)
    }
}

fn file_in(folder: &Path) -> PathBuf {
    folder.join("boot.json")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn boot(id: &str, minutes: u64) -> Boot {
        Boot { id: id.into(), uptime: Duration::from_secs(minutes * 60) }
    }

    #[test]
    fn only_a_first_start_soon_after_the_boot_gets_the_boot_pass() {
        let folder = tempfile::tempdir().unwrap();
        let load = |id, minutes| Ledger::load(folder.path(), &boot(id, minutes)).unwrap();
        assert!(!load("a", 16).boot_pass);
        load("a", 1).save(folder.path()).unwrap();
        assert!(load("a", 600).boot_pass, "a restart must not forget a pass that still waits");
        assert!(!load("b", 600).boot_pass, "the last boot's ledger does not count");
    }

    #[test]
    fn format_1_is_read_and_a_later_one_is_refused() {
        let json = r#"{"format":1,"bootId":"a","bootPass":true,"firstList":["u"],
                       "restarted":{"u":{"namespace":"n","name":"p"}}}"#;
        assert_eq!(Ledger::parse(json.as_bytes()).unwrap().restarted["u"].to_string(), "n/p");
        assert!(Ledger::parse(json.replace(":1", ":2").as_bytes()).is_err());
    }
}
