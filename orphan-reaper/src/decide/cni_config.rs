//! Decides what to do with a torn network configuration.
//!
//! Restoring the file comes before uncovering the next one, which may put pods on another network.

use std::path::Path;
use std::time::Duration;

use common::problem::Problem;

use super::remaining;
use crate::code::Code;
use crate::disk::FileInfo;
use crate::look::cni_config::ConfigFolder;
use crate::saved_config::SavedConfig;
use crate::verdict::{Change, Plan, Step, Verdict};

/// A folder whose first file is torn, on a node whose runtime says that it has no network.
#[derive(Debug)]
pub struct Outage<'a> {
    pub folder: &'a Path,
    pub found: &'a ConfigFolder,
    pub saved: Option<&'a SavedConfig>,
    /// How long the network plugin's pod gets to write a file again of which there is no copy.
    pub grace: Duration,
    /// How long that pod has been able to start. It is `None` without the kubelet or the API server.
    pub waited: Option<Duration>,
}

impl Outage<'_> {
    /// `file` is one of the torn files, and `opened_by` is a process that has it open.
    pub fn judge(&self, file: &FileInfo, opened_by: Option<u32>) -> Verdict {
        let report = |obstacle: &str, remedy| {
            let path = self.folder.join(&file.path).display().to_string();
            let message = format!(
                "The network configuration {path} is torn, so no pod gets a network. {obstacle}"
            );
            Verdict::Report(Problem::error(Code::TornCniConfig, path, message, remedy))
        };
        let replace = |content, why: String| {
            let change = Change::Replace { stamp: file.stamp, blank: file.blank, content };
            let steps = vec![Step::new(&file.path, change)];
            Verdict::Clear(Plan::new(Code::TornCniConfig, self.folder, steps, why))
        };
        match (self.file_to_use(), opened_by) {
            (Some(usable), _) if usable < file.path.as_path() => {
                Verdict::Keep(format!("it comes after {}, and so is not read", usable.display()))
            }
            (_, Some(process)) => report(
                &format!("It stays because process {process} has it open, and may be writing it."),
                "Let that process finish, or end it.",
            ),
            (Some(usable), None) if usable == file.path => replace(
                self.saved.map(|saved| saved.content.clone()),
                "it was torn, and the runtime had no network".into(),
            ),
            // It may be Multus's or Cilium's. Pods that started without it would lack networks or policies.
            (Some(_), None)
                if let Some(left) = remaining(self.grace, self.waited.unwrap_or_default()) =>
            {
                let why = "its network plugin may yet write it again".into();
                if self.waited.is_some() { Verdict::Wait(left, why) } else { Verdict::Keep(why) }
            }
            (Some(usable), None) => replace(
                None,
                format!("it is torn, and hides {} from the runtime", usable.display()),
            ),
            (None, None) => report(
                "There is no copy of it, and no other file that is likely to be the cluster's.",
                "Restart your network plugin's pod on this node, which writes the file again, or \
                 copy it from another node.",
            ),
        }
    }

    /// The file that the runtime should read: a torn one that has a copy, or else the first good one.
    fn file_to_use(&self) -> Option<&Path> {
        let has_copy = |name: &Path| self.saved.is_some_and(|it| it.path == self.folder.join(name));
        let mut torn = self.found.torn.iter().map(|file| file.path.as_path());
        let good = self.found.good.as_ref().filter(|good| !good.is_stock || has_copy(&good.name));
        torn.find(|name| has_copy(name)).or(good.map(|good| good.name.as_path()))
    }
}
