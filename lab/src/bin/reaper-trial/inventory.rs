//! Checks where each file is. It uses only `find` and the quarantine's records, and none of the reaper's code.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Each path, with a file's or a link's device, inode, size and time of last write.
#[derive(Debug, PartialEq, Eq)]
pub struct Inventory(BTreeSet<(PathBuf, String)>);

impl Inventory {
    pub fn of(root: &Path) -> Result<Self> {
        let mut find = Command::new("find");
        find.arg(root).args(["-path"]).arg(root.join("disk")).args(["-prune", "-o"]);
        find.args([
            "-type",
            "d",
            "-printf",
            "%p\\0folder\\0",
            "-o",
            "-printf",
            "%p\\0%D %i %s %T@\\0",
        ]);
        let found = find.output()?;
        ensure!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
        let fields: Vec<_> = found.stdout.split(|&byte| byte == 0).collect();
        let file = |pair: &[&[u8]]| {
            (OsString::from_vec(pair[0].into()).into(), String::from_utf8_lossy(pair[1]).into())
        };
        Ok(Self(fields.chunks_exact(2).map(file).collect()))
    }

    /// Fails unless each file to keep is in its place, or in quarantine under that origin.
    pub fn check_against(&self, before: &Self, root: &Path) -> Result<()> {
        let mut accounted = BTreeSet::new();
        for (path, identity) in &self.0 {
            let mut places =
                ["quarantine", "kubelet/relight-quarantine"].map(|it| root.join(it)).into_iter();
            let place =
                places.find(|place| path.starts_with(place)).unwrap_or(root.join("quarantine"));
            let origin = match path.strip_prefix(&place) {
                Ok(within) if within.iter().nth(1).is_some_and(|name| name == "data") => {
                    ensure!(!ends_in(path, "dies"), "{path:?} is in quarantine");
                    let item = place.join(within.iter().next().context("no ID")?);
                    origin(&item)?.iter().chain(within.iter().skip(2)).collect()
                }
                _ => path.clone(),
            };
            accounted.insert((origin, identity.clone()));
        }
        let outside = before.0.iter().filter(|(path, _)| path.starts_with(root.join("outside")));
        let outside: BTreeSet<_> = outside.map(|(_, identity)| identity).collect();
        for file @ (path, identity) in before.0.iter().filter(|(path, _)| ends_in(path, "keep")) {
            // A view through a bind mount may be detached, as long as the original stays.
            let is_a_view = path.starts_with(root.join("kubelet")) && outside.contains(identity);
            ensure!(is_a_view || accounted.contains(file), "{path:?} is lost");
        }
        Ok(())
    }

    pub fn under(&self, folder: &Path) -> Vec<&(PathBuf, String)> {
        self.0.iter().filter(|(path, _)| path.starts_with(folder)).collect()
    }
}

fn ends_in(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|found| found == ending)
}

fn origin(item: &Path) -> Result<PathBuf> {
    let record: Value = serde_json::from_slice(&fs_err::read(item.join("record.json"))?)?;
    Ok(match serde_json::from_value::<Option<Vec<u8>>>(record["originBytes"].clone())? {
        Some(bytes) => OsString::from_vec(bytes).into(),
        None => record["origin"].as_str().context("no origin")?.into(),
    })
}
