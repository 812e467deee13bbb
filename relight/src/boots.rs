//! `relight boots`: pod-recovery's history of boots, joined with every daemon's history of repairs.

use std::collections::BTreeMap;

use common::problem::Severity;
use common::report::history::{BootCounts, Repair};
use common::report::{Report, Row};
use common::text;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::daemon::{self, POD_RECOVERY};
use crate::host::{Host, in_parallel};

/// An item of `pod-recovery boots`, with the repairs added. Null means unknown.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Boot {
    boot_id: String,
    booted_at: Option<Timestamp>,
    previous_shutdown: Shutdown,
    seconds_to_ready: Option<serde_json::Number>,
    /// How many repairs of each code all the daemons made.
    #[serde(skip_deserializing)]
    repairs: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Shutdown {
    Clean,
    Unclean,
    #[default]
    #[serde(other)]
    Unknown,
}

/// What `pod-recovery boots -o json` prints.
#[derive(Deserialize)]
struct BootHistory {
    items: Vec<Boot>,
}

/// What `NAME repairs -o json` prints.
#[derive(Deserialize)]
struct RepairHistory {
    items: Vec<Repair>,
    boots: Vec<BootCounts>,
}

impl Row for Boot {
    const HEADER: &[&str] = &["BOOTED", "BOOT-ID", "FOLLOWED", "READY-AFTER", "REPAIRED"];

    fn cells(&self) -> Vec<String> {
        let after = match self.previous_shutdown {
            Shutdown::Clean => "clean shutdown",
            Shutdown::Unclean => "power cut or crash",
            Shutdown::Unknown => "unknown",
        };
        let repairs = self.repairs.iter().map(|(code, count)| format!("{count} {code}"));
        let repairs = repairs.collect::<Vec<_>>().join(", ");
        vec![
            self.booted_at.map_or("unknown".into(), |time| format!("{time:.0}")),
            self.boot_id.chars().take(8).collect(),
            after.into(),
            self.seconds_to_ready.as_ref().map_or("-".into(), |seconds| format!("{seconds}s")),
            if repairs.is_empty() { "nothing".into() } else { repairs },
        ]
    }
}

pub fn report(host: &Host) -> anyhow::Result<Report<Boot>> {
    let installed = daemon::installed(host);
    let (mut boots, mut failures) = (Vec::new(), Vec::new());
    if installed.contains(&POD_RECOVERY) {
        match daemon::query::<BootHistory>(host, POD_RECOVERY, "boots") {
            Ok(history) => boots = history.items,
            Err(failure) => failures.push(failure.problem(POD_RECOVERY, "boots may be missing")),
        }
    }
    let has_history = !boots.is_empty();
    let current = current_boot(host)?;
    let current_id = current.boot_id.clone();
    merge(&mut boots, vec![current]);

    let histories = in_parallel(&installed, |name| daemon::query(host, name, "repairs"));
    for (name, history) in installed.iter().zip(histories) {
        match history {
            Ok(history) => merge(&mut boots, boots_with_repairs(history)),
            Err(failure) => failures.push(failure.problem(name, "its repairs are missing")),
        }
    }
    // This boot is the newest, whatever its clock says.
    boots.sort_by_key(|boot| boot.boot_id == current_id);

    failures.dedup();
    // Whether the node needs a person is for `status` to say.
    failures.iter_mut().for_each(|problem| problem.severity = Severity::Warning);
    Ok(Report { summary: summary(&boots, has_history), items: boots, problems: failures })
}

fn current_boot(host: &Host) -> anyhow::Result<Boot> {
    let statistics = fs_err::read_to_string(host.path("/proc/stat"))?;
    let seconds = statistics.lines().find_map(|line| line.strip_prefix("btime ")?.parse().ok());
    Ok(Boot {
        boot_id: host.read_line("/proc/sys/kernel/random/boot_id")?,
        booted_at: seconds.and_then(|seconds| Timestamp::from_second(seconds).ok()),
        ..Boot::default()
    })
}

fn boots_with_repairs(RepairHistory { items, boots }: RepairHistory) -> Vec<Boot> {
    // A boot's last repair is the likeliest to have been made with the clock set right.
    let booted_at = |boot_id: &str| {
        let repair = items.iter().rfind(|repair| repair.boot_id == boot_id)?;
        let uptime = SignedDuration::from_secs(repair.uptime_seconds.try_into().ok()?);
        repair.time.parse::<Timestamp>().ok()?.checked_sub(uptime).ok()
    };
    let boot = |BootCounts { boot_id, counts }| Boot {
        booted_at: booted_at(&boot_id),
        boot_id,
        repairs: counts,
        ..Boot::default()
    };
    boots.into_iter().map(boot).collect()
}

