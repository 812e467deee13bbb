//! `relight setup`: from installed packages to a protected node, and back again.
//!
//! Each step looks at the node before it changes anything, and nothing records which steps are done.
//! So `setup` can be repeated, and a run that a power cut interrupted is finished by the next.

mod apply;
mod distribution;
mod node_object;
mod settings_file;
mod steps;
mod undo;
mod volumes;

pub use self::apply::apply;
pub use self::undo::undo;

#[cfg(test)]
mod tests;
