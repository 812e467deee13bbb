//! The KVM calls that prove that the device works.
#![allow(unsafe_code, reason = "ioctls")]

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, ensure};
use nix::errno::Errno;

/// Fixed for good; the kernel's documentation tells programs to refuse any other.
const API_VERSION: i32 = 12;
#[cfg(target_arch = "aarch64")]
const KVM_CAP_ARM_VM_IPA_SIZE: i32 = 165;

nix::ioctl_write_int_bad!(get_api_version, nix::request_code_none!(0xAE, 0x00));
nix::ioctl_write_int_bad!(create_vm, nix::request_code_none!(0xAE, 0x01));
#[cfg(target_arch = "aarch64")]
nix::ioctl_write_int_bad!(check_extension, nix::request_code_none!(0xAE, 0x03));

/// Creates a VM and drops it.
pub fn check(device: &File) -> anyhow::Result<()> {
    // SAFETY: the descriptor is open, and the call takes no pointer.
    let version =
        unsafe { get_api_version(device.as_raw_fd(), 0) }.context("it does not answer as KVM")?;
    ensure!(version == API_VERSION, "it has API version {version}, not {API_VERSION}");

    // On arm64 the type is the guest's address width, and some CPUs lack the default of 40 bits.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    let machine =
        unsafe { check_extension(device.as_raw_fd(), KVM_CAP_ARM_VM_IPA_SIZE) }.unwrap_or(0);
    #[cfg(not(target_arch = "aarch64"))]
    let machine = 0;
    let vm =
        loop {
            // SAFETY: as above.
            match unsafe { create_vm(device.as_raw_fd(), machine) } {
                Err(Errno::EINTR) => {}
                result => break result.context(
                    "it cannot create a VM; stop any other hypervisor, and read the kernel's log",
                )?,
            }
        };
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    drop(unsafe { OwnedFd::from_raw_fd(vm) });
    Ok(())
}
