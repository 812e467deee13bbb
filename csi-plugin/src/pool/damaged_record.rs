//! Tells the operator how to write a volume's record again, from what is still in its folder.

use common::problem::Problem;
use common::text;

use super::id::VolumeId;
use super::layout::Folder;
use super::record::PROJECTS;
use crate::code::Code;
use crate::kernel::quota;

pub fn problem(id: &VolumeId, folder: &Folder, why: &str, remedy: &str) -> Problem {
    let path = folder.path().display();
    let message = format!(
        "The record in {path} is unusable ({why}), so the volume is neither mounted nor deleted."
    );
    Problem::error(
        Code::VolumeRecordDamaged,
        id,
        message,
        format!("Its data is untouched. {remedy}"),
    )
}

/// One value is left to the operator, because only the PV has it. A folder does not show its size,
/// and a filesystem in an image may be one that a pod made on a raw block volume.
pub fn how_to_rewrite(id: &VolumeId, folder: &Folder) -> String {
    let (fields, hint) = if let Ok(image) = folder.image().symlink_metadata() {
        let (size, image) = (image.len(), text::shell_word(folder.image().display()));
        let hint = format!(
            "FSTYPE is none if the PV has volumeMode Block, and otherwise what `blkid -o value -s TYPE {image}` prints."
        );
        (format!(r#"{size}, "backend": "image", "filesystem": "FSTYPE""#), hint)
    } else {
        let backend = match quota::project_of(&folder.data()) {
            Ok(Some(id)) if PROJECTS.contains(&id) => format!(r#""quota", "project": {id}"#),
            _ => r#""directory""#.into(),
        };
        let hint = format!("BYTES is the capacity that `kubectl get pv {id}` shows, in bytes.");
        (format!(r#"BYTES, "backend": {backend}"#), hint)
    };
    let record = format!(r#"{{"format": 1, "name": "{id}", "capacityBytes": {fields}}}"#);
    let file = text::shell_word(folder.record_file().display());
    // The new record has no history, so it could not tell an outdated PV that asks for deletion.
    format!(
        "Unless the file merely cannot be read now, or a later release wrote it, set the PV's reclaim \
         policy to Retain and run `echo '{record}' | install --backup=numbered -m 600 /dev/stdin {file}`. {hint}"
    )
}
