//! Chooses each round's fault and its details, from the seed and the round's number alone.

use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::harm::{self, Harm};
use crate::NodeKind;
use crate::writers::VOLUMES;

/// The units at which a boot can be cut: the root filesystem's check, its remount for writing, and
/// the start of Relight, the runtime and the kubelet.
const BOOT_STAGES: [&str; 5] = [
    "systemd-fsck-root.service",
    "systemd-remount-fs.service",
    "basic.target",
    "containerd.service",
    "kubelet.service",
];

/// The table in docs/crash-test.md describes each fault.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    CutAtPodStart,
    CutAtVolumeOperation,
    CutAtDeletion,
    CutInRecovery,
    TwoCuts,
    ApiDownAtBoot,
    KilledDaemon,
    KilledKubelet,
    FullDisk,
    CutAtImageImport,
    CutAtImagePull,
    CutAtEtcdWrite,
    CutInBoot,
    CutAtSnapshot,
    KilledSeveral,
    Damage,
    DamageAndCut,
}

/// The report keeps these apart.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Group {
    /// Any damage comes from the cut itself.
    RealCut,
    AddedDamage,
    Kill,
    FullDisk,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub enum Disk {
    Honest,
    /// It acknowledges flushes, and then loses some of its last writes.
    Lying,
}

impl Fault {
    /// The faults that apply to this kind of node.
    ///
    /// Only the machine has a real boot and an etcd that loses power. It needs no `ApiDownAtBoot`,
    /// because its API server is down at every boot.
    pub fn of_node(kind: NodeKind) -> Vec<Self> {
        let suits = |fault: &Self| match fault {
            Self::ApiDownAtBoot => kind == NodeKind::Namespace,
            Self::CutAtImagePull | Self::CutAtEtcdWrite | Self::CutInBoot => {
                kind == NodeKind::Machine
            }
            _ => true,
        };
        Self::value_variants().iter().copied().filter(suits).collect()
    }

    pub fn needs_relight(self) -> bool {
        use Fault::{CutAtSnapshot, CutAtVolumeOperation, KilledDaemon, KilledSeveral};
        matches!(self, CutAtVolumeOperation | CutAtSnapshot | KilledDaemon | KilledSeveral)
    }

    pub fn group(self) -> Group {
        match self {
            Self::Damage | Self::DamageAndCut => Group::AddedDamage,
            Self::KilledDaemon | Self::KilledKubelet | Self::KilledSeveral => Group::Kill,
            Self::FullDisk => Group::FullDisk,
            _ => Group::RealCut,
        }
    }

    fn moments(self) -> &'static [Moment] {
        use Moment::{
            Blob, EtcdCommit, Growth, ImageRecord, Layer, Lease, Mount, PodFolder, Pool, Sandbox,
            Task,
        };
        match self {
            Self::CutAtPodStart => &[PodFolder, Lease, Sandbox, Task],
            Self::CutAtVolumeOperation => &[Pool, Growth, Mount],
            Self::CutAtDeletion => &[Task, Lease, Mount, PodFolder],
            Self::CutAtSnapshot => &[Pool],
            Self::CutInRecovery => &[Mount, Lease, Sandbox, Task],
            Self::CutAtImageImport | Self::CutAtImagePull => &[Blob, Layer, ImageRecord],
            Self::CutAtEtcdWrite => &[EtcdCommit],
            _ => &[PodFolder, Mount, Lease, Task],
        }
    }
}

/// A change on the node that triggers the fault.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Moment {
    PodFolder,
    Mount,
    Lease,
    Sandbox,
    Task,
    Pool,
    Growth,
    Blob,
    Layer,
    ImageRecord,
    EtcdCommit,
}

impl Moment {
    /// A command whose output changes at this moment.
    pub fn probe_command(self) -> &'static str {
        match self {
            Self::PodFolder => "echo /var/lib/kubelet/pods/*",
            Self::Mount => "grep -c /var/lib/kubelet/ /proc/self/mountinfo",
            Self::Lease => "echo /var/lib/cni/networks/lab/*",
            Self::Sandbox => "echo /var/lib/cni/results/*",
            Self::Task => "echo /run/containerd/io.containerd.runtime.v2.task/k8s.io/*",
            Self::Pool => "echo /var/lib/relight/volumes/*/*",
            Self::Growth => "stat -c %s /var/lib/relight/volumes/live/*/image",
            Self::Blob => "echo /var/lib/containerd/*.content/blobs/sha256/*",
            // Only the new image has this folder.
            Self::Layer => "echo /var/lib/containerd/*.overlayfs/snapshots/*/fs/files",
            Self::ImageRecord => "ctr -n k8s.io images list -q",
            Self::EtcdCommit => "stat -c %y /var/lib/etcd/member/snap/db",
        }
    }
}

