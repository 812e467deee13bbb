//! Decides what to do with CPU or memory manager state that the kubelet refuses.

use std::path::Path;
use std::time::Duration;

use common::problem::Problem;

use crate::code::Code;
use crate::look::refusal::RefusedState;
use crate::look::runtime::Activity;
use crate::verdict::{Change, Plan, Step, Verdict};

/// The kubelet reaches its verdict within a second or two of its start.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub fn judge(root: &Path, refused: &RefusedState, activity: &Activity) -> Verdict {
    let RefusedState { file, cause, is_retrying } = refused;
    let why = format!("the kubelet refuses to start with it ({cause})");
    if let Activity::Busy(what) = activity {
        // A kubelet that starts without its state forgets which CPUs the running containers hold.
        let path = root.join(&file.path).display().to_string();
        let message = format!(
            "The kubelet refuses {path} ({cause}), and so cannot start. It stays because {what}."
        );
        let remedy = "Undo the change to the kubelet's settings or the machine. Or reboot the node, \
                      and the file is moved to quarantine.";
        let problem = Problem::error(Code::RefusedKubeletState, path, message, remedy);
        Verdict::Report(problem.with_command("systemctl reboot"))
    } else if *is_retrying {
        Verdict::Wait(RETRY_INTERVAL, format!("{why}, but is trying again"))
    } else {
        let step =
            Step::new(&file.path, Change::QuarantineFile { stamp: file.stamp, blank: false });
        Verdict::Clear(Plan::new(Code::RefusedKubeletState, root, vec![step], why))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::{FileInfo, FileStamp};

    #[test]
    fn the_state_goes_only_if_no_pod_runs_and_the_kubelet_is_not_reading_it_again() {
        let judge = |activity, is_retrying| {
            let file = FileInfo { path: "state".into(), stamp: FileStamp::example(), blank: false };
            judge(
                Path::new("root"),
                &RefusedState { file, cause: "why".into(), is_retrying },
                &activity,
            )
        };
        assert!(matches!(judge(Activity::Idle, false), Verdict::Clear(_)));
        assert!(matches!(judge(Activity::Off, true), Verdict::Wait(..)));
        assert!(matches!(judge(Activity::Busy("pods run".into()), false), Verdict::Report(_)));
    }
}
