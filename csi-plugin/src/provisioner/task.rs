//! One piece of the provisioner's work.

use std::fmt;

use k8s_openapi::api::core::v1::ObjectReference;

use super::binding::{Binding, Context};
use super::capacity::Published;
use crate::pool::{Claim, VolumeId};
use crate::volume::create::Order;

#[derive(Debug)]
pub enum Task {
    Provision {
        claim: ObjectReference,
        order: Box<Order>,
        policy: String,
    },
    /// Says why the claim will wait until a person changes something.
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
    /// Compares the PV with its volume's record, and records what is new.
    Adopt(Binding),
    /// Deletes a released PV and its data.
    Reclaim(Binding),
    /// Says why a PV is not deleted. It counts as a failure for as long as it is called for.
    Keep(Binding, String),
    /// Lets a PV that is being deleted go, and keeps its data.
    Unpin(Binding),
    /// Finds out whether a provisional volume is wanted.
    Settle(VolumeId, Claim),
    Advertise {
        class: String,
        class_uid: String,
        bytes: u64,
        published: Published,
    },
    /// Deletes the capacity of this name, whose class has gone.
    Withdraw(String),
}

/// What a task is to achieve. A new goal for the same subject does not wait out the old one's pause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Goal {
    Named(&'static str),
    Size(u64),
    Capacity(u64),
    Message(String),
    /// Of a PV.
    Version(Option<String>, Context),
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
            | Self::Refuse { object, .. } => object.uid.clone().unwrap_or_default(),
            Self::Adopt(pv) | Self::Reclaim(pv) | Self::Keep(pv, _) | Self::Unpin(pv) => {
                pv.uid().into()
            }
            Self::Settle(_, claim) => claim.uid.clone(),
            Self::Advertise { class_uid, .. } => format!("capacity {class_uid}"),
            Self::Withdraw(name) => format!("capacity {name}"),
        }
    }

    pub fn goal(&self) -> Goal {
        match self {
            Self::Provision { .. } => Goal::Named("provision"),
            Self::Reclaim(_) => Goal::Named("reclaim"),
            Self::Adopt(binding) => {
                Goal::Version(binding.pv.resource_version.clone(), binding.context)
            }
            Self::Unpin(_) => Goal::Named("unpin"),
            Self::Settle(..) => Goal::Named("settle"),
            Self::Refuse { why, .. } | Self::Keep(_, why) => Goal::Message(why.clone()),
            Self::Grow { size, .. } => Goal::Size(*size),
            Self::Advertise { published: Published::Missing, .. } => Goal::Named("publish"),
            Self::Advertise { bytes, .. } => Goal::Capacity(*bytes),
            Self::Withdraw(_) => Goal::Named("withdraw"),
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Provision { claim, .. } => write!(f, "provision {}", name_of(claim)),
            Self::Refuse { object, .. } => write!(f, "write an event on {}", name_of(object)),
            Self::Grow { claim, .. } => write!(f, "grow {}", name_of(claim)),
            Self::Reclaim(pv) | Self::Keep(pv, _) | Self::Unpin(pv) => {
                write!(f, "delete the PV {}", pv.name())
            }
            Self::Adopt(pv) => write!(f, "record the PV {}", pv.name()),
            Self::Withdraw(name) => write!(f, "delete the CSIStorageCapacity {name}"),
            Self::Settle(id, _) => write!(f, "tell whether {id} is wanted"),
            Self::Advertise { class, .. } => write!(f, "state the capacity for class {class}"),
        }
    }
}

pub fn name_of(object: &ObjectReference) -> String {
    object.namespace.iter().chain(&object.name).cloned().collect::<Vec<_>>().join("/")
}
