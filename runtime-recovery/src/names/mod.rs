//! Removes dead sandboxes and containers whose names are in the way.
//!
//! CRI names each after its pod and its attempt, and lets only one have a name. A `duplicate` keeps
//! containerd from starting, and a name that is `reserved` keeps a pod from starting.

pub mod duplicate;
pub mod reserved;
