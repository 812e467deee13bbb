//! Finds a torn certificate among those that the kubelet rotates, and an earlier one to use instead.
//!
//! The kubelet writes each new certificate with its key to `pki/kubelet-ROLE-DATE.pem`, without a
//! sync, and points the link `kubelet-ROLE-current.pem` at it. It never removes the earlier ones.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use common::disk::durable::{self, missing_is_fine};
use common::disk::small_file;
use common::kubelet::Kubelet;
use rustix::fs::FileType;

use super::{Damage, Kind, Leftover, Unreadable, formats};
use crate::disk;

const SIZE_LIMIT: u64 = 1 << 20;

pub fn torn(kubelet: &Kubelet, unreadable: &mut Unreadable) -> Vec<Leftover> {
    let pki = kubelet.root().join("pki");
    [(Kind::ClientCredential, "kubelet-client-"), (Kind::ServingCertificate, "kubelet-server-")]
        .into_iter()
        .filter_map(|(kind, prefix)| {
            unreadable.check(examine(&pki, kind, prefix), &pki.join(current(prefix)))
        })
        .collect()
}

fn current(prefix: &str) -> PathBuf {
    format!("{prefix}current.pem").into()
}

fn is_whole(content: &[u8]) -> bool {
    formats::has_certificate(content) && formats::has_private_key(content)
}

fn examine(pki: &Path, kind: Kind, prefix: &str) -> io::Result<Option<Leftover>> {
    let Some(folder) = disk::open_root(pki)? else { return Ok(None) };
    let (folder, current) = (folder.as_fd(), current(prefix));
    // This is taken before the content is read, so that a rotation in between shows as a changed link.
    let entry = disk::examine(folder, &current).ok();
    let content = missing_is_fine(small_file::read(&pki.join(&current), SIZE_LIMIT))?;
    if content.is_none_or(|content| is_whole(&content)) {
        return Ok(None);
    }
    let target = fs_err::canonicalize(pki.join(&current))?;
    let is_in_pki = durable::parent(&target) == fs_err::canonicalize(pki)?;
    let name = target.file_name().filter(|_| is_in_pki);
    let file = match name.map_or(Ok(None), |name| disk::read(folder, Path::new(name)))? {
        Some((_, content)) if is_whole(&content) => return Ok(None),
        found => found.map(|(file, _)| file),
    };
    let link = entry.filter(|(kind, _)| *kind == FileType::Symlink).map(|(_, stamp)| stamp);
    let damage = Damage::TornRotated(link.zip(previous(folder, prefix)?));
    Ok(Some(Leftover { kind, damage, base: pki.into(), path: current, file }))
}

/// The start of a certificate's validity is not checked, as the clock may be behind after a cut.
fn previous(pki: BorrowedFd<'_>, prefix: &str) -> io::Result<Option<OsString>> {
    let candidates = disk::names(pki, Path::new("."))?.into_iter().filter_map(|name| {
        name.to_str()?.strip_prefix(prefix)?.strip_suffix(".pem")?;
        let (_, content) = disk::read(pki, Path::new(&name)).ok()??;
        let expiry = formats::expiry(&content).filter(|_| is_whole(&content))?;
        (expiry > SystemTime::now()).then_some((expiry, name))
    });
    Ok(candidates.max().map(|(_, name)| name))
}

#[cfg(test)]
mod tests {
    use common::testing::check_size_limit;

    use super::*;

    #[test]
    fn a_credential_past_1_mib_is_unreadable_and_not_torn() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("pki")).unwrap();
        let path = root.path().join("pki/kubelet-client-current.pem");
        // Outside `pki`, so that it is read once.
        std::os::unix::fs::symlink("../credential", path).unwrap();
        let read =
            || torn(&Kubelet::at(root.path()), &mut Unreadable::default()).pop().ok_or("unread");
        check_size_limit(&root.path().join("credential"), b"torn", 1 << 20, read).unwrap();
    }
}
