//! Proof that each check can fail: the campaign's own rounds, with what the check depends on switched off.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::checks::Check;
use super::images::Source;
use super::node::Node;
use super::on_new_node;
use super::plan::{Fault, Moment, Owner, Plan};
use crate::{NodeKind, wait};

/// A cut does not tear a file every time.
const TRIES: u64 = 12;
/// With nothing switched off, a spare sandbox and its lease can stay for a minute.
const PATIENCE: Duration = Duration::from_secs(90);

struct Control {
    what: &'static str,
    sabotage: fn(&mut Node<'_>) -> Result<()>,
    plan: fn(u64) -> Plan,
    breaks: &'static [Check],
}

const CONTROLS: &[Control] = &[
    Control {
        what: "csi-plugin off",
        sabotage: |node| switch_off(node, "csi-plugin"),
        plan: |n| Plan {
            grows: Some("xfs"),
            arrival_leaves: false,
            ..plain(Fault::KilledKubelet, n)
        },
        breaks: &[
            Check::Ready,
            Check::Growth,
            Check::Objects,
            Check::Mounts,
            Check::Loops,
            Check::Pool,
        ],
    },
    Control {
        what: "kvm-device-plugin off",
        sabotage: |node| switch_off(node, "kvm-device-plugin"),
        plan: |n| plain(Fault::CutAtDeletion, n),
        breaks: &[Check::Ready, Check::Survival],
    },
    Control {
        what: "plugin-watcher off",
        sabotage: |node| switch_off(node, "plugin-watcher"),
        plan: |n| plain(Fault::ApiDownAtBoot, n),
        breaks: &[Check::Sockets, Check::Plugins],
    },
    Control {
        what: "orphan-reaper off",
        sabotage: |node| switch_off(node, "orphan-reaper"),
        plan: |n| Plan {
            moment: Moment::Sandbox,
            delay_ms: 50 * n,
            arrival: ("directory", Owner::Nobody),
            arrival_leaves: true,
            force: true,
            ..plain(Fault::CutAtPodStart, n)
        },
        breaks: &[Check::Leases, Check::PodFolders],
    },
    Control {
        what: "pod-recovery unable to start",
        sabotage: |node| {
            on(
                node,
                r"cd /etc/systemd/system; mkdir -p pod-recovery.service.d
                  printf '[Service]\nExecStart=\nExecStart=/bin/false\n' >pod-recovery.service.d/off.conf",
            )
        },
        plan: |n| plain(Fault::CutAtDeletion, n),
        breaks: &[Check::Restarts, Check::Daemons],
    },
    Control {
        what: "a daemon that crashes once, before a cut",
        sabotage: |node| on(node, "systemctl kill -s ABRT orphan-reaper"),
        plan: |n| plain(Fault::CutAtDeletion, n),
        breaks: &[Check::Daemons],
    },
    Control {
        what: "commits that do not wait for the disk",
        sabotage: |node| {
            node.load.database.syncs = false;
            Ok(())
        },
        plan: |n| plain(Fault::CutAtDeletion, n),
        breaks: &[Check::Writes],
    },
    Control {
        what: "an etcd that does not sync",
        sabotage: |node| {
            on(
                node,
                "sed -i 's/^    - etcd$/&\\n    - --unsafe-no-fsync/' /etc/kubernetes/manifests/etcd.yaml",
            )?;
            wait::until("etcd runs so", || on(node, "pgrep -f '^etcd --unsafe-no-fsync'"))?;
            wait::until("the API server is back", || {
                node.load.namespace.lab.kubectl("get --raw /readyz")
            })
            .map(drop)
        },
        plan: |n| plain(Fault::CutAtEtcdWrite, n),
        breaks: &[Check::Writes],
    },
    Control {
        what: "a wrong node name for orphan-reaper's `status`",
        sabotage: |node| on(node, "echo RELIGHT_NODE_NAME=typo >/etc/relight/orphan-reaper.env"),
        plan: |n| plain(Fault::KilledKubelet, n),
        breaks: &[Check::Alarms],
    },
    Control {
        what: "a layer whose files are emptied, but for its programs",
        sabotage: |node| {
            let image = node.load.prepare_image(Source::Import)?;
            node.load.arrive(("ext4", Owner::Nobody), Some(image))?;
            on(node, "truncate -s 0 /var/lib/containerd/*.overlayfs/snapshots/*/fs/files/*")
        },
        plan: |n| Plan { arrival_leaves: true, ..plain(Fault::CutAtPodStart, n) },
        breaks: &[Check::Images],
    },
    // No daemon's absence loses a write or deletes a pod.
    Control {
        what: "writers that do not sync, and a rule that deletes every pod",
        sabotage: |node| {
            node.load.writers.syncs = false;
            let rule = r#"[rules.all]\nnamespaces = ["crash"]\nstate = "any"\naction = "delete"\n"#;
            on(
                node,
                &format!(
                    "cd /etc/relight; mkdir -p pod-recovery.d; printf '{rule}' >pod-recovery.d/all.toml"
                ),
            )
        },
        plan: |n| plain(Fault::CutAtDeletion, n),
        breaks: &[Check::Writes, Check::Deletions],
    },
];

fn plain(fault: Fault, number: u64) -> Plan {
    Plan {
        moment: Moment::Task,
        force: false,
        twist: false,
        forces_log: true,
        ..Plan::of(fault, 0, number)
    }
}

fn on(node: &Node<'_>, script: &str) -> Result<()> {
    node.load.namespace.lab.sh(&format!("{script}; sync -f /")).map(drop)
}

fn switch_off(node: &mut Node<'_>, daemon: &str) -> Result<()> {
    on(node, &format!("systemctl disable --now {daemon}"))?;
    node.ends.take(node.load.namespace.lab).map(drop)
}

/// Runs the controls with `only` in their names.
pub fn run(only: &str) -> Result<()> {
    for Control { what, sabotage, plan, breaks } in
        CONTROLS.iter().filter(|control| control.what.contains(only))
    {
        let suits_default = Fault::of_node(NodeKind::Namespace).contains(&plan(0).fault);
        let kind = if suits_default { NodeKind::Namespace } else { NodeKind::Machine };
        let (mut unbroken, mut tries) = (breaks.to_vec(), 1..=TRIES);
        while !unbroken.is_empty() {
            ensure!(!tries.is_empty(), "with {what}, {unbroken:?} passed {TRIES} rounds");
            on_new_node(kind, true, |node| {
                sabotage(node)?;
                for number in tries.by_ref() {
                    let found = node.round(&plan(number), PATIENCE).findings;
                    println!("with {what}, round {number} fails {:?}", found.0.keys());
                    ensure!(!found.has(Check::Round), "{found:?}");
                    unbroken.retain(|check| !found.has(*check));
                    if !found.0.is_empty() {
                        break;
                    }
                }
                Ok(())
            })?;
        }
    }
    Ok(())
}
