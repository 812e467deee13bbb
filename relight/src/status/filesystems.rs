//! Finds the node's own filesystems in which the kernel has met damage.
//!
//! A disk that loses writes can leave damage that the check at boot does not see. The daemons then
//! report only its effects. Only ext4 keeps a count of such damage.

use std::io;

use common::disk::mountinfo::{self, Mount};
use common::problem::Problem;
use common::text;
use rustix::fs::{major, minor};

use crate::code::Code;
use crate::host::Host;

pub fn damaged(host: &Host) -> Vec<Problem> {
    let mut mounts = mountinfo::read().unwrap_or_default();
    // Pods' volumes are mounted deeper than /var/lib/relight/volumes, and are their drivers' business.
    let is_the_nodes = |it: &Mount| {
        it.point.parent().is_none() || it.point.starts_with("/var") && it.point.iter().count() <= 5
    };
    mounts.retain(|it| it.filesystem == "ext4" && is_the_nodes(it));
    mounts.sort_by_key(|it| it.device);
    mounts.dedup_by_key(|it| it.device);
    mounts.iter().filter_map(|mount| problem(host, mount).ok()?).collect()
}

fn problem(host: &Host, Mount { device, point, .. }: &Mount) -> io::Result<Option<Problem>> {
    let link = format!("/sys/dev/block/{}:{}", major(*device), minor(*device));
    let folder = fs_err::read_link(host.path(link))?;
    let name = folder.file_name().unwrap_or_default().display();
    // The count is kept in the superblock, until a full e2fsck clears it.
    let errors = host.read_line(&format!("/sys/fs/ext4/{name}/errors_count"))?.parse().unwrap_or(0);
    let message = format!(
        "The kernel has met {} in the filesystem of {} on /dev/{name}, so any program may fail on its files.",
        text::count(errors, "error"),
        point.display()
    );
    let remedy = "Reboot, which runs e2fsck on it if the last field of its line in /etc/fstab is not 0. Unless the kernel's command line has fsck.repair=yes, that may stop and wait for a person at the console.";
    Ok((errors > 0)
        .then(|| Problem::error(Code::FilesystemDamaged, point.display(), message, remedy)))
}
