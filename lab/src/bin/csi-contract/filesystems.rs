//! Tests with damaged filesystems in images, and with files that cannot be changed.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use nix::libc;
use nix::sys::signal::{Signal, killpg};
use proto::csi::volume_capability::AccessType;
use relight_lab::stepper;
use tonic::Code;

use crate::client::{Kind, MIB, at_least, refused};
use crate::rig::{Rig, check_mark};
use crate::{SingleTest, named};

pub const TESTS: &[SingleTest] = named![
    ext4_errors_that_cost_nothing_are_repaired_before_the_mount,
    ext4_errors_with_no_flag_are_repaired_after_a_cut_and_a_sound_volume_is_left_alone,
    ext4_errors_that_may_cost_data_are_left_for_a_person,
    ext4_errors_in_the_journal_are_repaired_or_left_for_a_person,
    xfs_errors_that_may_cost_data_are_left_for_a_person,
    xfs_that_has_just_grown_twice_mounts_after_a_cut,
    a_filesystem_that_shut_down_is_reported_until_it_is_mounted_anew,
    no_writer_has_the_device_open_while_it_is_mounted,
    files_that_cannot_be_given_to_the_group_stop_no_mount_and_are_tried_again,
];

const IMAGE: &str = "disk/pool/live/v/image";

fn debugfs(commands: &str) -> String {
    format!("printf '{commands}' | debugfs -w -f - {IMAGE}")
}

fn zero(block: &str, count: &str) -> String {
    format!("dd if=/dev/zero of={IMAGE} bs=4k seek={block} count={count} conv=notrunc,fsync")
}

fn ext4_errors_that_cost_nothing_are_repaired_before_the_mount(rig: &mut Rig) -> Result<()> {
    let (kind, target) = (Kind::Ext4, rig.in_use(Kind::Ext4, "v")?);
    rig.csi.unpublish("v", &target)?;
    rig.sh(&debugfs(r"sif /file links_count 2\nssv state 2\n"))?;
    rig.csi.publish("v", &target, kind.shared(), false)?;
    ensure!(fs_err::metadata(kind.file(&target))?.nlink() == 1, "it was not repaired");
    check_mark(kind, &target)?;
    rig.await_log("Repaired the filesystem of volume v")?;
    rig.status()?.expect(0, "1 volume").map(drop)
}

fn ext4_errors_with_no_flag_are_repaired_after_a_cut_and_a_sound_volume_is_left_alone(
    rig: &mut Rig,
) -> Result<()> {
    let (kind, target) = (Kind::Ext4, rig.in_use(Kind::Ext4, "v")?);
    rig.sh("cd pods/v; mkdir folder; seq 99999 >synced; sync synced; seq 99999 >unsynced")?;
    let deleted_while_open = fs_err::File::open(target.join("synced"))?;
    rig.sh("rm pods/v/synced; sync pods/v")?;
    rig.fail_volume(&target)?;
    drop(deleted_while_open);
    rig.csi.unpublish("v", &target)?;
    rig.csi.publish("v", &target, kind.shared(), false)?;
    ensure!(!rig.log().contains("Repaired"), "{}", rig.log());

    rig.csi.unpublish("v", &target)?;
    rig.sh(&debugfs(r"sif /file links_count 2\n"))?;
    rig.sh(&debugfs(r"jo\njw -b 4000 /dev/zero\njc\n"))?;
    rig.csi.publish("v", &target, kind.shared(), false)?;
    ensure!(fs_err::metadata(kind.file(&target))?.nlink() == 1, "it was not repaired");
    check_mark(kind, &target)
}

/// Damages the image of `v` in each of these ways, and runs the advised repair for each.
fn check_left_for_a_person(rig: &Rig, kind: Kind, damages: &[String]) -> Result<()> {
    rig.sh(&format!("cp --sparse=always {IMAGE} whole"))?;
    for damage in damages {
        rig.sh(&format!("cp whole {IMAGE}; {damage}; cp --sparse=always {IMAGE} harmed"))?;
        follow_advice(rig, kind).with_context(|| damage.clone())?;
    }
    Ok(())
}

