//! The problems that plugin-watcher can report, and the repairs that it can make.

use strum::{EnumMessage, IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, IntoStaticStr, VariantArray)]
pub enum Code {
    /// `plugins_registry` was removed or replaced while the kubelet ran. The kubelet still watches the old
    /// folder, so no plugin can register. Restart the kubelet.
    PluginRegistryReplaced,
    /// A plugin's socket or folder cannot be read, so the plugin is not checked. Check the disk.
    PluginRegistryUnreadable,
    /// The kubelet lacks a plugin that is running, so pods cannot use it. The daemon has the kubelet register
    /// it again, and needs no help.
    RegistrationLost,
    /// The kubelet has refused one of Relight's own plugins, which keeps trying. Fix the cause that the
    /// message gives.
    RegistrationRefused,
    /// The kubelet still lacks a plugin after three repairs, so the daemon has stopped trying. Fix what the
    /// plugin's or the kubelet's log shows, and restart the plugin.
    RegistrationRetriesExhausted,
    /// No process has a plugin's socket open. The daemon removes such a socket, but not a link to one. Restart
    /// the plugin if it is needed.
    PluginSocketDead,
    /// A plugin does not answer, or nothing serves the endpoint that it names. Read its log, and restart it.
    PluginNotAnswering,
    /// No kubelet accepts this plugin's type, name or version, or the socket is not a plugin's. Upgrade the
    /// plugin, or correct its settings.
    PluginInvalid,
    /// Two plugins have the same name, and the kubelet uses only one. Stop the other.
    PluginDuplicate,
    /// A plugin waits in `plugins/`, where no kubelet has looked since 1.16. Point its registrar at
    /// `plugins_registry`.
    PluginInDeprecatedFolder,
    /// The daemon was stopped in the middle of a repair, and left a socket under a hidden name. Its next pass
    /// renames the socket back.
    SocketLeftRenamed,
    /// The daemon cannot remove or rename a plugin's socket. Fix the cause that the message gives.
    SocketRepairFailed,
    /// The daemon cannot write its count of repairs, so it may repeat some after a restart. Check that
    /// `RELIGHT_RUN_DIR` can be written.
    RepairCountNotSaved,
}
