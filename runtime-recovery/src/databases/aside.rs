//! Moves containerd's data to where neither containerd nor its garbage collector looks.
//!
//! Each item goes to `relight-set-aside/NUMBER` in its own folder, since those folders may be on different disks.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use common::disk::durable;
use common::problem::Problem;
use common::text;

use super::Inventory;
use crate::code::Code;
use crate::containerd::Paths;

const FOLDER: &str = "relight-set-aside";
/// With this many repairs still set aside, the next damage is left to a person.
pub const MOST_REPAIRS: u32 = 3;

/// `meta.db`, and the snapshotter's `metadata.db`.
pub fn databases(paths: &Paths) -> [PathBuf; 2] {
    [paths.database.clone(), paths.snapshotter.join("metadata.db")]
}

/// The databases, and all that a containerd with new ones would delete or trip over.
fn items(paths: &Paths) -> Vec<PathBuf> {
    // CRI keeps the volumes that an image declares with each container's folder.
    let cri = paths.root().join("io.containerd.grpc.v1.cri");
    let mut items = vec![paths.blobs().0, paths.snapshots(), cri.join("containers")];
    items.extend(databases(paths));
    items
}

fn place(item: &Path, number: u32) -> PathBuf {
    item.with_file_name(FOLDER).join(number.to_string()).join(item.file_name().unwrap_or_default())
}

/// The first number that no repair has used. A repair that was interrupted has used one too.
pub fn free_number(paths: &Paths) -> u32 {
    let is_free = |number: &u32| !items(paths).iter().any(|item| place(item, *number).exists());
    (1..u32::MAX).find(is_free).unwrap_or(u32::MAX)
}

/// Moves everything, or on an error, nothing.
///
/// The database `damaged` goes last. After a power cut in between, the next boot so finds the same damage,
/// and moves the rest.
pub fn move_all(paths: &Paths, damaged: &Path) -> io::Result<()> {
    let (mut items, number) = (items(paths), free_number(paths));
    items.sort_by_key(|item| item == damaged);
    let mut moved = Vec::new();
    let result = items.iter().try_for_each(|item| {
        if fs_err::exists(item)? {
            let place = place(item, number);
            durable::create_folder(durable::parent(&place), 0o700)?;
            durable::rename(item, &place)?;
            moved.push((item, place));
        }
        Ok(())
    });
    if result.is_err() {
        moved.iter().rev().try_for_each(|(item, place)| durable::rename(place, item))?;
    }
    result
}

/// Each copy of `item` that has been set aside, the newest last.
pub fn copies(item: &Path) -> Vec<PathBuf> {
    let repairs = std::fs::read_dir(item.with_file_name(FOLDER)).into_iter().flatten().flatten();
    let numbers: BTreeSet<u32> =
        repairs.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    numbers.into_iter().map(|number| place(item, number)).filter(|place| place.exists()).collect()
}

/// The folders that hold what was set aside, as words of a shell command.
pub fn folders(paths: &Paths) -> String {
    let folders = items(paths).into_iter().map(|item| item.with_file_name(FOLDER));
    let existing: BTreeSet<_> = folders.filter(|folder| folder.exists()).collect();
    existing.iter().map(|folder| text::shell_word(folder.display())).collect::<Vec<_>>().join(" ")
}

/// Says where the data of earlier repairs is, once it is no longer needed.
pub fn reminder(paths: &Paths) -> Option<Problem> {
    // Until the images are restored, that data is their only copy.
    if Inventory::to_restore().exists() {
        return None;
    }
    let folders = Some(folders(paths)).filter(|folders| !folders.is_empty())?;
    let problem = Problem::warning(
        Code::DatabasesSetAside,
        paths.database.display(),
        "containerd's old databases and layers were set aside in a repair, and take up space.",
        "Remove them once the pods run.",
    );
    Some(problem.with_command(format!("rm -r {folders}")))
}
