//! The history of the node's boots, and the annotation `relight.dev/last-boot` that shows the latest.

pub mod history;
pub mod recorder;
