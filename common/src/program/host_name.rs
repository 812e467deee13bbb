//! Restarts a daemon whose node name is the host name, when that changes.
//!
//! The daemons start early in the boot, and DHCP or cloud-init may set the host name later. A daemon
//! that kept the first name would look for a Node that does not exist. Once the daemon has found its
//! Node, it keeps that name, as a running kubelet does.

use std::time::Duration;

use clap::{ArgMatches, Command};
use nix::unistd::gethostname;

use crate::report::Reporter;
use crate::systemd;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const FLAG: &str = "node_name";

/// Whether `command` needs the node's name, and was given none.
pub fn is_node_name(command: &Command, matches: &ArgMatches) -> bool {
    command.get_arguments().any(|flag| flag.get_id() == FLAG) && !matches.contains_id(FLAG)
}

/// Call this before the daemon reads the host name, so that no change falls between the two.
pub fn restart_on_change(reporter: &Reporter) -> impl Future<Output = ()> + use<> {
    let (first, state) = (gethostname(), reporter.subscribe());
    async move {
        while !state.borrow().has_found_node {
            if gethostname() != first {
                return systemd::restart("the host name has changed");
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }
}
