//! The only changes that pod-recovery makes to a pod: deleting it, and removing its sandbox.

mod api;
pub mod executor;
mod pre_stop;
mod removals;
mod sandbox;
