//! What two or more of Relight's daemons share, one module a subject.

#[cfg(feature = "api")]
pub mod api;
pub mod backoff;
pub mod boot;
pub mod durable;
pub mod expected_mounts;
pub mod flags;
pub mod folder_watch;
pub mod grpc;
pub mod interface;
pub mod kubelet;
mod kubelet_root;
pub mod lock;
pub mod logging;
pub mod metrics;
pub mod mountinfo;
pub mod pace;
pub mod plugin_info;
pub mod program;
pub mod registration;
pub mod report;
pub mod runtime;
pub mod safe_mode;
pub mod service;
pub mod settings;
pub mod small_file;
pub mod socket;
pub mod stored;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod text;
pub mod tree;
mod unit_state;
