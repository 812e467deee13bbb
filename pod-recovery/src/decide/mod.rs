//! The decisions. They read pods, rules and the ledger, and return verdicts and what to record.
//!
//! Nothing here changes the ledger, or uses the disk, the network or a real clock. Each step first
//! calls [`track::track`] and records its result, and then calls [`plan::plan`].

pub mod boot_pass;
pub mod clock;
pub mod decision;
pub mod deletions;
mod gates;
pub mod guards;
pub mod owners;
pub mod plan;
mod replacements;
pub mod restarts;
mod rule;
pub mod track;
