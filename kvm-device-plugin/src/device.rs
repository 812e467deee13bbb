//! A device of the host, and the copy of its node that pods get.

use std::fs::Permissions;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use common::disk::durable::{self, missing_is_fine};
use nix::errno::Errno;
use nix::sys::stat::{Mode, SFlag, mknod};

use crate::host::Host;
use crate::kvm;

const OPEN_TO_ALL: u32 = 0o666;

/// Only these: each is made to be opened by unprivileged users, and shared among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Kvm,
    Tun,
    VhostNet,
    VhostVsock,
}

impl Kind {
    pub fn path(self) -> &'static str {
        match self {
            Self::Kvm => "/dev/kvm",
            Self::Tun => "/dev/net/tun",
            Self::VhostNet => "/dev/vhost-net",
            Self::VhostVsock => "/dev/vhost-vsock",
        }
    }

    /// The resource's name after the domain, which is KubeVirt's too.
    pub fn name(self) -> &'static str {
        self.path().rsplit('/').next().unwrap_or_default()
    }
}

impl FromStr for Kind {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Kvm, Self::Tun, Self::VhostNet, Self::VhostVsock].into_iter();
        all.find(|kind| [kind.path(), kind.name()].contains(&text.trim()))
            .ok_or("there are /dev/vhost-net, /dev/net/tun and /dev/vhost-vsock")
    }
}

#[derive(Clone, Debug)]
pub struct Device {
    pub kind: Kind,
    pub host: PathBuf,
    /// The runtime gives the container's node the mode of this one. It is open to all, in a folder
    /// that only root can enter, so any user in a pod may use the device and nobody new on the host.
    ///
    /// The runtime only reads its numbers, so `nodev` does no harm. The kubelet stores this path for
    /// each pod, so it must never change, and it stays when the daemon stops.
    pub copy: PathBuf,
}

/// Differs after any event that could change the device's health.
#[derive(Debug, PartialEq, Eq)]
pub struct Fingerprint {
    node: Option<(u64, u64, i64, i64)>,
    driver: bool,
}

impl Device {
    /// Cheap, unlike [`Self::examine`].
    pub fn fingerprint(&self, host: &Host) -> Fingerprint {
        let node = self
            .host
            .metadata()
            .ok()
            .map(|node| (node.ino(), node.rdev(), node.ctime(), node.ctime_nsec()));
        Fingerprint { node, driver: host.has_driver(self.kind) }
    }

    /// The device's number, if it works. For KVM this creates a VM.
    pub fn examine(&self, host: &Host) -> anyhow::Result<u64> {
        let path = self.host.display();
        let Some(node) = missing_is_fine(fs_err::metadata(&self.host))? else {
            bail!("{path} does not exist: {}", host.why_absent(self.kind));
        };
        ensure!(
            node.file_type().is_char_device(),
            "{path} is not a character device; remove it, and reboot"
        );
        let device = match std::fs::File::options().read(true).write(true).open(&self.host) {
            // Some distributions make the node whether or not there is a driver.
            Err(error)
                if matches!(
                    error.raw_os_error().map(Errno::from_raw),
                    Some(Errno::ENODEV | Errno::ENXIO)
                ) =>
            {
                bail!("{path} has no driver: {}", host.why_absent(self.kind))
            }
            result => result.with_context(|| format!("cannot open {path}"))?,
        };
        if self.kind == Kind::Kvm {
            kvm::check(&device).with_context(|| path.to_string())?;
        }
        Ok(node.rdev())
    }

    /// Makes the copy a node for device `number`. There is no moment at which it is absent.
    pub fn expose(&self, number: u64) -> anyhow::Result<()> {
        let folder = durable::parent(&self.copy);
        durable::create_folder(folder, 0o700)?;
        // Only if need be: we watch this folder, and would wake ourselves.
        if fs_err::metadata(folder)?.mode() & 0o077 != 0 {
            fs_err::set_permissions(folder, Permissions::from_mode(0o700))?;
        }
        if is_node_for(&self.copy, number) {
            return Ok(());
        }
        let draft = self.copy.with_extension("new");
        missing_is_fine(fs_err::remove_file(&draft))?;
        mknod(&draft, SFlag::S_IFCHR, Mode::empty(), number)
            .with_context(|| format!("cannot make the device node {}", draft.display()))?;
        fs_err::set_permissions(&draft, Permissions::from_mode(OPEN_TO_ALL))?;
        fs_err::rename(&draft, &self.copy)?;
        Ok(durable::sync(folder)?)
    }
}

fn is_node_for(path: &Path, number: u64) -> bool {
    path.symlink_metadata().is_ok_and(|node| {
        node.file_type().is_char_device()
            && node.rdev() == number
            && node.mode() & 0o777 == OPEN_TO_ALL
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_device_that_answers_as_kvm_is_healthy() {
        let folder = tempfile::tempdir().unwrap();
        let fault = |path: &Path| {
            let device = Device { kind: Kind::Kvm, host: path.into(), copy: PathBuf::new() };
            format!("{:#}", device.examine(&Host::at(folder.path())).unwrap_err())
        };
        let path = folder.path().join("kvm");
        assert!(fault(&path).contains("does not exist"));
        std::fs::write(&path, "").unwrap();
        assert!(fault(&path).contains("is not a character device"));
        assert!(fault(Path::new("/dev/null")).contains("does not answer as KVM"));
    }
}