/// Adds `more` to `boots`. Both have the oldest first.
///
/// A clock can be far off after a power cut, so times only decide where the two lists leave the order open.
fn merge(boots: &mut Vec<Boot>, more: Vec<Boot>) {
    let position = |boots: &[Boot], id: &str| boots.iter().position(|boot| boot.boot_id == id);
    let ids: Vec<_> = more.iter().map(|boot| boot.boot_id.clone()).collect();
    let mut earliest = 0;
    for (index, boot) in more.into_iter().enumerate() {
        let known = boots.iter_mut().enumerate().find(|(_, it)| it.boot_id == boot.boot_id);
        if let Some((at, known)) = known {
            for (code, count) in boot.repairs {
                let total = known.repairs.entry(code).or_default();
                *total = total.saturating_add(count);
            }
            earliest = at + 1;
            continue;
        }
        let latest = ids.iter().skip(index).find_map(|id| position(boots, id));
        let latest = latest.unwrap_or(boots.len());
        let is_later = |at: &usize| boots.get(*at).is_some_and(|it| it.booted_at > boot.booted_at);
        let at = (earliest..latest).find(is_later).unwrap_or(latest);
        boots.insert(at, boot);
        earliest = at + 1;
    }
}

fn summary(boots: &[Boot], has_history: bool) -> String {
    if !has_history {
        return "Only this boot and those with repairs are known. pod-recovery, once it runs, \
                records every boot and whether it followed a power cut."
            .into();
    }
    let cuts = boots.iter().filter(|boot| boot.previous_shutdown == Shutdown::Unclean).count();
    format!("{} on record, {cuts} after a power cut or a crash.", text::count(boots.len(), "boot"))
}

#[cfg(test)]
mod tests {
    use common::problem::{CommonCode, Problem};
    use serde_json::json;

    use super::*;
    use crate::testing::{FakeNode, codes};

    /// Gives the daemon one repair in each of these boots, ten seconds into it.
    fn repairs(node: &FakeNode, daemon: &str, boots: &[(&str, &str)]) {
        let items = boots.iter().map(|(boot_id, day)| Repair {
            number: 1,
            boot_id: boot_id.to_string(),
            time: format!("{day}T06:00:10.250Z"),
            uptime_seconds: 10,
            problem: Problem::repaired(CommonCode::DeadSocket, "a", "Removed."),
        });
        let counts =
            boots.iter().map(|(id, _)| json!({"boot_id": id, "counts": {"DeadSocket": 1}}));
        let history = json!({"items": Vec::from_iter(items), "boots": Vec::from_iter(counts)});
        node.answers(daemon, "repairs", &history);
    }

    fn lines(report: &Report<Boot>) -> Vec<String> {
        report.items.iter().map(|boot| boot.cells().join("|")).collect()
    }

    #[test]
    fn each_boot_has_its_shutdown_its_time_to_ready_and_the_repairs_of_all_daemons() {
        let node = FakeNode::with_daemons();
        let items = json!([
            {"boot_id": "first", "booted_at": "2026-03-01T06:00:00Z", "previous_shutdown": "clean", "seconds_to_ready": null},
            {"boot_id": "current", "booted_at": "2026-03-09T06:00:00Z", "previous_shutdown": "unclean", "seconds_to_ready": 41},
        ]);
        node.answers(POD_RECOVERY, "boots", &json!({ "items": items }));
        repairs(&node, "csi-plugin", &[("current", "2026-03-09")]);
        repairs(&node, "plugin-watcher", &[("short", "2026-03-05"), ("current", "2026-03-09")]);

        let report = report(&node.host).unwrap();
        assert_eq!(
            lines(&report),
            [
                "2026-03-01T06:00:00Z|first|clean shutdown|-|nothing",
                "2026-03-05T06:00:00Z|short|unknown|-|1 DeadSocket",
                "2026-03-09T06:00:00Z|current|power cut or crash|41s|2 DeadSocket",
            ]
        );
        assert_eq!(report.summary, "3 boots on record, 1 after a power cut or a crash.");
    }

    #[test]
    fn without_pod_recovery_the_repairs_give_the_boots_in_order_despite_a_wrong_clock() {
        let node = FakeNode::with_daemons();
        fs_err::remove_file(node.host.find_program(POD_RECOVERY).unwrap()).unwrap();
        repairs(&node, "orphan-reaper", &[("a", "2026-03-02"), ("b", "1970-01-02")]);
        repairs(
            &node,
            "csi-plugin",
            &[("old", "2026-03-01"), ("b", "1970-01-02"), ("c", "2099-01-01")],
        );

        let report = report(&node.host).unwrap();
        let ids: Vec<_> = report.items.iter().map(|boot| boot.boot_id.as_str()).collect();
        assert_eq!(ids, ["old", "a", "b", "c", "current"]);
        assert_eq!(lines(&report)[4], "2026-03-09T06:00:00Z|current|unknown|-|nothing");
        assert_eq!(report.problems, []);
    }

    #[test]
    fn a_daemon_that_is_too_old_is_a_warning_and_the_rest_is_shown() {
        let node = FakeNode::with_daemons();
        node.program("csi-plugin", "echo \"error: unrecognized subcommand '$1'\" >&2; exit 2");
        repairs(&node, "orphan-reaper", &[("current", "2026-03-09")]);
        let report = report(&node.host).unwrap();
        assert_eq!(codes(&report.problems), ["CommandFailed"]);
        assert!(!report.problems[0].needs_attention());
        assert!(lines(&report)[0].ends_with("1 DeadSocket"));
    }
}
