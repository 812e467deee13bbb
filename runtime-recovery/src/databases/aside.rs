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
/// Beside the old `meta.db`, this names the images that a repair could not restore, one on each line.
const LOST_IMAGES: &str = "lost-images.txt";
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
/// The database `damaged` goes last. After a power cut in between, the next boot therefore finds the same
/// damage, and moves the rest.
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

/// Adds `names` to the images of which only what was set aside is left.
pub fn note_lost_images(paths: &Paths, names: &[String]) -> io::Result<()> {
    let folder = paths.database.with_file_name(FOLDER);
    if names.is_empty() || !fs_err::exists(&folder)? {
        return Ok(());
    }
    let mut all = lost_images(paths);
    all.extend(names.iter().cloned());
    let lines: String = all.into_iter().map(|name| name + "\n").collect();
    durable::write(&folder.join(LOST_IMAGES), lines.as_bytes())
}

fn lost_images(paths: &Paths) -> BTreeSet<String> {
    let list = fs_err::read_to_string(paths.database.with_file_name(FOLDER).join(LOST_IMAGES));
    list.unwrap_or_default().lines().map(String::from).collect()
}

/// Says where the data of earlier repairs is, and whether it is still needed.
pub fn reminder(paths: &Paths) -> Option<Problem> {
    // Until the images are restored, that data is their only copy.
    if Inventory::to_restore().exists() {
        return None;
    }
    let folders = Some(folders(paths)).filter(|folders| !folders.is_empty())?;
    let mut lost = lost_images(paths);
    for image in Inventory::read(&Inventory::latest()).ok()??.images {
        lost.remove(&image.name);
    }
    let problem = |message: &str, remedy: &str| {
        Problem::warning(Code::DatabasesSetAside, paths.database.display(), message, remedy)
    };
    Some(if lost.is_empty() {
        let message = "containerd's old databases were set aside in a repair, and take up space.";
        problem(message, "Remove them once the pods run.").with_command(format!("rm -r {folders}"))
    } else {
        let names = text::brief(&Vec::from_iter(lost).join(", "));
        problem(
            &format!("A repair of containerd's databases could not restore {names}."),
            &format!("Pull or import those images again. What is left of them is in {folders}."),
        )
    })
}
