//! What a round will do. It follows from the seed and the round's number alone.

use clap::ValueEnum;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::writers::VOLUMES;
use crate::{DAEMONS, NodeKind};

/// The check of the root filesystem, its first write, Relight's start, the runtime's and the kubelet's.
const BOOT_STAGES: [&str; 5] = [
    "systemd-fsck-root.service",
    "systemd-remount-fs.service",
    "basic.target",
    "containerd.service",
    "kubelet.service",
];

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
}

impl Fault {
    /// The faults that this kind of node takes. Only the machine's etcd loses power and only its boot is
    /// a real one, and its API server is down at every boot.
    pub fn of_node(kind: NodeKind) -> Vec<Self> {
        let suits = |fault: &Self| match fault {
            Self::ApiDownAtBoot => kind == NodeKind::Namespace,
            Self::CutAtImageImport
            | Self::CutAtImagePull
            | Self::CutAtEtcdWrite
            | Self::CutInBoot => kind == NodeKind::Machine,
            _ => true,
        };
        Self::value_variants().iter().copied().filter(suits).collect()
    }

    pub fn needs_relight(self) -> bool {
        matches!(self, Self::CutAtVolumeOperation | Self::KilledDaemon)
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
            Self::CutInRecovery => &[Mount, Lease, Sandbox, Task],
            Self::CutAtImageImport | Self::CutAtImagePull => &[Blob, Layer, ImageRecord],
            Self::CutAtEtcdWrite => &[EtcdCommit],
            _ => &[PodFolder, Mount, Lease, Task],
        }
    }
}

/// A change on the node, which sets the fault off.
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
    pub fn sign(self) -> &'static str {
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

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Owner {
    Nobody,
    Deployment,
    /// A Deployment whose pod also asks for KVM.
    VmDeployment,
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub fault: Fault,
    pub moment: Moment,
    /// From the moment to the fault.
    pub delay_ms: u64,
    /// How long a state lasts: a boot that is cut again, the API server's absence, a full disk.
    pub spell_ms: u64,
    pub victim: &'static str,
    /// The kind of volume, and the owner, of the pod that arrives.
    pub arrival: (&'static str, Owner),
    /// Whether it is that same pod that leaves, and not the oldest.
    pub arrival_leaves: bool,
    /// Whether the pod that leaves is deleted by force.
    pub force: bool,
    /// The writers' volume that grows.
    pub grows: Option<&'static str>,
    /// For a full disk: whether the power is cut too. For a deletion: whether it is aimed at the volume's.
    pub twist: bool,
    /// Whether a writer syncs on the node's own filesystem. That tears other files, and its absence
    /// shows up a daemon that has not synced.
    pub forces_log: bool,
    /// The unit at which a boot is cut.
    pub boot_stage: &'static str,
}

impl Plan {
    /// The rounds come in sets that have each of the node's faults once, in an order of their own.
    pub fn draw(kind: NodeKind, seed: u64, round: u64) -> Self {
        let mut faults = Fault::of_node(kind);
        let count = faults.len() as u64;
        let (set, place) = ((round - 1) / count, (round - 1) % count);
        stream(seed, !set).shuffle(&mut faults);
        Self::of(faults[usize::try_from(place).unwrap_or_default()], seed, round)
    }

    pub fn of(fault: Fault, seed: u64, round: u64) -> Self {
        fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
            choices[random.usize(..choices.len())]
        }
        let random = &mut stream(seed, round);
        let victim = pick(random, &DAEMONS);
        let moment = match (fault, victim) {
            (Fault::KilledDaemon, "csi-plugin") => {
                pick(random, Fault::CutAtVolumeOperation.moments())
            }
            _ => pick(random, fault.moments()),
        };
        // Growing ext4 needs a capability that some hosts withhold.
        let grows = pick(random, &["xfs", "block"]);
        let longest_delay = pick(random, &[10, 100, 1000]);
        Self {
            fault,
            moment,
            delay_ms: random.u64(..longest_delay),
            spell_ms: match fault {
                Fault::TwoCuts => random.u64(..2000),
                _ => random.u64(3000..8000),
            },
            victim,
            arrival: (
                pick(random, &VOLUMES).0,
                pick(random, &[Owner::Nobody, Owner::Deployment, Owner::VmDeployment]),
            ),
            arrival_leaves: random.u8(..3) == 0,
            force: random.u8(..3) == 0,
            grows: (random.u8(..4) == 0 || moment == Moment::Growth).then_some(grows),
            twist: random.bool(),
            forces_log: random.bool(),
            boot_stage: pick(random, &BOOT_STAGES),
        }
    }
}

fn stream(seed: u64, number: u64) -> Rng {
    Rng::with_seed(Rng::with_seed(seed).u64(..) ^ Rng::with_seed(number).fork().u64(..))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_set_of_rounds_has_every_fault_and_seeds_differ() {
        for (kind, count) in [(NodeKind::Namespace, 9), (NodeKind::Machine, 12)] {
            let faults = |seed| {
                (1..=36).map(|round| Plan::draw(kind, seed, round).fault).collect::<Vec<_>>()
            };
            for set in faults(1).chunks(count) {
                assert!(Fault::of_node(kind).iter().all(|fault| set.contains(fault)), "{set:?}");
            }
            assert_eq!(faults(1), faults(1));
            assert_ne!(faults(1), faults(2));
        }
    }
}
