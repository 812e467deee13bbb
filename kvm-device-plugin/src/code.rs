//! The problems that kvm-device-plugin can report.

use strum::{EnumMessage, IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, IntoStaticStr, VariantArray)]
pub enum Code {
    /// The machine cannot run VMs, so pods cannot have `/dev/kvm`. Turn on virtualisation in the firmware,
    /// or nested virtualisation in the hypervisor. If no pod needs KVM, disable the unit.
    VirtualizationUnavailable,
    /// A device's kernel module is not loaded, so pods cannot have the device. Load it with `modprobe`.
    KernelModuleNotLoaded,
    /// A device node is missing or wrong, or KVM cannot create a VM, so pods cannot have the device. The
    /// message says which, and what to do.
    DeviceUnusable,
    /// The copy of the device node that pods get cannot be made. Check that the kubelet's disk has room and
    /// can be written.
    DeviceCopyFailed,
    /// The device works, but the kubelet does not have the configured number of slots. Restart the daemon,
    /// and read its journal.
    DeviceNotAllocatable,
    /// A guest can read this host's memory through the CPU flaw L1TF. If VM pods are not trusted, boot with
    /// `l1tf=full`.
    HostVulnerableToL1tf,
}
