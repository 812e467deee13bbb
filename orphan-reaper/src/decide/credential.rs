//! Decides what to do with a torn certificate that the kubelet rotates.
//!
//! This is safe beside running pods and a running kubelet, which has its certificate in memory.

use std::time::Duration;

use common::problem::Problem;

use super::settle_time_left;
use crate::look::Kind;
use crate::look::credential::TornCredential;
use crate::look::runtime::Activity;
use crate::verdict::{Change, Plan, Step, Verdict};

pub fn judge(torn: &TornCredential, activity: &Activity, age: Duration) -> Verdict {
    let (code, name, path) = (torn.kind.torn_code(), torn.kind.name(), torn.path());
    let why = format!("a torn {name} keeps the kubelet from starting");
    let report = |obstacle: &str, remedy| {
        let path = path.display();
        let message = format!("The {name} {path} is torn, so the kubelet cannot start. {obstacle}");
        Verdict::Report(Problem::error(code, path, message, remedy))
    };
    if let Some(left) = settle_time_left(activity, age) {
        return Verdict::Wait(left, why);
    }
    let Some(file) = &torn.file else {
        return report(
            "It is left alone, as it is not a regular file in the kubelet's pki folder.",
            "Put a whole certificate and key there, and restart the kubelet.",
        );
    };
    let quarantine = Step {
        path: file.path.clone(),
        change: Change::QuarantineFile { stamp: file.stamp, blank: file.blank },
    };
    let steps = match (torn.link, torn.previous.clone()) {
        (Some(stamp), Some(target)) => {
            let change = Change::Relink { stamp, target };
            vec![Step { path: torn.current.clone(), change }, quarantine]
        }
        // The kubelet asks for a new one, even if the link now dangles.
        _ if torn.kind == Kind::ServingCertificate => vec![quarantine],
        // Removing it would cut the node off for good if its bootstrap token has expired.
        _ => {
            return report(
                "It cannot be linked to an earlier one that is still valid.",
                "Put a valid client certificate and key there, or join the node again.",
            );
        }
    };
    Verdict::Clear(Plan::new(code, &torn.pki, steps, why))
}
