//! The host's device, and the copy of its node that pods get.

use std::fs::Permissions;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use common::durable::{self, missing_is_fine};
use nix::sys::stat::{Mode, SFlag, mknod};

use crate::cli::{DOMAIN, Settings};
use crate::kvm;

const OPEN_TO_ALL: u32 = 0o666;

#[derive(Clone, Debug)]
pub struct Device {
    pub host: PathBuf,
    /// The runtime gives the container's node the mode of this one. It is open to all, in a folder
    /// that only root can enter, so any user in a pod may use KVM and nobody new on the host.
    ///
    /// The kubelet stores this path for each pod, so it must never change.
    pub copy: PathBuf,
}

impl Device {
    pub fn new(settings: &Settings) -> Self {
        Self {
            host: settings.dev_root.join("kvm"),
            copy: settings.kubelet.plugin_folder(DOMAIN).join("dev/kvm"),
        }
    }

    /// The device's number, if it works.
    pub fn examine(&self) -> anyhow::Result<u64> {
        let path = self.host.display();
        let node = missing_is_fine(fs_err::metadata(&self.host))?.with_context(|| {
            format!(
                "{path} does not exist; turn virtualisation on in the firmware (or nested \
                 virtualisation, in a VM), and load kvm_intel or kvm_amd"
            )
        })?;
        ensure!(node.file_type().is_char_device(), "{path} is not a character device");
        kvm::check(&self.host)?;
        Ok(node.rdev())
    }

    /// Makes the copy a node for device `number`. There is no moment at which it is absent.
    pub fn expose(&self, number: u64) -> anyhow::Result<()> {
        let folder = durable::parent(&self.copy);
        durable::create_folder(folder, 0o700)?;
        fs_err::set_permissions(folder, Permissions::from_mode(0o700))?;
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

    fn fault(host: &Path) -> String {
        Device { host: host.into(), copy: PathBuf::new() }.examine().unwrap_err().to_string()
    }

    #[test]
    fn only_a_device_that_answers_as_kvm_is_healthy() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kvm");
        assert!(fault(&path).contains("does not exist"));
        std::fs::write(&path, "").unwrap();
        assert!(fault(&path).contains("is not a character device"));
        assert!(fault(Path::new("/dev/null")).contains("does not answer as KVM"));
    }
}
