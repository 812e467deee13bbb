//! Decides what to do with the kubelet's torn and unfinished files.

use std::path::Path;
use std::time::Duration;

use common::problem::Problem;

use super::settle_time_left;
use crate::code::Code;
use crate::disk::FileStamp;
use crate::look::Kind;
use crate::look::runtime::Activity;
use crate::look::state::{FileInfo, TornFile};
use crate::verdict::{Change, Plan, Step, Verdict};

pub fn judge(torn: &TornFile, activity: &Activity, age: Duration) -> Verdict {
    let harm = match torn.kind {
        Kind::VolumeRecord => "keeps its volume from being cleaned up",
        Kind::DeviceCheckpoint => "makes the kubelet forget which pods hold which devices",
        _ => "keeps the kubelet from starting",
    };
    let (code, name, path) = (torn.kind.torn_code(), torn.kind.name(), torn.path());
    let why = format!("a torn {name} {harm}");
    if let Some(left) = settle_time_left(activity, age) {
        return Verdict::Wait(left, why);
    }
    let message = format!("The {name} {} is torn, which {harm}.", path.display());
    match activity {
        _ if torn.kind == Kind::DeviceCheckpoint => Verdict::Report(Problem::error(
            code,
            path.display(),
            message,
            "The kubelet writes a new one when a device plugin registers. Then restart the pods \
             that use devices.",
        )),
        // A kubelet that starts without its state forgets which CPUs the running containers hold.
        Activity::Busy(what) => {
            let message = format!("{message} It stays because {what}.");
            let remedy = "Reboot the node, and it is cleared before the kubelet starts.";
            let problem = Problem::error(code, path.display(), message, remedy);
            Verdict::Report(problem.with_command("systemctl reboot"))
        }
        Activity::Off | Activity::Idle => {
            let step = |file: &FileInfo| Step {
                path: file.path.clone(),
                change: match torn.kind {
                    Kind::VolumeRecord if file.blank => Change::Unlink(file.stamp),
                    _ => Change::QuarantineFile { stamp: file.stamp, blank: file.blank },
                },
            };
            // The torn file goes last, so that after a crash in between the next pass still finds it.
            let files = torn.partner.iter().chain([&torn.file]).map(step);
            let steps =
                files.chain(torn.empty_volume.as_deref().map(remove_volume_folder)).collect();
            Verdict::Clear(Plan::new(code, &torn.base, steps, why))
        }
    }
}

/// Judges a CSI volume's empty folder that has no record. Under a running kubelet it is left alone,
/// because it may be a volume that is being set up or torn down.
pub fn judge_unrecorded(
    pods: &Path,
    volume: &Path,
    activity: &Activity,
    age: Duration,
) -> Option<Verdict> {
    let why = "a CSI volume's empty folder without a record can keep its pod from ending";
    let plan = Plan::new(Code::TornVolumeRecord, pods, vec![remove_volume_folder(volume)], why);
    clear_unless_busy(plan, activity, age)
}

/// A kubelet that finds a volume's folder without a record at its start cleans it up later, without
/// updating its own state. If it has mounted the volume again by then, a deleted pod never terminates.
fn remove_volume_folder(volume: &Path) -> Step {
    Step { path: volume.into(), change: Change::RemoveEmptyTree }
}

/// Judges a temporary file. Under a running kubelet it is left alone, as it may still be being written.
pub fn judge_temporary(
    root: &Path,
    path: &Path,
    stamp: FileStamp,
    activity: &Activity,
    age: Duration,
) -> Option<Verdict> {
    let why = "the kubelet never finished this temporary file, and never removes it";
    let step = Step { path: path.into(), change: Change::Unlink(stamp) };
    clear_unless_busy(Plan::new(Code::UnfinishedCheckpoint, root, vec![step], why), activity, age)
}

fn clear_unless_busy(plan: Plan, activity: &Activity, age: Duration) -> Option<Verdict> {
    match (activity, settle_time_left(activity, age)) {
        (Activity::Busy(_), _) => None,
        (_, Some(left)) => Some(Verdict::Wait(left, plan.why)),
        (Activity::Off | Activity::Idle, None) => Some(Verdict::Clear(plan)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_without_a_record_goes_at_once_at_boot_and_later_beside_an_idle_runtime() {
        let judge = |activity, seconds| {
            let (pods, volume) = (Path::new("pods"), Path::new("pods/volume"));
            judge_unrecorded(pods, volume, &activity, Duration::from_secs(seconds))
        };
        assert!(matches!(judge(Activity::Off, 0), Some(Verdict::Clear(_))));
        let young = judge(Activity::Idle, 1);
        assert!(matches!(young, Some(Verdict::Wait(left, _)) if left == Duration::from_secs(1)));
        assert!(matches!(judge(Activity::Idle, 2), Some(Verdict::Clear(_))));
        assert!(judge(Activity::Busy("pods run".into()), 3600).is_none());
    }

    #[test]
    fn a_torn_file_stays_while_it_may_be_written_or_pods_run() {
        let file = FileInfo { path: "state".into(), stamp: FileStamp::example(), blank: false };
        let (kind, base) = (Kind::KubeletState, "root".into());
        let torn = TornFile { kind, base, file, partner: None, empty_volume: None };
        let judge = |activity, seconds| judge(&torn, &activity, Duration::from_secs(seconds));
        assert!(matches!(judge(Activity::Idle, 1), Verdict::Wait(..)));
        assert!(matches!(judge(Activity::Idle, 2), Verdict::Clear(_)));
        assert!(matches!(judge(Activity::Busy("pods run".into()), 3600), Verdict::Report(_)));
    }
}
