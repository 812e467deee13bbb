//! What pod-recovery tells the operator: a row for each pod, the problems, and events on the pods.

pub mod events;
pub mod problems;
pub mod rows;
