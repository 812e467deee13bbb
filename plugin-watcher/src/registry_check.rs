//! Notices when `plugins_registry` is replaced under a running kubelet.
//!
//! The kubelet's inotify watch stays on the old folder, so it sees no socket in the new one.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use common::kubelet::plugin_registry::SocketId;
use common::problem::Problem;

use crate::code::Code;

/// The device, the inode and the birth time. A new folder often gets the inode of the one just removed.
type FolderId = (u64, u64, Option<SystemTime>);

#[derive(Debug, Default)]
pub struct RegistryCheck {
    /// The running kubelet, and the folder that was there when that kubelet was first seen.
    watched: Option<(SocketId, FolderId)>,
}

impl RegistryCheck {
    /// `kubelet` is `None` if none runs.
    pub fn check(&mut self, registry: &Path, kubelet: Option<SocketId>) -> Option<Problem> {
        let folder = registry.metadata().ok().map(|it| (it.dev(), it.ino(), it.created().ok()));
        let same_kubelet = self.watched.filter(|(first_seen, _)| Some(*first_seen) == kubelet);
        self.watched = same_kubelet.or(kubelet.zip(folder));
        let (_, watched) = self.watched?;
        (folder != Some(watched)).then(|| {
            let registry = registry.display();
            let message = format!(
                "{registry} was removed or replaced while the kubelet ran, so no plugin can register."
            );
            Problem::error(Code::PluginRegistryReplaced, registry, message, "Restart the kubelet.")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replaced_folder_is_a_problem_until_the_kubelet_restarts() {
        let root = tempfile::tempdir().unwrap();
        let registry = root.path().join("plugins_registry");
        let [first, second] = [SocketId::default(), root.path().metadata().unwrap().into()];
        let mut check = RegistryCheck::default();
        let mut is_problem = |kubelet| check.check(&registry, kubelet).is_some();
        assert!(!is_problem(Some(first)), "the kubelet has not made the folder yet");
        fs_err::create_dir(&registry).unwrap();
        assert!(!is_problem(Some(first)));
        fs_err::write(registry.join("a change"), "").unwrap();
        assert!(!is_problem(Some(first)));

        fs_err::rename(&registry, root.path().join("old")).unwrap();
        assert!(is_problem(Some(first)));
        fs_err::create_dir(&registry).unwrap();
        assert!(is_problem(Some(first)));
        assert!(!is_problem(Some(second)) && !is_problem(None));
    }
}
