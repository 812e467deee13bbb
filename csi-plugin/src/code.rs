//! The problems that csi-plugin can report, and the repairs that it can make.

use strum::{EnumMessage, IntoStaticStr, VariantArray};

/// The order is from cause to effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, IntoStaticStr, VariantArray)]
pub enum Code {
    /// A pool cannot be opened, most often because its disk did not mount. Its volumes cannot be
    /// mounted, and no new volume is made. Mount the disk. The daemon then goes on by itself.
    PoolUnavailable,
    /// `RELIGHT_POOL` names a pool that was copied to another place, so its data is out of date. Set
    /// `RELIGHT_POOL` to the place that the message names.
    PoolMoved,
    /// The pool is on tmpfs, where a reboot loses every volume. Set `RELIGHT_POOL` to a folder on a disk.
    PoolInMemory,
    /// The node cannot make a volume with a size limit. Install `xfsprogs` or `e2fsprogs`, or put the
    /// pool on XFS or ext4, as the message says.
    BackendUnavailable,
    /// An operation on the pool has run for more than 30 s. That is normal while a large volume is
    /// checked, deleted or given to a new `fsGroup`. Otherwise, check the pool's disk.
    OperationStalled,
    /// The daemon cannot read a volume, update the list of pools, or clear what a crash left. It keeps
    /// trying. Most often a disk is full or failing.
    MaintenanceFailed,
    /// A volume's `volume.json` cannot be read, so the volume is neither mounted nor deleted. Its data is
    /// untouched. Write the file again, with the command in the message.
    VolumeRecordDamaged,
    /// Two pools have a volume of the same name, so neither is mounted. Move the folder that you do not
    /// want out of its pool.
    VolumeInTwoPools,
    /// The pool was copied, and a volume's original was still in use or has changed since. Neither is
    /// mounted. Stop its pods, and move the folder that you do not want out of its pool.
    VolumeCopyOutdated,
    /// This folder is the original of a volume that was copied to another pool, so its data is out of
    /// date. Set `RELIGHT_POOL` to that pool.
    VolumeMoved,
    /// A deletion on a full pool was interrupted, so the volume lacks files and is not mounted. Let the
    /// deletion finish, or run the command in the message to use what is left.
    VolumePartlyDeleted,
    /// A volume's filesystem has errors that cannot be repaired without a risk of loss, so it is not
    /// mounted. Copy the image to another disk, and run the command in the message. The pod then starts.
    VolumeNeedsRepair,
    /// A mounted volume's filesystem has shut down or turned read-only after an error. Read
    /// `journalctl -k`. Then stop all of the volume's pods, and start them again.
    VolumeFilesystemFailed,
    /// An image was restored or copied, and no longer owns all of its blocks. A full pool would fail its
    /// writes. Restart its pod.
    VolumeSpaceNotReserved,
    /// A quota volume has lost its size limit, so it can fill the pool. Mount the pool with `prjquota`,
    /// and restart the volume's pod.
    VolumeLimitMissing,
    /// A `directory` volume is more than a quarter past its size, and nothing stops it from filling the
    /// pool. Remove files, or raise its claim's request.
    VolumeOverSize,
    /// A mounted volume has less than a tenth of its space or of its inodes left. Remove files, or raise its
    /// claim's request.
    VolumeNearlyFull,
    /// A volume has no PV, so no pod can use it. Its data is kept. `csi-plugin recover` prints a PV and
    /// a claim for it.
    VolumeWithoutPv,
    /// A PV that was made again after a restore of etcd still waits for its claim. Apply a claim that
    /// fits it, under the old name. If you do not want the data, delete the PV.
    PvAwaitsClaim,
    /// A PV is bound, and its volume is not on the node. If it was deleted, `csi-plugin recover` may bring it
    /// back. Otherwise restore the volume's folder from a backup. If the data is gone for good, delete the claim.
    VolumeMissing,
    /// A PV may be older than its volume, as after a restore of etcd, so it deletes nothing. Set its
    /// reclaim policy to what you want, and accept it with the command in the message.
    PvOutdated,
    /// A released PV and its data have not been deleted. The message says what holds them back.
    PvNotDeleted,
    /// The daemon cannot record a change of a PV, so a restore of etcd could undo that change. It keeps
    /// trying. Most often the pool is full, or the credential was revoked.
    PvNotRecorded,
    /// A volume cannot be mounted, so its pod does not start. Remove the cause that the message gives.
    /// The kubelet tries again within about two minutes.
    MountFailed,
    /// A volume cannot be unmounted, so its pod stays Terminating. Remove the cause that the message
    /// gives. The kubelet tries again within about two minutes.
    UnmountFailed,
    /// A claim's volume or PV cannot be made, so its pod does not start. The message gives the cause.
    ProvisioningFailed,
    /// A volume cannot grow to its claim's request, and keeps its size. Most often the pool has no room.
    ResizeFailed,
    /// A snapshot of a volume cannot be taken or deleted. The message gives the cause. After an upgrade, run
    /// `csi-plugin setup` again.
    SnapshotFailed,
    /// The scheduler is not told how much room this node has, so new claims may wait. The message gives
    /// the cause. After an upgrade, run `csi-plugin setup` again.
    CapacityNotPublished,
    /// The daemon cannot check for PVs that a restore of etcd has lost, or cannot make one again. The
    /// message gives the cause. After an upgrade, run `csi-plugin setup` again.
    RestoreCheckFailed,
    /// The kubelet has lost the `vol_data.json` of a mounted volume, so the pod would stay Terminating.
    /// The daemon writes the file again within a minute.
    KubeletRecordLost,
    /// ext4 volumes are mounted without a check, because `e2fsck` is missing. Install `e2fsprogs`.
    FilesystemNotChecked,
    /// Some files in a volume could not be given to the pod's `fsGroup`, so the pod may not be able to
    /// use them. Look for immutable or damaged files. The next mount tries again.
    FsGroupIncomplete,
    /// Repaired: `e2fsck` corrected errors in a volume's filesystem, with no loss of data.
    FilesystemRepaired,
    /// Repaired: a crash had interrupted `e2fsck`. Its changes were undone before a new check.
    FilesystemRepairUndone,
    /// Repaired: a restored or copied image was given all of its blocks again.
    VolumeSpaceReserved,
    /// Repaired: a restored or copied quota volume was given its size limit again.
    VolumeLimitRestored,
    /// Repaired: a PV that a restore of etcd had lost was made again, with policy Retain. Apply its claim
    /// again, under the old name.
    PvRestored,
    /// Repaired: a torn `pool.json` or `pools.json` was written again from the other.
    PoolFileRebuilt,
    /// Repaired: the kubelet's lost `vol_data.json` was written again.
    KubeletRecordRestored,
    /// Repaired: what an interrupted creation or deletion of a volume had left was removed.
    LeftoverRemoved,
}
