//! Puts a new folder in the place of etcd's, and keeps the old one in `relight-set-aside/NUMBER`.

use std::io;
use std::path::PathBuf;

use common::disk::durable;
use common::problem::Problem;
use common::text;
use rustix::process::Signal;

use super::build::Stage;
use crate::code::Code;
use crate::data::process;
use crate::member::Member;

const FOLDER: &str = "relight-set-aside";
/// With this many repairs still set aside, the next damage is left to a person.
pub const MOST_REPAIRS: usize = 3;

pub fn folder(member: &Member) -> PathBuf {
    member.data_dir.join(FOLDER)
}

pub fn count(member: &Member) -> usize {
    std::fs::read_dir(folder(member)).map_or(0, Iterator::count)
}

pub fn next_place(member: &Member) -> PathBuf {
    let place = |number: u32| folder(member).join(number.to_string());
    (1..u32::MAX).map(place).find(|place| !place.exists()).unwrap_or_default()
}

/// At any moment etcd's folder is either all old, or all new and on the disk. The caller holds the old database's lock.
///
/// `report` is kept with the old data, because a cut may come before the repair is recorded anywhere else.
pub fn swap(member: &Member, stage: &Stage, report: &str) -> io::Result<()> {
    let (folder, place) = (member.folder(), next_place(member));
    durable::write(&stage.0.join("repair.txt"), format!("{report}\n").as_bytes())?;
    durable::sync_filesystem(&stage.0)?;
    durable::create_folder(durable::parent(&place), 0o700)?;
    durable::rename(&stage.0, &place)?;
    // An etcd that waits for the lock has the old database open, and would use it with the new WAL.
    // The first kill is for the case that this process dies before the second.
    process::signal_users(&folder, Signal::KILL)?;
    durable::exchange(&place.join("member"), &folder)?;
    process::signal_users(&place.join("member"), Signal::KILL)
}

pub fn reminder(member: &Member) -> Option<Problem> {
    let folder = Some(folder(member)).filter(|_| count(member) > 0)?;
    let message = "etcd's old data was set aside in a repair, and takes up space. Each repair.txt in that folder says what was done.";
    let problem = Problem::warning(
        Code::EtcdDataSetAside,
        folder.display(),
        message,
        "Remove it once the cluster is well.",
    );
    Some(problem.with_command(format!("rm -r {}", text::shell_word(folder.display()))))
}
