//! The problems that runtime-recovery can report, and the repairs that it can make.

use strum::{EnumMessage, IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, IntoStaticStr, VariantArray)]
pub enum Code {
    /// The node does not use containerd with the overlayfs snapshotter, so `runtime-recovery` does nothing.
    /// Disable it, or set `RELIGHT_RUNTIME_ENDPOINT` to the socket that the kubelet uses.
    UnsupportedRuntime,
    /// One of containerd's databases is damaged, so containerd cannot run or has lost images. At boot it is set aside, and the
    /// images are restored. If `status` still shows it, the message says what stands in the way.
    DatabaseDamaged,
    /// containerd's old databases were set aside in a repair, and still take up space. If the message names
    /// images, pull or import those again. Then remove the folders that it names.
    DatabasesSetAside,
    /// Repaired: after its databases were set aside, containerd was given back its images. The message names
    /// any that could not be restored. The kubelet pulls those again.
    ImagesRestored,
    /// Repaired: a power cut came while containerd stored a blob of an image. The blob was whole, and was moved to its place.
    BlobRestored,
    /// `runtime-recovery` cannot finish its work, and keeps trying. Until then new layers may not be synced,
    /// and images may not be restored. Fix the cause that the message gives.
    RuntimeRecoveryFailed,
    /// An image's layer has lost files or their content, so its containers fail or run on wrong files. It is
    /// unpacked again from its blob. If the blob is gone or damaged too, it is fetched from the registry that the
    /// image came from. If there is none, import the image again.
    LayerDamaged,
    /// A layer's blob is gone or damaged, and its registry does not give it. The image is kept, and the fetch is
    /// tried again. If the registry needs a password, run the command that `status` gives for the layer, with `--user`.
    ImageNotFetched,
    /// A layer may be damaged, and cannot be checked. Most often its blob was discarded, or the disk is
    /// nearly full. If its pods fail, fix the cause that the message gives.
    LayerNotChecked,
    /// A pod started on a layer that has since been mended, and so still has the damaged files. It is
    /// restarted in place. If `status` still shows it, fix the cause that the message gives, or delete the pod.
    PodOnDamagedLayer,
    /// Two sandboxes or containers have one name, so containerd exits with "failed to reserve sandbox name" or
    /// "container name". The dead one is removed. If `status` still shows it, the message says what stands in the way.
    DuplicateName,
    /// The clock has gone back, so the kubelet takes a dead sandbox or container for the newest, and asks for a name
    /// that is reserved. The dead one is removed. If `status` still shows it, fix the cause that the message gives.
    ReservedName,
}
