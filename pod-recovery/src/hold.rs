//! Why a restart that is due has to wait. Unlike a guard, a hold ends when its cause does.

use serde::{Deserialize, Serialize};

/// The key of the taint that `kubectl cordon` causes.
pub const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    #[serde(default)]
    pub cause: Cause,
    pub why: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    #[default]
    ApiServer,
    SafeMode,
    BootId,
    Unschedulable,
    CsiDriver,
    DisruptionBudget,
    Kubelet,
    Runtime,
}

impl Hold {
    pub fn new(cause: Cause, why: impl Into<String>) -> Self {
        Self { cause, why: why.into() }
    }

    /// The pod does not tolerate the node's taint with this key.
    pub fn tainted(key: &str) -> Self {
        Self::new(Cause::Unschedulable, format!("the node is cordoned or tainted ({key})"))
    }
}
