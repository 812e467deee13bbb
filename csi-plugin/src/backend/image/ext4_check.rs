//! Checking an ext4 image with e2fsck, and repairing it where that loses nothing.
//!
//! The steps are: undo a repair that a crash interrupted, look without writing, and repair if the look
//! found errors. A repair writes an undo file, and is undone unless it succeeds completely.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::disk::durable::{self, missing_is_fine};
use common::problem::Problem;
use common::report::Reporter;
use common::text;

use crate::code::Code;
use crate::error::{Error, Result};
use crate::pool::Volume;
use crate::program::{self, run};

pub const SUPERBLOCK_DAMAGED: &str = "its superblock or its group descriptors are damaged";

/// The bits of e2fsck's exit code which say that it corrected errors.
const REPAIRED: i32 = 1 | 2;
/// e2fsck's exit code for an operational error.
const COULD_NOT_RUN: i32 = 8;
/// A full check of a larger filesystem could hold its pod back for minutes after every cut.
const LARGEST_FULL_CHECK: u64 = 4 << 30;

/// Returns a description of the damage that remains, if any.
///
/// `replay_journal` has the kernel replay the journal, and returns whether that worked.
pub fn check(
    reporter: &Reporter,
    volume: &Volume,
    device: &Path,
    replay_journal: impl FnOnce() -> bool,
) -> Result<Option<String>> {
    let (Some(e2fsck), Some(e2undo)) = (program::find("e2fsck"), program::find("e2undo")) else {
        tracing::warn!("volume {} is mounted without a check; install e2fsprogs", volume.id);
        return Ok(None);
    };
    let undo_file = volume.folder.path().join("e2fsck.undo");
    let checker = Checker { reporter, volume, device, e2fsck, e2undo, undo_file };
    checker.undo_interrupted_repair()?;

    let (mut code, mut output) = checker.look(false)?;
    if output.contains("unsupported feature") {
        tracing::warn!("volume {} is mounted without a check; upgrade e2fsprogs", volume.id);
        return Ok(None);
    }
    // With this damage, a repair would delete the journal and then give up.
    if output.contains("trying backup blocks") {
        return Ok(Some(SUPERBLOCK_DAMAGED.into()));
    }
    // A disk that has lost writes in a cut leaves errors and no flag, which only a full check finds. The
    // replay removes the sign of the cut, so this file stands for it until such a check has passed.
    let full_check_due = volume.folder.path().join("needs-full-check");
    let mut in_full = full_check_due.try_exists()?;
    // The journal has unreplayed writes. The kernel replays them and not e2fsck, because e2fsck drops
    // a damaged transaction and all later ones, while the kernel refuses and keeps the journal.
    let was_cut = output.contains("skipping journal recovery");
    if was_cut && fs_err::metadata(volume.folder.image())?.len() <= LARGEST_FULL_CHECK {
        in_full = true;
        // A full pool must not keep a sound volume from its pod.
        durable::write(&full_check_due, b"").ok();
    }
    if was_cut && !replay_journal() {
        // The caller's mount will fail in the same way, and report the kernel's error.
        return Ok(None);
    }
    // The journal may also have held the flag that marks the filesystem as having errors.
    if was_cut || in_full {
        (code, output) = checker.look(in_full)?;
    }
    // A sound filesystem can still be flagged for a check. Only a repair clears the flag.
    let is_clean = code == 0 && !output.contains("check forced");
    let damage = if is_clean { None } else { checker.repair(code == 0)? };
    if damage.is_none() {
        missing_is_fine(fs_err::remove_file(full_check_due))?;
    }
    Ok(damage)
}

struct Checker<'a> {
    reporter: &'a Reporter,
    volume: &'a Volume,
    device: &'a Path,
    e2fsck: PathBuf,
    e2undo: PathBuf,
    undo_file: PathBuf,
}

