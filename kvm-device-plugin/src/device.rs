//! Checks a device of the host, and makes the copy of its node that pods get.

use std::ffi::CString;
use std::fs::{File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use common::disk::durable::{self, missing_is_fine};
use common::kubelet::registration::Plugin;
use common::problem::Problem;
use kvm_ioctls::Kvm;
use nix::errno::Errno;
use nix::sys::stat::{Mode, SFlag, mknod};

use crate::code::Code;
use crate::device_kind::Kind;
use crate::host::Host;

const OPEN_TO_ALL: u32 = 0o666;
/// The kernel's documentation tells programs to refuse any other version.
const KVM_API_VERSION: i32 = 12;

#[derive(Clone, Debug)]
pub struct Device {
    pub kind: Kind,
    /// The extended resource that pods ask for.
    pub resource: String,
    /// The host's own node.
    pub host: PathBuf,
    /// The runtime gives the container's node the mode of this one. It is open to all, so any user in a
    /// pod can use the device. Only root can enter its folder, so no user on the host gains access.
    ///
    /// The runtime only reads its numbers, so `nodev` does no harm. The kubelet stores this path for
    /// each pod, so it must never change, and it stays when the daemon stops.
    pub copy: PathBuf,
    /// The socket on which the kubelet calls the plugin.
    pub endpoint: PathBuf,
}

/// Differs after any event that could change the device's health.
#[derive(Debug, PartialEq, Eq)]
pub struct Fingerprint {
    node: Option<(u64, u64, i64, i64)>,
    driver: bool,
}

impl Device {
    /// What the kubelet is told when it registers this device.
    pub fn plugin(&self) -> Plugin<'_> {
        let Self { resource: name, endpoint, .. } = self;
        Plugin { kind: "DevicePlugin", name, version: "v1beta1", endpoint }
    }

    /// This is cheap, unlike [`Self::check`].
    pub fn fingerprint(&self, host: &Host) -> Fingerprint {
        let node = self.host.metadata().ok();
        let node = node.map(|node| (node.ino(), node.rdev(), node.ctime(), node.ctime_nsec()));
        Fingerprint { node, driver: host.has_driver(self.kind) }
    }

    /// Returns the device's number if it works. For KVM this creates a VM.
    pub fn check(&self, host: &Host) -> Result<u64, Box<Problem>> {
        let problem = |code, what: &str, remedy: &str| {
            let (path, resource) = (self.host.display(), &self.resource);
            let message = format!("{path} {what}, so pods cannot have {resource}.");
            Problem::error(code, resource, message, remedy)
        };
        let absent = |what: &str| {
            host.why_absent(self.kind, |code, why, remedy| {
                problem(code, &format!("{what} ({why})"), remedy)
            })
        };
        let unusable = |what: String| {
            let remedy = "Read the kernel's log, and stop any other hypervisor.";
            Box::new(problem(Code::DeviceUnusable, &what, remedy))
        };
        let node = match missing_is_fine(self.host.metadata()) {
            Ok(Some(node)) => node,
            Ok(None) => return Err(absent("does not exist").into()),
            Err(error) => return Err(unusable(format!("cannot be examined ({error})"))),
        };
        if !node.file_type().is_char_device() {
            let remedy = "Remove it, and reboot.";
            return Err(problem(Code::DeviceUnusable, "is not a character device", remedy).into());
        }
        if let Err(error) = File::options().read(true).write(true).open(&self.host) {
            return Err(match error.raw_os_error().map(Errno::from_raw) {
                // Some distributions make the node whether or not there is a driver.
                Some(Errno::ENODEV | Errno::ENXIO) => absent("has no driver").into(),
                _ => unusable(format!("cannot be opened ({error})")),
            });
        }
        if self.kind == Kind::Kvm {
            create_vm(&self.host)
                .map_err(|error| unusable(format!("does not work ({error:#})")))?;
        }
        Ok(node.rdev())
    }

    /// Makes the copy a node for the device `number`. An old copy is replaced in one step.
    pub fn expose(&self, number: u64) -> Result<(), Box<Problem>> {
        self.make_copy(number).map_err(|error| {
            let resource = &self.resource;
            let message = format!(
                "The device node cannot be copied ({error:#}), so pods cannot have {resource}."
            );
            let remedy = "Check that the kubelet's disk has room and can be written.";
            Problem::error(Code::DeviceCopyFailed, resource, message, remedy).into()
        })
    }

    fn make_copy(&self, number: u64) -> anyhow::Result<()> {
        let folder = durable::parent(&self.copy);
        durable::create_folder(folder, 0o700)?;
        // The daemon watches this folder, so a needless chmod would wake it in a loop.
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

/// Proves that KVM works, by creating a VM and dropping it.
fn create_vm(device: &Path) -> anyhow::Result<()> {
    let kvm = Kvm::new_with_path(CString::new(device.as_os_str().as_bytes())?)?;
    let version = kvm.get_api_version();
    ensure!(version == KVM_API_VERSION, "it does not answer as KVM, API version {KVM_API_VERSION}");
    loop {
        match kvm.create_vm() {
            Err(error) if Errno::from_raw(error.errno()) == Errno::EINTR => {}
            result => return result.map(drop).context("it cannot create a VM"),
        }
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
            let (resource, copy, endpoint) = Default::default();
            let device = Device { kind: Kind::Kvm, resource, host: path.into(), copy, endpoint };
            device.check(&Host::at(folder.path())).unwrap_err().message
        };
        let path = folder.path().join("kvm");
        assert!(fault(&path).contains("does not exist"));
        std::fs::write(&path, "").unwrap();
        assert!(fault(&path).contains("is not a character device"));
        assert!(fault(Path::new("/dev/null")).contains("does not answer as KVM"));
    }
}
