//! Where the container runtime's socket is.

use std::path::PathBuf;

use crate::flags;

const USUAL: [&str; 2] = ["/run/containerd/containerd.sock", "/run/crio/crio.sock"];

#[derive(Clone, Debug, clap::Args)]
pub struct RuntimeEndpoint {
    /// The container runtime's socket [default: containerd's or CRI-O's, whichever is served]
    #[arg(long, global = true, value_name = "PATH", value_parser = flags::socket_path())]
    runtime_endpoint: Option<PathBuf>,
}

impl RuntimeEndpoint {
    /// The sockets at which the runtime may be, the likeliest first.
    pub fn candidates(&self) -> Vec<PathBuf> {
        self.runtime_endpoint
            .clone()
            .map_or_else(|| USUAL.map(PathBuf::from).into(), |path| vec![path])
    }
}