impl Checker<'_> {
    /// Writes nothing. It reads the whole filesystem if `in_full`, or if that is flagged as having errors.
    fn look(&self, in_full: bool) -> io::Result<(i32, String)> {
        run(Command::new(&self.e2fsck).arg("-n").args(in_full.then_some("-f")), self.device)
    }

    /// Returns the damage that remains. `is_sound` says that the look found no errors.
    fn repair(&self, is_sound: bool) -> Result<Option<String>> {
        let mut e2fsck = Command::new(&self.e2fsck);
        let (code, output) =
            run(e2fsck.args(["-p", "-f", "-z"]).arg(&self.undo_file), self.device)?;
        // `-p` counts it as safe to drop a damaged journal, but that loses synced writes.
        let is_repaired = code & !REPAIRED == 0 && !output.contains("journal has been deleted");
        let has_undo_file = self.undo_file.try_exists()?;
        let name = self.volume.describe();
        // `-p` may have changed some things before it met an error that it could not correct.
        if !is_repaired
            && has_undo_file
            && let (1.., why) = self.undo()?
        {
            let why = findings(&why, self.device);
            tracing::warn!("cannot undo what e2fsck began on {name}: {why}");
        }
        self.remove_undo_file()?;

        let findings = findings(&output, self.device);
        if is_repaired {
            let message = format!("Repaired the filesystem of {name}: {findings}");
            self.report(Code::FilesystemRepaired, message);
        } else if is_sound {
            tracing::warn!("{name} is sound, but stays flagged for a check: {findings}");
        } else if output.contains("No space left") || (code == COULD_NOT_RUN && !has_undo_file) {
            return Err(Error::NoRoom(format!(
                "its ext4 filesystem needs a repair, and e2fsck cannot write {}; make room in the pool",
                self.undo_file.display()
            )));
        } else {
            return Ok(Some(format!("e2fsck says: {findings}")));
        }
        Ok(None)
    }

    /// e2undo refuses if anything else has changed the image since, so this takes back no later write.
    fn undo_interrupted_repair(&self) -> io::Result<()> {
        if self.undo_file.try_exists()? {
            if let (0, _) = self.undo()? {
                let message = format!("Undid an interrupted repair of {}.", self.volume.describe());
                self.report(Code::FilesystemRepairUndone, message);
            }
            self.remove_undo_file()?;
        }
        Ok(())
    }

    fn undo(&self) -> io::Result<(i32, String)> {
        let result = run(Command::new(&self.e2undo).arg(&self.undo_file), self.device)?;
        // e2undo leaves its writes in the device's cache.
        durable::sync(self.device).map(|()| result)
    }

    fn remove_undo_file(&self) -> io::Result<()> {
        let removed = missing_is_fine(fs_err::remove_file(&self.undo_file))?;
        removed.map_or(Ok(()), |()| durable::sync(self.volume.folder.path()))
    }

    fn report(&self, code: Code, message: String) {
        let repair = Problem::repaired(code, &self.volume.id, message);
        self.reporter.repaired("repair", "e2fsck", repair);
    }
}

