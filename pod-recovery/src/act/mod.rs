//! The only changes that pod-recovery makes to a pod: deleting it, and removing its sandbox.

mod api;
mod attempt;
mod executor;
mod pre_stop;
mod removals;
mod sandbox;

pub use self::executor::Executor;
pub use self::removals::Removals;
