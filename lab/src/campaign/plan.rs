//! What a round will do. It follows from the seed and the round's number alone.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::DAEMONS;
use crate::writers::VOLUMES;

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, clap::ValueEnum)]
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
}

impl Fault {
    pub const ALL: [Self; 9] = [
        Self::CutAtPodStart,
        Self::CutAtVolumeOperation,
        Self::CutAtDeletion,
        Self::CutInRecovery,
        Self::TwoCuts,
        Self::ApiDownAtBoot,
        Self::KilledDaemon,
        Self::KilledKubelet,
        Self::FullDisk,
    ];

    pub fn needs_relight(self) -> bool {
        matches!(self, Self::CutAtVolumeOperation | Self::KilledDaemon)
    }

    fn moments(self) -> &'static [Moment] {
        use Moment::{Growth, Lease, Mount, PodFolder, Pool, Sandbox, Task};
        match self {
            Self::CutAtPodStart => &[PodFolder, Lease, Sandbox, Task],
            Self::CutAtVolumeOperation => &[Pool, Growth, Mount],
            Self::CutAtDeletion => &[Task, Lease, Mount, PodFolder],
            Self::CutInRecovery => &[Mount, Lease, Sandbox, Task],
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
}

impl Plan {
    /// Each nine rounds in a row have every fault once, in an order of their own.
    pub fn draw(seed: u64, round: u64) -> Self {
        let mut faults = Fault::ALL;
        let (deck, card) = ((round - 1) / 9, (round - 1) % 9);
        stream(seed, !deck).shuffle(&mut faults);
        Self::of(faults[usize::try_from(card).unwrap_or_default()], seed, round)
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
    fn every_nine_rounds_have_every_fault_and_seeds_differ() {
        let faults = |seed| (1..=27).map(|round| Plan::draw(seed, round).fault).collect::<Vec<_>>();
        for nine in faults(1).chunks(9) {
            assert!(Fault::ALL.iter().all(|fault| nine.contains(fault)), "{nine:?}");
        }
        assert_eq!(faults(1), faults(1));
        assert_ne!(faults(1), faults(2));
    }
}