/// e2fsck's output on one line, without the device's name, which differs from one mount to the next.
fn findings(output: &str, device: &Path) -> String {
    let device = device.display().to_string();
    let is_noise = |line: &&str| {
        ["e2undo", "this can be undone", "check forced"].iter().any(|words| line.contains(words))
    };
    let lines = output.lines().filter(|line| !is_noise(line));
    let words = lines.flat_map(str::split_whitespace).filter(|word| !word.starts_with(&device));
    text::brief(&words.collect::<Vec<_>>().join(" "))
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::backend::image::file;
    use crate::backend::image::filesystem::needs_repair;
    use crate::pool::tests::fixture;
    use crate::pool::{Filesystem, VolumeId};

    /// Puts `newer` in the journal, as the content of `file`.
    const UNREPLAYED: &str = r#"printf 'newer%4091s' >block
        printf "jo -c\njw -b $(debugfs -R 'bmap file 0' image) block\njc\n" | debugfs -w -f - image"#;

    /// An image that holds `file` and `other`, after these commands to debugfs.
    fn ext4(commands: &str) -> (TempDir, Volume) {
        let (folder, pool) = fixture();
        let volume = pool.get(&VolumeId::for_name("pvc-image")).unwrap();
        sh(&volume, "truncate -s 16M image; mkfs.ext4 -q -b 4096 image; printf older >block");
        let commands = format!(r"write block file\nwrite block other\n{commands}\n");
        sh(&volume, &format!("printf '{commands}' | debugfs -w -f - image"));
        (folder, volume)
    }

    fn sh(volume: &Volume, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        let output = shell.current_dir(volume.folder.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        text::decode(&output.stdout)
    }

    /// Here e2fsck replays the journal, because a unit test cannot mount.
    fn check(volume: &Volume) -> Result<Option<String>> {
        super::check(&Reporter::default(), volume, &volume.folder.image(), || {
            sh(volume, "e2fsck -p -E journal_only image");
            true
        })
    }

    #[test]
    fn a_repair_is_undone_also_if_only_the_journal_knew_of_the_errors() {
        let (_folder, volume) = ext4(r"sif file links_count 2\nunlink other");
        sh(&volume, UNREPLAYED);
        // The error code in the journal's superblock.
        let place = "$(($(debugfs -R 'bmap <8> 0' image) * 4096 + 35))";
        sh(&volume, &format!("printf 5 | dd of=image bs=1 seek={place} conv=notrunc"));
        assert!(check(&volume).unwrap().is_some());
        assert!(sh(&volume, "debugfs -R 'stat file' image").contains("Links: 2"));
    }

    #[test]
    fn errors_with_no_flag_keep_a_volume_unmounted_until_they_are_repaired() {
        let (_folder, volume) = ext4("unlink other");
        sh(&volume, UNREPLAYED);
        for _ in 0..2 {
            assert!(check(&volume).unwrap().is_some());
        }
        sh(&volume, "e2fsck -fy image || test $? = 1");
        assert_eq!(check(&volume).unwrap(), None);
        sh(&volume, "test ! -e needs-full-check");
    }

    #[test]
    fn the_advised_command_repairs_a_lost_superblock_at_every_size() {
        let (_folder, volume) = ext4("");
        let advice = || {
            sh(&volume, "debugfs -w -R 'write block file' image");
            sh(&volume, "dd if=/dev/zero of=image bs=4k count=1 conv=notrunc");
            needs_repair(&volume, Filesystem::Ext4, &check(&volume).unwrap().unwrap())
        };
        // This image has one block group, as small images had before they were given two.
        let problem = advice();
        assert!(problem.command.is_none() && problem.remedy.contains("no backup"), "{problem}");

        for mebibytes in [16, 33, 64, 128, 256] {
            sh(&volume, &format!("rm image; truncate -s {mebibytes}M image"));
            file::format(&volume.folder.image(), Filesystem::Ext4).unwrap();
            sh(&volume, &format!("{} || test $? = 1", advice().command.unwrap()));
            assert_eq!(check(&volume).unwrap(), None);
            assert_eq!(sh(&volume, "debugfs -R 'cat file' image"), "older");
        }

        sh(&volume, "rm image; truncate -s 512M image");
        file::format(&volume.folder.image(), Filesystem::Ext4).unwrap();
        sh(&volume, "dd if=/dev/zero of=image bs=4k seek=32768 count=1 conv=notrunc");
        assert!(advice().command.unwrap().contains("-b 98304"));
    }

    /// If a crash interrupted the undo, old blocks would be left beside an empty journal.
    #[test]
    fn the_replay_of_the_journal_is_never_undone() {
        let (_folder, volume) = ext4(r"unlink other\nssv state 2");
        sh(&volume, UNREPLAYED);
        assert!(check(&volume).unwrap().is_some());
        assert_eq!(sh(&volume, "debugfs -R 'cat file' image"), "newer");
    }

    #[test]
    fn a_journal_that_the_kernel_refuses_is_not_dropped() {
        let (_folder, volume) = ext4("");
        sh(&volume, UNREPLAYED);
        let place = "$(($(debugfs -R 'bmap <8> 1' image) * 4096 + 2000))";
        sh(&volume, &format!("printf x | dd of=image bs=1 seek={place} conv=notrunc"));
        let before = sh(&volume, "cksum image");
        super::check(&Reporter::default(), &volume, &volume.folder.image(), || false).unwrap();
        assert_eq!(sh(&volume, "cksum image"), before);
    }

    #[test]
    fn an_undo_file_that_cannot_be_written_is_no_damage_and_stops_no_sound_filesystem() {
        for (commands, is_sound) in [("", true), ("sif file links_count 2", false)] {
            let (_folder, volume) = ext4(&format!(r"{commands}\nssv state 2"));
            sh(&volume, "ln -s nowhere/file e2fsck.undo");
            match check(&volume) {
                Ok(damage) => assert!(is_sound && damage.is_none(), "{damage:?}"),
                Err(error) => assert!(!is_sound && error.to_string().contains("room"), "{error}"),
            }
            assert_eq!(check(&volume).unwrap(), None);
        }
    }

    #[test]
    fn an_undo_file_from_a_crash_does_not_take_back_what_was_written_since() {
        let (_folder, volume) = ext4(r"sif file links_count 2\nssv state 2");
        sh(&volume, "e2fsck -p -z e2fsck.undo image || test -s e2fsck.undo");
        sh(&volume, "debugfs -w -R 'write block since' image");
        assert_eq!(check(&volume).unwrap(), None);
        assert_eq!(sh(&volume, "debugfs -R 'cat since' image"), "older");
    }
}
