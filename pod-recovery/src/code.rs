//! The stable names of pod-recovery's problems and repairs.

use strum::{EnumMessage, IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, IntoStaticStr, VariantArray)]
pub enum Code {
    /// A gate's pod, such as the SR-IOV device plugin, was not Ready in time. The pods that waited for
    /// it were restarted without it. Fix that pod, and then restart those that need it.
    GateTimedOut,
    /// A pod is due for a restart, but the node is cordoned, or has a taint that the pod does not
    /// tolerate. Uncordon the node or remove the taint, and the restart follows.
    NodeUnschedulable,
    /// A pod is due for a restart, but the CSI driver of one of its volumes is not registered. Start
    /// the driver, and the restart follows.
    CsiDriverMissing,
    /// A Ready pod is due for a restart, but its PodDisruptionBudget allows no disruption. Relax the
    /// budget, or delete the pod by hand.
    DisruptionNotAllowed,
    /// A pod is due for a restart, but the kubelet, the runtime, the API server or a mistake in the
    /// settings is in the way. The message says which. The restart follows once that is fixed.
    PodRestartBlocked,
    /// A pod is down or has missed its restart, and pod-recovery may not restart it, for the reason in
    /// the message. Fix the cause, and recreate the pod by hand.
    PodStuck,
    /// A pod from before the boot, from just after it or from just after disk pressure, or its replacement,
    /// has not come up in five minutes, and no rule restarts it. `kubectl describe pod` and its log give the
    /// cause, such as data that the disk has lost. The problem ends when the pod has been Ready for a minute, is deleted, or is annotated
    /// `relight.dev/recover=false`.
    PodNotBack,
    /// The Node has the condition DiskPressure, so the kubelet evicts pods and deletes the images that are
    /// not in use. Free some space or inodes on the kubelet's and the runtime's disks. The condition ends about
    /// five minutes later. On an offline node, then import the deleted images again.
    DiskPressure,
    /// The runtime did not stop or remove a pod's sandbox, so the pod was not restarted. The runtime's
    /// journal gives the cause.
    SandboxNotRemoved,
    /// A pod was restarted in place, and was not Ready by the deadline. `kubectl describe pod` gives
    /// the cause. The problem ends when the pod is Ready or is deleted.
    PodNotReadyAfterRestart,
    /// A pod was deleted, and is still terminating after the deadline. Look for a finalizer, or for a
    /// volume that cannot be unmounted. pod-recovery never forces a deletion.
    PodStuckTerminating,
    /// A pod was deleted, and its replacement was not Ready by the deadline. `kubectl describe pod`
    /// gives the cause.
    ReplacementNotReady,
    /// A pod was deleted, and its owner has no replacement for it, so the workload is one pod short.
    /// Look in the namespace's events for a quota, a webhook or the scheduler. If you have deleted the
    /// owner or scaled it down, run `pod-recovery dismiss NAMESPACE/POD`.
    ReplacementMissing,
    /// A pod was deleted, and no replacement came to this node. It may be on another node, or none may
    /// be due. Check the pod's owner.
    ReplacementNotSeen,
    /// pod-recovery cannot write to its state folder. It still recovers pods, but after a power cut it
    /// would not know of this boot, or of missing replacements. Free some space on that disk.
    RecoveryStateNotSaved,
    /// Repaired: a pod was restarted in place, with the same UID and volumes.
    PodRestarted,
    /// Repaired: a pod was deleted or evicted, so that its owner replaces it.
    PodDeleted,
}
