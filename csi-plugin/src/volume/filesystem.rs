//! Mounting an image's filesystem, after a check if nothing has it mounted yet.
//!
//! Only repairs that lose nothing are made: `e2fsck -p`, and the replay of a journal or a log. An
//! image that needs more is left as it was, with a note beside it for `status`.

use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use common::disk::durable::{self, missing_is_fine};
use common::disk::lock::Lock;
use common::disk::small_file;
use common::legacy::logging;
use common::{text, time};
use fs_err::File;
use rustix::io::Errno;

use super::image;
use crate::error::{self, Doing, Error, Result};
use crate::kernel::loop_device::Loop;
use crate::kernel::mount::Detached;
use crate::pool::{Filesystem, Volume};

/// The kubelet retries a mount every two minutes, and a full check of a large image takes longer.
/// So damage is believed for this long, or until the image changes or the node boots.
const RECHECK_AFTER: Duration = Duration::from_secs(60 * 60);

/// From e2fsck's exit code.
const REPAIRED: i32 = 1 | 2;
const COULD_NOT_RUN: i32 = 8;

pub fn mount(
    volume: &Volume,
    filesystem: Filesystem,
    device: &Loop,
    options: &[String],
) -> Result<Detached> {
    let mount = |options: &[String]| {
        // A restored copy has its original's UUID, and XFS would refuse whichever comes second.
        let own = (filesystem == Filesystem::Xfs).then(|| "nouuid".to_owned());
        let options: Vec<_> = options.iter().cloned().chain(own).collect();
        let mount = Detached::filesystem(filesystem.name(), device.path(), &options)?;
        // A filesystem that has shut down can still be mounted a second time.
        rustix::fs::fstat(mount.root()?).doing(|| "read the filesystem's top folder".into())?;
        Ok(mount)
    };
    if device.is_claimed()? {
        return mount(options);
    }

    // The command that we advise takes this lock too, so that no pod starts in the middle of it.
    let _lock = Lock::acquire(&volume.folder.image(), Duration::ZERO).map_err(|error| {
        Error::Blocked(format!("volume {} waits for its repair to end: {error}", volume.id))
    })?;
    let damage = match filesystem {
        Filesystem::Ext4 => match noted_damage(volume) {
            Some((cause, age)) if age < RECHECK_AFTER.min(time::uptime().unwrap_or_default()) => {
                return Err(needs_repair(volume, filesystem, &cause));
            }
            _ => check_ext4(volume, device.path(), || mount(&["ro".into()]).is_ok())?,
        },
        _ => check_xfs(device.path())?,
    };
    let cause = match damage {
        Some(cause) => cause,
        None => match mount(options) {
            Ok(mount) => {
                missing_is_fine(fs_err::remove_file(note_file(volume))).ok();
                return Ok(mount);
            }
            Err(Error::Io(error)) if may_be_damage(&error) => {
                if !options.is_empty() && mount(&[]).is_ok() {
                    let name = filesystem.name();
                    return Err(Error::Invalid(format!(
                        "{name} does not accept these mount options"
                    )));
                }
                let errno =
                    error::errno(&error).map_or_else(String::new, |errno| errno.to_string());
                format!("the kernel refuses it with \"{errno}\", and `journalctl -k` says why")
            }
            Err(error) => return Err(error),
        },
    };
    if let Err(error) = note_damage(volume, &cause) {
        tracing::debug!("cannot note the damage of {}: {error}", volume.id);
    }
    Err(needs_repair(volume, filesystem, &cause))
}

/// What the last check found, with the command that repairs it, unless the image has changed since.
pub fn damage(volume: &Volume, filesystem: Filesystem) -> Option<String> {
    noted_damage(volume).map(|(cause, _)| advice(volume, filesystem, &cause))
}

fn needs_repair(volume: &Volume, filesystem: Filesystem, cause: &str) -> Error {
    Error::Blocked(advice(volume, filesystem, cause))
}

