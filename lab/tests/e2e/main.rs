//! The end-to-end tests: Relight under its own units, beside a real kubelet. Run them with `make e2e`.
#![allow(
    clippy::indexing_slicing,
    clippy::print_stdout,
    reason = "indexing JSON gives null, and this is no daemon"
)]

mod campaign;
mod claims;
mod csi_contract;
mod csi_credential;
mod csi_faults;
mod csi_restore;
mod daemons;
mod interface;
mod kvm_device_plugin;
mod lab_itself;
mod machine;
mod orphan_reaper;
mod packages;
mod plugin_watcher;
mod pod_recovery;
mod real_nodes;
mod relight;
mod runner;
mod settings;
mod stand_in;
mod units;

use std::process::ExitCode;

use crate::runner::Overlap;

/// The long tests keep a processor busy in folders of their own, while the others mostly wait.
/// None of the others may cut the power or stop the kubelet, the runtime or the API server.
const OVERLAPS: [Overlap; 2] = [
    Overlap { long: "orphan_reaper::random_trees", meanwhile: &["units::a_hung_pool"] },
    // These leave csi-plugin and the loop devices alone.
    Overlap {
        long: "csi_contract::holds_on_the_node",
        meanwhile: &[
            "kvm_device_plugin::a_container_starts",
            "kvm_device_plugin::with_kvm_other_devices",
            "kvm_device_plugin::with_kvm_health_follows",
            "kvm_device_plugin::it_is_back_after_its_stream",
            "orphan_reaper::orphans_that_the_kubelet_cannot_clear",
            "plugin_watcher::beside_a_kubelet",
            "plugin_watcher::removing_a_dead_socket",
            "plugin_watcher::repairs_of_a_device",
            "pod_recovery::a_typo_holds_deletions",
            "pod_recovery::a_forced_pass",
        ],
    },
];

fn main() -> ExitCode {
    let groups = [
        daemons::tests(),
        units::tests(),
        settings::tests(),
        interface::tests(),
        claims::tests(),
        csi_faults::tests(),
        csi_restore::tests(),
        csi_credential::tests(),
        kvm_device_plugin::tests(),
        plugin_watcher::tests(),
        stand_in::tests(),
        orphan_reaper::tests(),
        pod_recovery::tests(),
        packages::tests(),
        relight::tests(),
        campaign::tests(),
        machine::tests(),
        csi_contract::tests(),
        real_nodes::tests(),
        lab_itself::tests(),
    ];
    runner::run(groups, &OVERLAPS)
}
