//! The KVM calls that prove that the device works.
#![allow(unsafe_code, reason = "ioctls")]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, ensure};

/// Fixed for good; the kernel's documentation tells programs to refuse any other.
const API_VERSION: i32 = 12;

nix::ioctl_write_int_bad!(get_api_version, nix::request_code_none!(0xAE, 0x00));
nix::ioctl_write_int_bad!(create_vm, nix::request_code_none!(0xAE, 0x01));

/// Opens the device, and creates a VM and drops it.
pub fn check(path: &Path) -> anyhow::Result<()> {
    let device = fs_err::OpenOptions::new().read(true).write(true).open(path)?;
    let path = path.display();
    // SAFETY: the descriptor is open, and the call takes no pointer.
    let version = unsafe { get_api_version(device.as_raw_fd(), 0) }
        .with_context(|| format!("{path} does not answer as KVM"))?;
    ensure!(version == API_VERSION, "{path} has API version {version}, not {API_VERSION}");
    // SAFETY: as above. Zero asks for the default type of machine.
    let vm = unsafe { create_vm(device.as_raw_fd(), 0) }
        .with_context(|| format!("{path} cannot create a VM"))?;
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    drop(unsafe { OwnedFd::from_raw_fd(vm) });
    Ok(())
}
