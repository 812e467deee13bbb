//! What may be done with one torn file.

use crate::activity::Activity;
use crate::look::Torn;

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Remove,
    /// With the way out.
    Report(String),
}

pub fn judge(torn: &Torn, activity: &Activity) -> Verdict {
    match activity {
        Activity::AtRest => Verdict::Remove,
        // Its writer may be about to fill it, and a kubelet that starts without its state forgets
        // which CPUs the running containers hold.
        Activity::Busy(what) => Verdict::Report(format!(
            "{} is an empty {}, which {}. It stays because {what}; if it is still empty in a \
             minute, reboot the node",
            torn.path.display(),
            torn.kind.name(),
            torn.kind.harm(),
        )),
    }
}
