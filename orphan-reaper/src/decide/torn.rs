//! What to do with a torn file of the kubelet's.

use std::path::Path;
use std::time::Duration;

use super::unsettled;
use crate::disk::Stamp;
use crate::look::Kind;
use crate::look::runtime::Activity;
use crate::look::state::{File, Torn};
use crate::verdict::{Change, Plan, Problem, Step, Verdict};

pub fn judge(torn: &Torn, activity: &Activity, age: Duration) -> Verdict {
    let harm = match torn.kind {
        Kind::VolumeRecord => "keeps its volume from being cleaned up",
        Kind::DeviceCheckpoint => "makes the kubelet forget which pods hold which devices",
        _ => "keeps the kubelet from starting",
    };
    let why = format!("a torn {} {harm}", torn.kind.name());
    if let Some(left) = unsettled(activity, age) {
        return Verdict::Wait(left, why);
    }
    match activity {
        _ if torn.kind == Kind::DeviceCheckpoint => Verdict::Report(Problem::new(
            why,
            "the kubelet writes a new one when a device plugin registers; then restart the pods \
             that use devices",
        )),
        // A kubelet that starts without its state forgets which CPUs the running containers hold.
        Activity::Busy(what) => Verdict::Report(Problem::new(
            format!("{why}, and stays because {what}"),
            "reboot the node, and it is set aside before the kubelet starts",
        )),
        Activity::Off | Activity::Idle => {
            let step = |file: &File| Step {
                path: file.path.clone(),
                change: match torn.kind {
                    Kind::VolumeRecord if file.blank => Change::Unlink(file.stamp),
                    _ => Change::SetAside { stamp: file.stamp, blank: file.blank },
                },
            };
            // The torn half goes last, so that a crash in between leaves a reason to go on.
            let files = torn.partner.iter().chain([&torn.file]).map(step);
            let steps = files.chain(torn.vacant.as_deref().map(vacate)).collect();
            Verdict::Clear(Plan { base: torn.base.clone(), lock: None, steps, why })
        }
    }
}

/// While the kubelet runs, such a folder is a volume that is being set up or torn down.
pub fn judge_unrecorded(
    pods: &Path,
    volume: &Path,
    activity: &Activity,
    age: Duration,
) -> Option<Verdict> {
    let why = "a CSI volume's empty folder without a record can keep its pod from ending".into();
    let plan = Plan { base: pods.into(), lock: None, steps: vec![vacate(volume)], why };
    clear_unless_busy(plan, activity, age)
}

/// A kubelet that starts on a volume's folder without a record tears it down later, and does not note
/// that. If it has mounted the volume anew by then, for a pod that is being deleted, that pod never ends.
fn vacate(volume: &Path) -> Step {
    Step { path: volume.into(), change: Change::Prune }
}

/// While the kubelet runs, such a file is a checkpoint that is being written.
pub fn judge_temporary(
    root: &Path,
    (path, stamp): (&Path, Stamp),
    activity: &Activity,
    age: Duration,
) -> Option<Verdict> {
    let why = "the kubelet never finished this temporary file, and never removes it".into();
    let step = Step { path: path.into(), change: Change::Unlink(stamp) };
    clear_unless_busy(Plan { base: root.into(), lock: None, steps: vec![step], why }, activity, age)
}

fn clear_unless_busy(plan: Plan, activity: &Activity, age: Duration) -> Option<Verdict> {
    match (activity, unsettled(activity, age)) {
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
        let file = File { path: "state".into(), stamp: Stamp::example(), blank: false };
        let (kind, base) = (Kind::KubeletState, "root".into());
        let torn = Torn { kind, base, file, partner: None, vacant: None };
        let judge = |activity, seconds| judge(&torn, &activity, Duration::from_secs(seconds));
        assert!(matches!(judge(Activity::Idle, 1), Verdict::Wait(..)));
        assert!(matches!(judge(Activity::Idle, 2), Verdict::Clear(_)));
        assert!(matches!(judge(Activity::Busy("pods run".into()), 3600), Verdict::Report(_)));
    }
}
