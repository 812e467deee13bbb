//! What is to be done with one pod that a rule or a gate matches.

use std::time::Duration;

use crate::look::Pod;
use crate::rules::{Method, When};

#[derive(Debug)]
pub struct Decision<'a> {
    pub pod: &'a Pod,
    /// The name of the rule or the gate.
    pub rule: &'a str,
    pub when: When,
    pub method: Method,
    /// The pod was rejected or is Unknown, so it serves nobody, and a restart costs nothing.
    pub is_down: bool,
    pub verdict: Verdict,
    pub why: String,
}

/// If several rules match a pod, the verdict that comes first in this list wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Restart,
    /// The pod needs help, but a guard forbids its restart.
    Stuck,
    Wait(Duration),
    /// A guard forbids the restart, and the pod does not need one.
    Spare,
}

impl Decision<'_> {
    pub fn is_due(&self) -> bool {
        self.verdict == Verdict::Restart
    }
}
