//! Relight's daemons, and reading the JSON that their executables print.

use common::problem::Problem;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::host::{Failure, Host};

pub const CSI_PLUGIN: &str = "csi-plugin";
pub const KVM_DEVICE_PLUGIN: &str = "kvm-device-plugin";
pub const CLOCK_GUARD: &str = "clock-guard";
pub const RUNTIME_RECOVERY: &str = "runtime-recovery";
pub const ETCD_RECOVERY: &str = "etcd-recovery";
pub const ORPHAN_REAPER: &str = "orphan-reaper";
pub const POD_RECOVERY: &str = "pod-recovery";

/// In the order of a boot. Each is the name of an executable, a unit and a settings file.
pub const ALL: [&str; 8] = [
    CLOCK_GUARD,
    ORPHAN_REAPER,
    RUNTIME_RECOVERY,
    ETCD_RECOVERY,
    "plugin-watcher",
    CSI_PLUGIN,
    KVM_DEVICE_PLUGIN,
    POD_RECOVERY,
];

/// What `NAME status -o json` prints.
#[derive(Debug, Deserialize)]
pub struct Status<Item = IgnoredAny> {
    pub summary: String,
    pub items: Vec<Item>,
    pub problems: Vec<Problem>,
}

pub fn installed(host: &Host) -> Vec<&'static str> {
    ALL.into_iter().filter(|name| host.find_program(name).is_some()).collect()
}

/// Runs `NAME VERB -o json`.
pub fn query<T: DeserializeOwned>(host: &Host, name: &str, verb: &str) -> Result<T, Failure> {
    let finished = host.execute(name, &[verb, "-o", "json"])?;
    let command = finished.command.clone();
    let mismatch = |what: String| Failure::Failed {
        command,
        why: format!("{what}; install the same release of {name} and relight"),
    };
    if finished.status.code() == Some(2) {
        // clap's errors begin like this, and ours do not.
        return Err(if finished.stderr.starts_with("error: unrecognized subcommand") {
            mismatch("it has no such verb".into())
        } else {
            Failure::BadSettings { why: finished.stderr }
        });
    }
    // Exit code 3 is an answer too: it means that the answer has a problem in it.
    serde_json::from_str(&finished.output_if(&[0, 3])?)
        .map_err(|error| mismatch(format!("its JSON is not as expected: {error}")))
}