fn follow_advice(rig: &Rig, kind: Kind) -> Result<()> {
    let target = rig.target("v");
    let publish = || rig.csi.publish("v", &target, kind.shared(), false);
    for _ in 0..2 {
        refused(Code::FailedPrecondition, publish())?;
    }
    rig.sh(&format!("cmp {IMAGE} harmed"))?;
    // `status` reports it even when no pod waits for the volume.
    rig.csi.unpublish("v", &target)?;
    let advice = rig.status()?.expect(3, "VolumeNeedsRepair")?.stdout;
    let mut commands = advice.lines().filter_map(|line| line.strip_prefix("  Run: "));
    let command = commands.find(|it| it.starts_with("flock")).context("no command")?;
    rig.await_log(command)?;
    let repair_under_way =
        common::disk::lock::Lock::acquire(&rig.folder.join(IMAGE), Default::default())?;
    ensure!(publish().is_err_and(|status| status.message().contains("waits for its repair")));
    drop(repair_under_way);

    rig.sh(&format!("{command} || test $? = 1"))?;
    publish()?;
    rig.status()?.expect(0, "1 volume")?;
    check_mark(kind, &target)?;
    Ok(rig.csi.unpublish("v", &target)?)
}

fn ext4_errors_that_may_cost_data_are_left_for_a_person(rig: &mut Rig) -> Result<()> {
    let target = rig.in_use(Kind::Ext4, "v")?;
    rig.sh("echo lost >pods/v/other")?;
    rig.csi.unpublish("v", &target)?;
    // e2fsck corrects the first of these two faults before it gives up on the second.
    let nameless = debugfs(r"sif /file links_count 2\nunlink /other\nssv state 2\n");
    let journal = zero("$(debugfs -R 'bmap <8> 0' whole)", "1");
    check_left_for_a_person(rig, Kind::Ext4, &[zero("0", "1"), zero("1", "1"), journal, nameless])
}

fn ext4_errors_in_the_journal_are_repaired_or_left_for_a_person(rig: &mut Rig) -> Result<()> {
    let (kind, target) = (Kind::Ext4, rig.in_use(Kind::Ext4, "v")?);
    let transaction = debugfs(r"jo -c\njw -b 4000 /dev/zero\njc\n");
    let scribble = |block: u32, byte: u32| {
        let place = format!("$(($(debugfs -R 'bmap <8> {block}' {IMAGE}) * 4096 + {byte}))");
        format!("printf x | dd of={IMAGE} bs=1 seek={place} conv=notrunc,fsync")
    };
    // Only the error code in the journal's superblock tells of this one.
    rig.csi.unpublish("v", &target)?;
    rig.sh(&debugfs(r"sif /file links_count 2\n"))?;
    rig.sh(&format!("{}; {}", debugfs(r"jo\njw -b 4000 /dev/zero\njc\n"), scribble(0, 35)))?;
    rig.csi.publish("v", &target, kind.shared(), false)?;
    ensure!(fs_err::metadata(kind.file(&target))?.nlink() == 1, "it was not repaired");

    rig.csi.unpublish("v", &target)?;
    check_left_for_a_person(rig, kind, &[format!("{transaction}; {}", scribble(1, 2000))])
}

