//! Decides what to do with the kubelet's torn and unfinished files.

use std::ffi::OsString;

use common::disk::durable::parent;
use common::problem::Problem;

use crate::code::Code;
use crate::disk::{FileInfo, FileStamp};
use crate::look::runtime::Activity;
use crate::look::{Damage, Kind, Leftover};
use crate::verdict::{Change, Plan, Step, Verdict};

/// Returns `None` for what may be the unfinished work of a running kubelet.
pub fn judge(leftover: &Leftover, activity: &Activity) -> Option<Verdict> {
    let clear = |code, why| Verdict::Clear(Plan::new(code, &leftover.base, removal(leftover), why));
    Some(match &leftover.damage {
        Damage::Unfinished | Damage::NoRecord if activity.is_busy() => return None,
        Damage::Unfinished => clear(
            Code::UnfinishedCheckpoint,
            "the kubelet never finished this temporary file, and never removes it",
        ),
        Damage::NoRecord => clear(
            Code::TornVolumeRecord,
            "a CSI volume's empty folder without a record can keep its pod from ending",
        ),
        Damage::TornRotated(earlier) => judge_rotated(leftover, earlier.clone()),
        _ => judge_torn(leftover, activity),
    })
}

fn judge_torn(torn: &Leftover, activity: &Activity) -> Verdict {
    let (code, harm) = code_and_harm(torn.kind);
    let (name, path) = (torn.kind.name(), torn.base.join(&torn.path));
    let message = format!("The {name} {} is torn, which {harm}.", path.display());
    if torn.kind == Kind::DeviceCheckpoint {
        let remedy = "The kubelet writes a new one when a device plugin registers. Then restart \
                      the pods that use devices.";
        Verdict::Report(Problem::error(code, path.display(), message, remedy))
    } else if let Activity::Busy(what) = activity {
        // A kubelet that starts without its state forgets which CPUs the running containers hold.
        let message = format!("{message} It stays because {what}.");
        let remedy = "Reboot the node, and it is cleared before the kubelet starts.";
        let problem = Problem::error(code, path.display(), message, remedy);
        Verdict::Report(problem.with_command("systemctl reboot"))
    } else {
        Verdict::Clear(Plan::new(code, &torn.base, removal(torn), format!("a torn {name} {harm}")))
    }
}

fn code_and_harm(kind: Kind) -> (Code, &'static str) {
    let no_start = "keeps the kubelet from starting";
    let no_devices = "makes the kubelet forget which pods hold which devices";
    match kind {
        Kind::VolumeRecord => (Code::TornVolumeRecord, "keeps its volume from being cleaned up"),
        Kind::DeviceCheckpoint => (Code::TornDeviceCheckpoint, no_devices),
        Kind::ServingCertificate => (Code::TornServingCertificate, no_start),
        Kind::ClientCredential => (Code::TornClientCredential, no_start),
        _ => (Code::TornKubeletState, no_start),
    }
}

fn removal(leftover: &Leftover) -> Vec<Step> {
    let file = leftover.file.iter().map(|file| match leftover.kind {
        Kind::KubeletTemporaryFile => Step::new(&file.path, Change::Unlink(file.stamp)),
        Kind::VolumeRecord if file.blank => Step::new(&file.path, Change::Unlink(file.stamp)),
        _ => quarantine(file),
    });
    // A kubelet that finds a volume's folder without a record at its start cleans it up later, without
    // updating its own state. If it has mounted the volume again by then, a deleted pod never terminates.
    let remove_volume = |folder| Step::new(folder, Change::RemoveEmptyTree);
    match &leftover.damage {
        // The torn file goes last, so that after a crash in between the next pass still finds it.
        Damage::TornHalf(other) => other.iter().map(quarantine).chain(file).collect(),
        Damage::TornInEmptyVolume => file.chain([remove_volume(parent(&leftover.path))]).collect(),
        Damage::NoRecord => vec![remove_volume(&leftover.path)],
        _ => file.collect(),
    }
}

/// This is safe beside running pods and a running kubelet, which has its certificate in memory.
fn judge_rotated(torn: &Leftover, earlier: Option<(FileStamp, OsString)>) -> Verdict {
    let (code, harm) = code_and_harm(torn.kind);
    let name = torn.kind.name();
    let clear = |steps| Plan::new(code, &torn.base, steps, format!("a torn {name} {harm}"));
    let report = |obstacle: &str, remedy| {
        let path = torn.base.join(&torn.path).display().to_string();
        let message = format!("The {name} {path} is torn, so the kubelet cannot start. {obstacle}");
        Verdict::Report(Problem::error(code, path, message, remedy))
    };
    match (&torn.file, earlier) {
        (None, _) => report(
            "It is left alone, as it is not a regular file in the kubelet's pki folder.",
            "Put a whole certificate and key there, and restart the kubelet.",
        ),
        (Some(file), Some((stamp, target))) => {
            let relink = Step::new(&torn.path, Change::Relink { stamp, target });
            Verdict::Clear(clear(vec![relink, quarantine(file)]))
        }
        // The kubelet asks for a new one, even if the link now dangles.
        _ if torn.kind == Kind::ServingCertificate => Verdict::Clear(clear(removal(torn))),
        // Removing it would cut the node off for good if its bootstrap token has expired.
        _ => report(
            "It cannot be linked to an earlier one that is still valid.",
            "Put a valid client certificate and key there, or join the node again.",
        ),
    }
}

fn quarantine(file: &FileInfo) -> Step {
    Step::new(&file.path, Change::QuarantineFile { stamp: file.stamp, blank: file.blank })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::decide::settle;

    fn settled(leftover: &Leftover, activity: Activity, seconds: u64) -> Option<Verdict> {
        Some(settle(judge(leftover, &activity)?, &activity, Duration::from_secs(seconds)))
    }

    #[test]
    fn a_folder_without_a_record_goes_at_once_at_boot_and_later_beside_an_idle_runtime() {
        let (kind, damage) = (Kind::VolumeRecord, Damage::NoRecord);
        let folder = Leftover { kind, damage, base: "pods".into(), path: "v".into(), file: None };
        let judge = |activity, seconds| settled(&folder, activity, seconds);
        assert!(matches!(judge(Activity::Off, 0), Some(Verdict::Clear(_))));
        let young = judge(Activity::Idle, 1);
        assert!(matches!(young, Some(Verdict::Wait(left, _)) if left == Duration::from_secs(1)));
        assert!(matches!(judge(Activity::Idle, 2), Some(Verdict::Clear(_))));
        assert!(judge(Activity::Busy("pods run".into()), 3600).is_none());
    }

    #[test]
    fn a_torn_file_stays_while_it_may_be_written_or_pods_run() {
        let file = FileInfo { path: "state".into(), stamp: FileStamp::example(), blank: false };
        let torn = Leftover::new(Kind::KubeletState, Damage::Torn, "root".as_ref(), file);
        let judge = |activity, seconds| settled(&torn, activity, seconds).unwrap();
        assert!(matches!(judge(Activity::Idle, 1), Verdict::Wait(..)));
        assert!(matches!(judge(Activity::Idle, 2), Verdict::Clear(_)));
        assert!(matches!(judge(Activity::Busy("pods run".into()), 3600), Verdict::Report(_)));
    }
}
