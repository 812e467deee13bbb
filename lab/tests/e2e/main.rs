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
mod runner;
mod settings;
mod stand_in;
mod units;

use std::process::ExitCode;

fn main() -> ExitCode {
    runner::run([
        daemons::tests(),
        units::tests(),
        settings::tests(),
        interface::tests(),
        claims::tests(),
        csi_faults::tests(),
        csi_restore::tests(),
        csi_credential::tests(),
        csi_contract::tests(),
        kvm_device_plugin::tests(),
        plugin_watcher::tests(),
        stand_in::tests(),
        orphan_reaper::tests(),
        pod_recovery::tests(),
        packages::tests(),
        campaign::tests(),
        machine::tests(),
        real_nodes::tests(),
        lab_itself::tests(),
    ])
}
