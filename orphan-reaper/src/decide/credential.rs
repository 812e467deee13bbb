//! What to do with a torn certificate that the kubelet rotates.
//!
//! This is safe beside running pods and a running kubelet, which has its certificate in memory.

use std::time::Duration;

use super::unsettled;
use crate::look::Kind;
use crate::look::credential::TornCredential;
use crate::look::runtime::Activity;
use crate::verdict::{Change, Plan, Problem, Step, Verdict};

pub fn judge(torn: &TornCredential, activity: &Activity, age: Duration) -> Verdict {
    let why = format!("a torn {} keeps the kubelet from starting", torn.kind.name());
    if let Some(left) = unsettled(activity, age) {
        return Verdict::Wait(left, why);
    }
    let Some(file) = &torn.file else {
        return Verdict::Report(Problem::new(
            format!("{why}, and this one is no plain file in the kubelet's pki folder"),
            "put a whole certificate and key there, and restart the kubelet",
        ));
    };
    let set_aside = Step {
        path: file.path.clone(),
        change: Change::SetAside { stamp: file.stamp, blank: file.blank },
    };
    let steps = match (torn.link, torn.previous.clone()) {
        (Some(stamp), Some(target)) => {
            let change = Change::Relink { stamp, target };
            vec![Step { path: torn.current.clone(), change }, set_aside]
        }
        // The kubelet asks for a new one, also if the link now leads nowhere.
        _ if torn.kind == Kind::ServingCertificate => vec![set_aside],
        // Removing it would cut the node off for good if its bootstrap token has expired.
        _ => {
            return Verdict::Report(Problem::new(
                format!("{why}, and it cannot be linked to an earlier one that is still valid"),
                "put a valid client certificate and key there, or join the node again",
            ));
        }
    };
    Verdict::Clear(Plan { base: torn.pki.clone(), lock: None, steps, why })
}
