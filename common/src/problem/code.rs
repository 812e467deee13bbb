//! The stable names of problems, and those that any daemon can have.

use strum::{EnumMessage, IntoStaticStr, VariantArray};

/// A program's list of problems: an enum that derives the three `strum` traits.
///
/// A variant's name is public, so it must not change. Its doc comment says what the problem means and
/// what to do, and becomes its entry in `docs/troubleshooting.md`.
pub trait Code: Copy + Into<&'static str> + VariantArray + EnumMessage {
    fn name(self) -> &'static str {
        self.into()
    }

    /// Each code's name and description.
    fn catalog() -> Vec<(&'static str, &'static str)> {
        let describe = |code: &Self| (code.name(), code.get_documentation().unwrap_or_default());
        Self::VARIANTS.iter().map(describe).collect()
    }
}

impl<T: Copy + Into<&'static str> + VariantArray + EnumMessage> Code for T {}

/// The order is from cause to effect: one of these often explains those below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, IntoStaticStr, VariantArray)]
pub enum CommonCode {
    /// A settings or rules file has a mistake, or a power cut emptied it. The daemon runs on the last
    /// files that worked, and deletes no volume, pod or folder. Correct the line that the message
    /// names. The daemon then restarts by itself.
    InvalidSettings,
    /// The container runtime does not answer, so no pod can start. Start it, or set
    /// `RELIGHT_RUNTIME_ENDPOINT` to its socket.
    RuntimeUnreachable,
    /// No kubelet uses the folder that the daemon watches, so the daemon's work has no effect. Set
    /// `RELIGHT_KUBELET_ROOT` to the kubelet's `--root-dir`.
    WrongKubeletRoot,
    /// The kubelet does not answer, so no pod can start. Start it. If it keeps stopping, its journal
    /// gives the cause.
    KubeletUnreachable,
    /// The API server does not answer. Work that needs it waits, and goes on when it is back. This is
    /// normal in the first minutes of a boot.
    ApiServerUnreachable,
    /// The daemon's kubeconfig, or a certificate that it names, does not exist. Join the node to its
    /// cluster, or set `RELIGHT_KUBECONFIG`. For `csi-plugin`, run `csi-plugin setup`.
    CredentialMissing,
    /// The daemon's kubeconfig, or a certificate that it names, cannot be read. Restore the file. For
    /// `csi-plugin`, run `csi-plugin setup` again.
    CredentialInvalid,
    /// The API server refuses a request. Most often the credential has expired or was revoked, or
    /// `RELIGHT_NODE_NAME` is not this node's name. For `csi-plugin`, run `csi-plugin setup` again.
    ApiRequestRefused,
    /// The cluster has no Node of this name. If the machine has joined, set `RELIGHT_NODE_NAME` to the
    /// name that `kubectl get nodes` shows.
    NodeNotFound,
    /// The Node does not have this machine's boot ID, so no pod is recovered and no pod folder is
    /// removed. This is normal until the kubelet has reached the API server. If it lasts, check the
    /// kubelet, and that `RELIGHT_NODE_NAME` is not another machine's name.
    NodeBootIdMismatch,
    /// The daemon's unit is enabled and does not run. Its journal says why. Start it.
    UnitNotRunning,
    /// The daemon runs, but its unit is not enabled, so it would not start after a power cut. Enable it.
    UnitNotEnabled,
    /// systemd did not say whether the daemon runs. Check that `systemctl` works.
    UnitStateUnknown,
    /// `RELIGHT_DRY_RUN` is set in a settings file, so the daemon repairs and deletes nothing. Remove
    /// the line, and restart the daemon.
    DryRun,
    /// A settings file has changed since the daemon started, so the daemon still runs on the old values.
    /// Restart it.
    RestartNeeded,
    /// A settings or rules file has a line that the daemon ignores. Correct or remove the line.
    IgnoredSetting,
    /// The disk is too full for a daemon to make its socket, so pods cannot use the plugin. Free some
    /// space. The daemon then goes on by itself.
    NoRoomForSocket,
    /// The kubelet refused or dropped one of Relight's plugins, so pods cannot use it. The plugin offers
    /// itself again every 10 s. Fix the cause that the message gives, unless it passes by itself.
    PluginNotRegistered,
    /// The daemon cannot watch a folder, and looks at it every second instead. Raise the inotify limit
    /// that the message names.
    FolderWatchFailed,
    /// The daemon cannot listen on its metrics address, and keeps trying. Free the address, or change
    /// `RELIGHT_METRICS_ADDRESS`.
    MetricsUnavailable,
    /// The API server does not let the daemon write its condition or events on the Node, so `kubectl`
    /// does not show its problems. For `csi-plugin`, run `csi-plugin setup` again.
    NodeReportRefused,
    /// Repaired: a socket file outlived its process, as all do in a power cut, and was removed.
    DeadSocket,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_catalog_has_each_name_with_its_doc_comment() {
        let catalog = CommonCode::catalog();
        let (_, text) = catalog.iter().find(|(name, _)| *name == "UnitNotRunning").unwrap();
        assert!(text.starts_with("The daemon's unit is enabled"), "{text}");
    }
}