fn advice(volume: &Volume, filesystem: Filesystem, cause: &str) -> String {
    let (name, image) = (filesystem.name(), volume.folder.image());
    let image = image.display();
    let repair = if filesystem == Filesystem::Xfs { "xfs_repair -f" } else { "e2fsck -fy" };
    format!(
        "its {name} filesystem cannot be repaired without a risk of loss, so it is not mounted ({cause}). \
         Copy {image} to another disk, and then run `flock {image} {repair} {image}`"
    )
}

fn may_be_damage(error: &io::Error) -> bool {
    matches!(error::errno(error), Some(Errno::UCLEAN | Errno::BADMSG | Errno::INVAL | Errno::IO))
}

/// Returns the damage that is left. `replay` has the kernel replay the journal, and tells if it did.
fn check_ext4(
    volume: &Volume,
    device: &Path,
    replay: impl FnOnce() -> bool,
) -> Result<Option<String>> {
    let (Some(e2fsck), Some(e2undo)) = (image::program("e2fsck"), image::program("e2undo")) else {
        tracing::warn!("volume {} is mounted without a check; install e2fsprogs", volume.id);
        return Ok(None);
    };
    let undo_file = volume.folder.path().join("e2fsck.undo");
    let undo = || {
        let result = run(Command::new(&e2undo).arg(&undo_file), device)?;
        // e2undo leaves its writes in the device's cache.
        durable::sync(device).map(|()| result)
    };
    let discard_undo_file = || match missing_is_fine(fs_err::remove_file(&undo_file))? {
        Some(()) => durable::sync(volume.folder.path()),
        None => Ok(()),
    };
    // A crash interrupted the last repair. e2undo refuses if anything else has changed the image since.
    if undo_file.try_exists()? {
        undo()?;
        discard_undo_file()?;
    }

    // This reads the whole filesystem only if that is marked as having errors.
    let look = || run(Command::new(&e2fsck).arg("-n"), device);
    let (mut code, mut said) = look()?;
    if said.contains("unsupported feature") {
        tracing::warn!("volume {} is mounted without a check; upgrade e2fsprogs", volume.id);
        return Ok(None);
    }
    // With these damaged, `-p` deletes the journal before it gives up.
    if said.contains("trying backup blocks") {
        return Ok(Some("its superblock or its group descriptors are damaged".into()));
    }
    // e2fsck would drop a damaged transaction and all after it, where the kernel keeps the journal.
    if said.contains("skipping journal recovery") {
        if !replay() {
            // The mount fails in the same way, and says why.
            return Ok(None);
        }
        // The mark of errors may have been in the journal.
        (code, said) = look()?;
    }
    let is_sound = code == 0;
    if is_sound && !said.contains("check forced") {
        return Ok(None);
    }

    // `-p` changes what it can before it meets what it cannot, so it may have to be undone.
    let (code, said) = run(Command::new(&e2fsck).args(["-p", "-f", "-z"]).arg(&undo_file), device)?;
    // e2fsck counts it as safe to drop a damaged journal, with the synced writes that it held.
    let is_repaired = code & !REPAIRED == 0 && !said.contains("journal has been deleted");
    let has_undo_file = undo_file.try_exists()?;
    if !is_repaired
        && has_undo_file
        && let (1.., why) = undo()?
    {
        tracing::warn!(
            "cannot undo what e2fsck began on volume {}: {}",
            volume.id,
            findings(&why, device)
        );
    }
    discard_undo_file()?;

    let findings = findings(&said, device);
    if is_repaired {
        let message = format!("repaired the filesystem of {}: {findings}", volume.id);
        logging::change("repair", "e2fsck", &volume.id, message);
    } else if is_sound {
        tracing::warn!("volume {} is sound, but stays marked for a check: {findings}", volume.id);
    } else if said.contains("No space left") || (code == COULD_NOT_RUN && !has_undo_file) {
        return Err(Error::NoRoom(format!(
            "its ext4 filesystem needs a repair, and e2fsck cannot write {}; make room in the pool",
            undo_file.display()
        )));
    } else {
        return Ok(Some(format!("e2fsck says: {findings}")));
    }
    Ok(None)
}

