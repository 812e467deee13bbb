//! One piece of the provisioner's work.

use std::fmt;

use k8s_openapi::api::core::v1::ObjectReference;

use crate::pool::{Claim, VolumeId};
use crate::volume::create::Order;

#[derive(Debug)]
pub enum Task {
    Provision {
        claim: ObjectReference,
        order: Box<Order>,
        policy: String,
    },
    /// Says why the claim or PV will wait until a person changes something.
    Refuse {
        object: ObjectReference,
        reason: &'static str,
        why: String,
    },
    Grow {
        claim: ObjectReference,
        pv: String,
        id: VolumeId,
        size: u64,
    },
    /// Notes in the pool that this PV is bound, and to whom.
    Adopt {
        id: VolumeId,
        pv_uid: String,
        claim: Claim,
    },
    /// Deletes a released PV and its data.
    Reclaim(ObjectReference),
    /// Lets a PV that is being deleted go, and keeps its data.
    Unpin(ObjectReference),
    /// Finds out whether a provisional volume is wanted.
    Settle(VolumeId, Claim),
    Advertise {
        class: String,
        class_uid: String,
        bytes: u64,
    },
}

/// What a task is to achieve. A new goal for the same subject does not wait out the old one's pause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Goal {
    Named(&'static str),
    Size(u64),
    Capacity(u64),
    Message(String),
}

impl Goal {
    pub fn is_close_to(&self, new: &Self) -> bool {
        match (self, new) {
            // Free space moves with every log line, and is not worth a request each time.
            (Self::Capacity(old), Self::Capacity(new)) => old.abs_diff(*new) <= old / 100,
            _ => self == new,
        }
    }
}

impl Task {
    /// What the task is about. Two tasks about one subject never run together.
    pub fn subject(&self) -> String {
        match self {
            Self::Provision { claim: object, .. }
            | Self::Grow { claim: object, .. }
            | Self::Refuse { object, .. }
            | Self::Reclaim(object)
            | Self::Unpin(object) => object.uid.clone().unwrap_or_default(),
            Self::Adopt { pv_uid, .. } => pv_uid.clone(),
            Self::Settle(_, claim) => claim.uid.clone(),
            Self::Advertise { class_uid, .. } => format!("capacity {class_uid}"),
        }
    }

    pub fn goal(&self) -> Goal {
        match self {
            Self::Provision { .. } => Goal::Named("provision"),
            Self::Reclaim(_) => Goal::Named("reclaim"),
            Self::Adopt { .. } => Goal::Named("adopt"),
            Self::Unpin(_) => Goal::Named("unpin"),
            Self::Settle(..) => Goal::Named("settle"),
            Self::Refuse { why, .. } => Goal::Message(why.clone()),
            Self::Grow { size, .. } => Goal::Size(*size),
            Self::Advertise { bytes, .. } => Goal::Capacity(*bytes),
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Provision { claim, .. } => write!(f, "provision {}", name_of(claim)),
            Self::Refuse { object, .. } => write!(f, "write an event on {}", name_of(object)),
            Self::Grow { claim, .. } => write!(f, "grow {}", name_of(claim)),
            Self::Reclaim(pv) | Self::Unpin(pv) => write!(f, "delete {}", name_of(pv)),
            Self::Adopt { id, .. } => write!(f, "note whose {id} is"),
            Self::Settle(id, _) => write!(f, "tell whether {id} is wanted"),
            Self::Advertise { class, .. } => write!(f, "state the capacity for class {class}"),
        }
    }
}

pub fn name_of(object: &ObjectReference) -> String {
    object.namespace.iter().chain(&object.name).cloned().collect::<Vec<_>>().join("/")
}
