//! The problems that etcd-recovery can report, and the repairs that it can make.

use strum::{EnumMessage, IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, IntoStaticStr, VariantArray)]
pub enum Code {
    /// etcd cannot start with its data, so the cluster has no API. The data is set aside and made again, with
    /// nothing lost. If `status` still shows it, the message says what stands in the way.
    EtcdDamaged,
    /// Repaired: etcd was put back to an earlier state. The message gives the period whose changes are lost.
    /// Apply those again. No volume is deleted for this.
    EtcdRestored,
    /// etcd's old data was set aside in a repair, and still takes up space. Remove the folder that the
    /// message names once the cluster is well.
    EtcdDataSetAside,
    /// etcd has other data than before, while the cluster's CA is the same. Unless you have restored a backup, etcd has
    /// started empty, or with damage that was not repaired. Mount its disk, or restore the snapshot that the message names.
    EtcdDataReplaced,
    /// etcd does not answer, and its data shows no damage. Its log in `/var/log/pods` gives the cause.
    EtcdUnreachable,
    /// The node no longer has the address that etcd and the API server were set up with, so they cannot
    /// start. Give the node that address again.
    AddressChanged,
    /// No new snapshot of etcd can be taken, so a restore would lose more. Fix the cause that the message
    /// gives. Most often the disk is nearly full.
    SnapshotFailed,
    /// etcd's image has no tool that can restore a snapshot, so only the repairs that lose nothing are possible.
    /// Use an image of etcd 3.5.10 or later that has etcdutl.
    EtcdCannotBeRestored,
    /// A manifest, kubeconfig, certificate or key is empty or cut short. It is put back from its last good copy.
    /// If `status` still shows it, there is no copy: make the file again with `kubeadm init phase`.
    TornControlPlaneFile,
    /// A certificate of the control plane or the kubelet has expired, or is not valid yet. It is renewed with kubeadm. If it is only
    /// reported, check the clock, and renew it where the CA's key is.
    CertificateExpired,
    /// Repaired: certificates were renewed while the clock was ahead, and are not valid yet. The earlier ones were put back.
    CertificatesPutBack,
    /// This is k3s, RKE2, k0s or MicroK8s, which keep their own datastore, so `etcd-recovery` does nothing. Use
    /// their own snapshots, and disable it.
    OtherDistribution,
    /// `etcd-recovery` cannot finish its work, and keeps trying. Fix the cause that the message gives.
    EtcdRecoveryFailed,
}
