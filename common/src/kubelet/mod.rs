//! The kubelet's folders and sockets, whether it runs, and how plugins register with it.

pub mod plugin_info;
pub mod plugin_registry;
pub mod registration;
pub(crate) mod root_check;

use std::io;
use std::path::{Path, PathBuf};

use crate::grpc::socket;
use crate::settings::flags;

#[derive(Clone, Debug, clap::Args)]
pub struct Kubelet {
    /// The kubelet's --root-dir
    #[arg(long, global = true, value_name = "PATH", default_value = "/var/lib/kubelet")]
    #[arg(value_parser = flags::absolute_path())]
    kubelet_root: PathBuf,
}

impl Kubelet {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { kubelet_root: root.into() }
    }

    pub fn root(&self) -> &Path {
        &self.kubelet_root
    }

    pub fn pods(&self) -> PathBuf {
        self.root().join("pods")
    }

    /// The folder that the kubelet watches for registration sockets.
    pub fn plugins_registry(&self) -> PathBuf {
        self.root().join("plugins_registry")
    }

    /// The folder that is a plugin's own, by convention.
    pub fn plugin_folder(&self, plugin: &str) -> PathBuf {
        self.root().join("plugins").join(plugin)
    }

    /// The path of the registration socket of one of Relight's plugins.
    ///
    /// The `@` is essential. The kubelet sends the percent-encoded path as `:authority`, where the
    /// `http` crate accepts a `%` only in user info, which is all that stands before an `@`.
    pub fn registration_socket(&self, plugin: &str) -> PathBuf {
        self.plugins_registry().join(format!("{}{REGISTRATION_SUFFIX}", plugin.replace('/', "-")))
    }

    pub fn pod_resources_socket(&self) -> PathBuf {
        self.root().join("pod-resources/kubelet.sock")
    }

    /// Fails for a user who would see only a part of the root, and could repair none of it.
    pub fn check_access(&self) -> io::Result<()> {
        match rustix::fs::access(self.root(), rustix::fs::Access::WRITE_OK) {
            Err(rustix::io::Errno::ACCESS) => {
                let message = format!("this user may not change {}", self.root().display());
                Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
            }
            _ => Ok(()),
        }
    }

    /// Whether a kubelet serves this root. One that is still reading its state does not yet.
    pub fn is_running(&self) -> io::Result<bool> {
        // The device plugins' socket comes up first. It is always under the default root, so with
        // another root only the second test can succeed.
        Ok(socket::is_served(&self.root().join("device-plugins/kubelet.sock"))?
            || socket::is_served(&self.pod_resources_socket())?)
    }
}

const REGISTRATION_SUFFIX: &str = "@reg.sock";

/// Whether `path` is named as [`Kubelet::registration_socket`] names them.
pub fn is_our_registration_socket(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(REGISTRATION_SUFFIX.as_bytes())
}