/// The controller of a guest's pod.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Owner {
    Nobody,
    Deployment,
    /// A Deployment whose pod also asks for KVM.
    VmDeployment,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub fault: Fault,
    pub moment: Moment,
    /// The time from the moment to the fault.
    pub delay_ms: u64,
    /// How long the fault lasts: the time between two cuts, without the API server, or with a full
    /// disk.
    pub duration_ms: u64,
    /// The units that the fault kills.
    pub victims: Vec<&'static str>,
    /// The damage that is added while the node is off.
    pub harms: Vec<Harm>,
    /// With a disk that lies: for how long before a cut it has kept only some writes, and a seed
    /// that says which.
    pub lie: Option<(Duration, u64)>,
    /// Whether a snapshot of PostgreSQL's volume is asked for along with the new guest.
    pub takes_snapshot: bool,
    /// The new guest's kind of volume, and its controller.
    pub arrival: (&'static str, Owner),
    /// Whether the round deletes the new guest, and not the oldest.
    pub arrival_leaves: bool,
    /// Whether that guest is deleted with `--force`.
    pub force: bool,
    /// The writers' volume that grows.
    pub grows: Option<&'static str>,
    /// Picks a fault's second form. `FullDisk` then also cuts the power, `CutAtDeletion` waits for
    /// the deletion of the volume, and `KilledSeveral` kills the kubelet too.
    pub is_variant: bool,
    /// Whether a writer syncs on the node's root filesystem. Both cases matter: its syncs tear
    /// other files, and without them a daemon that forgot to sync is exposed.
    pub writes_to_folder: bool,
    /// The unit at which a boot is cut.
    pub boot_stage: &'static str,
}

impl Plan {
    /// Plans a round. Rounds come in sets, and each set has every fault once, in a random order.
    pub fn draw(kind: NodeKind, disk: Disk, seed: u64, round: u64) -> Self {
        let mut faults = Fault::of_node(kind);
        faults.retain(|fault| disk == Disk::Honest || fault.group() == Group::RealCut);
        let count = faults.len() as u64;
        let (set, place) = ((round - 1) / count, (round - 1) % count);
        random_stream(seed, !set).shuffle(&mut faults);
        let plan = Self::of(faults[usize::try_from(place).unwrap_or_default()], kind, seed, round);
        let random = &mut random_stream(!seed, round);
        let lie = (Duration::from_millis(random.u64(500..3000)), random.u64(..));
        Self { lie: (disk == Disk::Lying).then_some(lie), ..plan }
    }

    pub fn of(fault: Fault, kind: NodeKind, seed: u64, round: u64) -> Self {
        fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
            choices[random.usize(..choices.len())]
        }
        let random = &mut random_stream(seed, round);
        let (victim, is_variant) = (pick(random, &kind.daemons()), random.bool());
        let moment = match (fault, victim) {
            (Fault::KilledDaemon, "csi-plugin") => {
                pick(random, Fault::CutAtVolumeOperation.moments())
            }
            _ => pick(random, fault.moments()),
        };
        // ext4 is left out, because growing it needs a capability that some hosts withhold.
        let grows = pick(random, &["xfs", "block"]);
        let longest_delay = pick(random, &[10, 100, 1000]);
        Self {
            fault,
            moment,
            delay_ms: random.u64(..longest_delay),
            duration_ms: match fault {
                Fault::TwoCuts => random.u64(..2000),
                Fault::DamageAndCut if kind == NodeKind::Machine => random.u64(..15_000),
                Fault::DamageAndCut => random.u64(..2000),
                _ => random.u64(3000..8000),
            },
            victims: match fault {
                Fault::KilledDaemon => vec![victim],
                Fault::KilledKubelet => vec!["kubelet"],
                Fault::KilledSeveral if is_variant => vec![victim, "containerd", "kubelet"],
                Fault::KilledSeveral => vec![victim, "containerd"],
                _ => Vec::new(),
            },
            harms: match fault.group() {
                Group::AddedDamage => harm::draw(kind, random),
                _ => Vec::new(),
            },
            lie: None,
            takes_snapshot: random.u8(..3) == 0,
            arrival: (
                pick(random, &VOLUMES).0,
                pick(random, &[Owner::Nobody, Owner::Deployment, Owner::VmDeployment]),
            ),
            arrival_leaves: random.u8(..3) == 0,
            force: random.u8(..3) == 0,
            grows: (random.u8(..4) == 0 || moment == Moment::Growth).then_some(grows),
            is_variant,
            writes_to_folder: random.bool(),
            boot_stage: pick(random, &BOOT_STAGES),
        }
    }
}

fn random_stream(seed: u64, number: u64) -> Rng {
    Rng::with_seed(Rng::with_seed(seed).u64(..) ^ Rng::with_seed(number).fork().u64(..))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_set_of_rounds_has_every_fault_and_seeds_differ() {
        for (kind, count) in [(NodeKind::Namespace, 14), (NodeKind::Machine, 16)] {
            let faults = |seed| {
                (1..=112)
                    .map(|round| Plan::draw(kind, Disk::Honest, seed, round).fault)
                    .collect::<Vec<_>>()
            };
            for set in faults(1).chunks(count) {
                assert!(Fault::of_node(kind).iter().all(|fault| set.contains(fault)), "{set:?}");
            }
            assert_eq!(faults(1), faults(1));
            assert_ne!(faults(1), faults(2));
        }
    }
}
