//! The problems that only `relight` reports. The doc comments become docs/troubleshooting.md.

use strum::{EnumMessage, IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, IntoStaticStr, VariantArray)]
pub enum Code {
    /// No daemon is enabled, so nothing repairs this node after a power cut. Install the daemons'
    /// packages, and run `relight setup`.
    NodeNotProtected,
    /// The node has volumes and `csi-plugin` is not enabled, so no pod can mount them. Enable it. If
    /// you no longer need the volumes, remove its package instead.
    VolumesNotServed,
    /// The kernel has met damage in an ext4 filesystem of the node, as after a disk has lost writes. Reboot, which
    /// runs `e2fsck` on it if the last field of its line in `/etc/fstab` is not 0. Unless the kernel's command line has
    /// `fsck.repair=yes`, that may stop and wait for a person at the console.
    FilesystemDamaged,
    /// A command that `relight` ran did not end in time, most often because a disk hangs. Look for
    /// I/O errors in `dmesg`. On a node that is only slow, give a longer `--timeout`.
    CommandTimedOut,
    /// A command that `relight` ran has failed, and the message says how. Correct the cause, and run
    /// `relight` again.
    CommandFailed,
    /// The node has no administrator's kubeconfig, as is usual on a worker, so `csi-plugin` cannot
    /// get or renew its credential. Run the command that the message gives on a control-plane
    /// node, or give `relight setup` a `--kubeconfig`.
    AdminKubeconfigMissing,
    /// Pods use volumes of `csi-plugin`, and could neither end nor start again without it. So
    /// `relight setup --undo` changes nothing. Delete those pods first, or add `--force`.
    VolumesInUse,
    /// Volumes stay on the node after `relight setup --undo`. While `csi-plugin` is off, no pod can
    /// mount them, and a PV with policy Delete cannot be deleted. `relight setup` brings them back.
    VolumesKept,
    /// `relight setup --undo` could not remove Relight's conditions from the Node, where they look like
    /// those of dead daemons. Run it again when the API server answers.
    NodeConditionsLeft,
}