fn xfs_errors_that_may_cost_data_are_left_for_a_person(rig: &mut Rig) -> Result<()> {
    rig.csi.unpublish("v", &rig.in_use(Kind::Xfs, "v")?)?;
    let ask = |commands: &str| {
        format!("$(xfs_db -r -f {commands} whole | grep -o '[0-9]*)*$' | tr -d ')')")
    };
    let start = ask(&format!(r#"-c "convert fsb {} byte""#, ask("-c sb -c 'p logstart'")));
    let log = zero(&format!("$(({start} / 4096))"), &ask("-c sb -c 'p logblocks'"));
    check_left_for_a_person(rig, Kind::Xfs, &[zero("0", "1"), log, zero("1", "1")])?;

    // Only the kernel notices this one, after it has written to the log.
    let target = rig.target("v");
    rig.sh(&format!("xfs_db -x -f -c sb -c 'addr rootino' -c 'write -c core.magic 0' {IMAGE}"))?;
    refused(Code::FailedPrecondition, rig.csi.publish("v", &target, Kind::Xfs.shared(), false))?;
    rig.status()?.expect(3, "xfs_repair -f").map(drop)
}

/// The first growth adds an allocation group, and the second logs changes to it. If the superblock
/// is still only in the log, the kernel refuses to replay those.
fn xfs_that_has_just_grown_twice_mounts_after_a_cut(rig: &mut Rig) -> Result<()> {
    let (kind, target) = (Kind::Xfs, rig.in_use(Kind::Xfs, "v")?);
    // A new mount begins with an empty log.
    rig.csi.unpublish("v", &target)?;
    rig.csi.publish("v", &target, kind.shared(), false)?;
    for added in [8 * MIB, 16 * MIB] {
        rig.csi.grow("v", at_least(kind.size() + added))?;
    }
    // This write moves the log's tail past the first growth.
    rig.sh("touch pods/v/later; sync pods/v/later")?;
    rig.fail_volume(&target)?;
    rig.csi.unpublish("v", &target)?;
    rig.csi.publish("v", &target, kind.shared(), false)?;
    check_mark(kind, &target)
}

fn a_filesystem_that_shut_down_is_reported_until_it_is_mounted_anew(rig: &mut Rig) -> Result<()> {
    for kind in [Kind::Ext4, Kind::Xfs] {
        let target = rig.in_use(kind, "v")?;
        rig.fail_volume(&target)?;
        rig.status()?.expect(3, "VolumeFilesystemFailed")?;
        rig.csi.unpublish("v", &target)?;
        rig.csi.publish("v", &target, kind.shared(), false)?;
        check_mark(kind, &target)?;
        rig.status()?.expect(0, "1 volume")?;
        rig.csi.unpublish("v", &target)?;
        rig.csi.delete("v")?;
    }
    Ok(())
}

/// A kernel with `bdev_allow_write_mounted=0` would refuse the mount.
fn no_writer_has_the_device_open_while_it_is_mounted(rig: &mut Rig) -> Result<()> {
    rig.csi.create(Kind::Ext4.create_request("v"))?;
    let (daemon, mut seen) = (rig.pid()?, Vec::new());
    // The mode of a link in `fd` is that of the descriptor.
    let devices_if_mounting = format!(
        "grep -q '^{} ' /proc/{daemon}/task/*/syscall; find /proc/{daemon}/fd -lname '/dev/loop[0-9]*' -printf '%M '",
        libc::SYS_fsconfig
    );
    stepper::attach(daemon)?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _ = rig.csi.publish("v", &rig.target("v"), Kind::Ext4.shared(), false);
            killpg(daemon, Signal::SIGKILL)
        });
        stepper::follow(daemon, |_| seen.extend(rig.sh(&devices_if_mounting)));
    });
    ensure!(rig.mounts()?.len() == 1 && !seen.is_empty(), "no mount was seen");
    ensure!(seen.iter().all(|modes| modes.starts_with("lr") && !modes.contains('w')), "{seen:?}");
    Ok(())
}

fn files_that_cannot_be_given_to_the_group_stop_no_mount_and_are_tried_again(
    rig: &mut Rig,
) -> Result<()> {
    let (target, mut capability) = (rig.in_use(Kind::Ext4, "v")?, Kind::Ext4.shared());
    if let Some(AccessType::Mount(mount)) = &mut capability.access_type {
        mount.volume_mount_group = "999".into();
    }
    rig.sh("cd pods/v; mkdir unreadable; touch stuck; chattr +i stuck")?;
    rig.csi.unpublish("v", &target)?;
    // The kernel then refuses the folder's inode, and is told to carry on.
    rig.sh(&debugfs(r"sif /unreadable checksum 1\nssv errors 1\n"))?;
    rig.csi.publish("v", &target, capability.clone(), false)?;
    ensure!(rig.sh("cd pods/v; ! ls unreadable; echo $(stat -c %g . file stuck)")? == "999 999 0");

    rig.sh("cd pods/v; chattr -i stuck; chmod 600 file")?;
    rig.csi.publish("v", &rig.target("second"), capability, false)?;
    ensure!(rig.sh("cd pods/v; echo $(stat -c %g:%a file stuck)")? == "999:600 999:664");
    Ok(())
}
