//! Operations on one volume. Each can be repeated, and finishes what a crash interrupted.
//!
//! They block, and expect the volume to be locked: see [`crate::driver`].

pub mod create;
pub mod delete;
mod ext4_check;
mod ext4_superblock;
mod filesystem;
pub mod group;
pub mod grow;
pub mod health;
mod image;
pub mod kubelet_record;
pub mod mount_flags;
pub mod mounts;
mod program;
pub mod publish;
mod quota;
pub mod request;
mod xfs_check;