/// The program's exit code, and all that it said.
fn run(command: &mut Command, device: &Path) -> io::Result<(i32, String)> {
    let program = command.get_program().display().to_string();
    let output = command.arg(device).env("LC_ALL", "C").stdin(Stdio::null()).output();
    let output = output.doing(|| format!("run {program}"))?;
    let code = output.status.code();
    let code =
        code.ok_or_else(|| io::Error::other(format!("{program} ended: {}", output.status)))?;
    Ok((code, String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()))
}

/// e2fsck's words on one line, without the name of the device, which changes.
fn findings(said: &str, device: &Path) -> String {
    let device = device.display().to_string();
    let is_noise = |line: &&str| {
        ["e2undo", "this can be undone", "check forced"].iter().any(|words| line.contains(words))
    };
    let lines = said.lines().filter(|line| !is_noise(line));
    let words = lines.flat_map(str::split_whitespace).filter(|word| !word.starts_with(&device));
    text::brief(&words.collect::<Vec<_>>().join(" "))
}

/// Looks for the headers of each allocation group, and of the log. The kernel would replay the log into
/// the image before it missed one of the first, and may take a log that was wiped for an empty one.
fn check_xfs(device: &Path) -> io::Result<Option<String>> {
    let device = File::open(device)?;
    let word = |offset: u64| {
        let mut bytes = [0; 4];
        device.file().read_exact_at(&mut bytes, offset).map(|()| bytes)
    };
    let number = |offset| word(offset).map(|bytes| u64::from(u32::from_be_bytes(bytes)));
    if word(0)? != *b"XFSB" {
        return Ok(Some("its superblock is damaged".into()));
    }
    // sb_blocksize, sb_agblocks, sb_agcount, and sb_sectsize in the upper half of its word.
    let (group_bytes, groups, sector) = (number(4)? * number(84)?, number(88)?, number(102)? >> 16);
    for group in 0..groups {
        for (place, magic) in [(1, b"XAGF"), (2, b"XAGI")] {
            match word(group.saturating_mul(group_bytes).saturating_add(place * sector)) {
                Ok(found) if found == *magic && group_bytes > 0 => {}
                Err(error) if error::errno(&error) == Some(Errno::IO) => return Err(error),
                _ => return Ok(Some(format!("the header of allocation group {group} is damaged"))),
            }
        }
    }
    // sb_logstart is a group's number above sb_agblklog bits for the block within that group.
    let (start, group_blocks) =
        (number(48)? << 32 | number(52)?, 1 << (number(124)? >> 24).min(32));
    let log = (start / group_blocks)
        .saturating_mul(group_bytes)
        .saturating_add(start % group_blocks * number(4)?);
    Ok(word(log).is_ok_and(|found| found == [0; 4]).then(|| "its log has been wiped".into()))
}

fn note_file(volume: &Volume) -> PathBuf {
    volume.folder.path().join("needs-repair")
}

/// The note gets the image's time of change, which ties it to that content whatever the clock does.
fn note_damage(volume: &Volume, cause: &str) -> io::Result<()> {
    durable::write(&note_file(volume), cause.as_bytes())?;
    let changed = fs_err::metadata(volume.folder.image())?.modified()?;
    std::fs::File::open(note_file(volume))?.set_modified(changed)
}

/// The cause, and how long ago it was found.
fn noted_damage(volume: &Volume) -> Option<(String, Duration)> {
    let note = note_file(volume).metadata().ok()?;
    if note.modified().ok()? != volume.folder.image().metadata().ok()?.modified().ok()? {
        return None;
    }
    let written = SystemTime::UNIX_EPOCH + Duration::from_secs(note.ctime().try_into().ok()?);
    let cause = small_file::read(&note_file(volume), 4 << 10).ok()?;
    Some((text::decode(&cause), written.elapsed().unwrap_or(Duration::MAX)))
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::pool::VolumeId;
    use crate::pool::tests::fixture;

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

    /// e2fsck replays the journal in the kernel's place.
    fn check(volume: &Volume) -> Result<Option<String>> {
        check_ext4(volume, &volume.folder.image(), || {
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

    /// An undoing that a crash cut short would leave old blocks beside an empty journal.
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
        check_ext4(&volume, &volume.folder.image(), || false).unwrap();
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
