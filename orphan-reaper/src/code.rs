//! The problems that orphan-reaper can report, and the repairs that it can make.

use strum::{EnumMessage, IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, IntoStaticStr, VariantArray)]
pub enum Code {
    /// The container runtime knows none of the node's running pods, so no orphaned pod folder is removed.
    /// Set `RELIGHT_RUNTIME_ENDPOINT` to the socket that the kubelet uses.
    WrongRuntime,
    /// A state file of the kubelet cannot be parsed, which keeps the kubelet from starting. It is moved to
    /// quarantine at boot. While pods run it is only reported: reboot the node.
    TornKubeletState,
    /// The kubelet exits because its CPU or memory manager's state no longer fits the machine or the policy.
    /// The file is moved to quarantine if no pod runs. Otherwise it is only reported: reboot the node.
    RefusedKubeletState,
    /// The kubelet's client certificate cannot be parsed, which keeps the kubelet from starting. An earlier
    /// valid one is put in its place. If there is none, supply one, or join the node again.
    TornClientCredential,
    /// The kubelet's serving certificate or its key cannot be parsed, which keeps the kubelet from starting.
    /// It is moved to quarantine, and the kubelet gets another. If `status` still shows it, follow the message.
    TornServingCertificate,
    /// The kubelet's device checkpoint cannot be parsed, so the kubelet has forgotten which pods hold which
    /// devices. It writes a new one when a device plugin registers. Then restart the pods that use devices.
    TornDeviceCheckpoint,
    /// A CSI volume's `vol_data.json` is torn or missing, which can keep its pod from terminating. It is
    /// cleared at boot, and the kubelet writes a new one. While pods run it is only reported: reboot the node.
    TornVolumeRecord,
    /// A CNI result or address lease cannot be parsed, which strands a pod or leaks an address. It is removed,
    /// unless its address is still in use or it may be Podman's or nerdctl's.
    TornCniFile,
    /// The runtime's network configuration is empty or cut short, so no pod gets a network. It is restored from
    /// its last good copy, or moved to quarantine if it hides a good file. If `status` still shows it, follow the message.
    TornCniConfig,
    /// The daemon cannot keep its copy of the network configuration up to date, so it may be unable to restore
    /// that after a power cut. Check that `RELIGHT_STATE_DIR` can be written.
    CniConfigNotSaved,
    /// Repaired: a CNI result or address lease outlived its sandbox, and was removed.
    StaleCniFile,
    /// Repaired: a checkpoint that the kubelet never finished writing was removed.
    UnfinishedCheckpoint,
    /// Repaired: the folder of a pod that no longer exists was removed. Any files of persistent volumes in it
    /// were moved to quarantine, which `orphan-reaper quarantine list` shows.
    OrphanedPodFolder,
    /// The folder of a pod that no longer exists stays because of a mount. Unmount what the message names.
    OrphanStillMounted,
    /// The folder of a pod that no longer exists stays because one of its volumes has not been released.
    /// Start the volume's CSI driver, or read in the kubelet's log why it keeps the volume.
    OrphanVolumeInUse,
    /// A deleted pod stays `Terminating`, because the kubelet has lost the record of its CSI volume. Unmount
    /// what is still mounted in the pod's folder, and restart the kubelet.
    PodStuckWithoutVolumeRecord,
    /// A file or folder cannot be read, so it is not checked or cleared. Check the disk and its filesystem.
    PathUnreadable,
    /// The daemon has failed to clear a file or folder, and keeps trying. Fix the cause that the message gives.
    CleanupFailed,
    /// A file or folder would be cleared, but stays while a settings file has a mistake. Correct the mistake.
    CleanupOnHold,
    /// An item in quarantine has a damaged record, or cannot be measured. Its data is untouched. Restore it
    /// with `--to`, or purge it.
    QuarantineItemUnreadable,
}
