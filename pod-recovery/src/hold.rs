//! Why a restart that is due has to wait. Unlike a guard, a hold ends when its cause does.

use serde::{Deserialize, Serialize};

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
}
