//! Asks systemd about a daemon's unit, so that `status` notices a daemon that does not run.

use std::path::Path;
use std::process::Command;

use crate::problem::{CommonCode, Problem};

/// On a node without systemd, or without the unit, it has no process and no problem.
#[derive(Debug, Default)]
pub struct Unit {
    pub main_pid: Option<u32>,
    pub problem: Option<Problem>,
}

impl Unit {
    pub fn ask(program: &str) -> Self {
        if !Path::new("/run/systemd/system").is_dir() {
            return Self::default();
        }
        let mut show = Command::new("systemctl");
        show.args(["show", "--property=ActiveState,SubState,WantedBy,RequiredBy,MainPID", "--"]);
        let why = match show.arg(format!("{program}.service")).output() {
            Ok(output) if output.status.success() => {
                return judge(program, &String::from_utf8_lossy(&output.stdout));
            }
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            Err(error) => format!("cannot run systemctl: {error}"),
        };
        let message = format!("systemd did not say whether {program} runs ({why}).");
        let problem =
            Problem::error(CommonCode::UnitStateUnknown, program, message, "Ask it by hand.")
                .with_command(format!("systemctl status {program}"));
        Self { main_pid: None, problem: Some(problem) }
    }
}

fn judge(program: &str, properties: &str) -> Unit {
    let property = |name: &str| {
        let mut lines = properties.lines();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
    };
    // `UnitFileState` would miss a unit that is wanted by a drop-in of the kubelet's unit.
    let starts_at_boot = !property("WantedBy").is_empty() || !property("RequiredBy").is_empty();
    let problem = match (property("ActiveState"), starts_at_boot) {
        ("active", true) | ("inactive", false) => None,
        ("active", false) => Some(
            Problem::error(
                CommonCode::UnitNotEnabled,
                program,
                format!("{program} runs, but it would not start after a power cut."),
                "Enable its unit.",
            )
            .with_command(format!("systemctl enable {program}")),
        ),
        _ => Some(
            Problem::error(
                CommonCode::UnitNotRunning,
                program,
                format!("{program} is not running (its unit is {}).", property("SubState")),
                format!("Start it. If it stops again, `journalctl -u {program}` says why."),
            )
            .with_command(format!("systemctl start {program}")),
        ),
    };
    Unit { main_pid: property("MainPID").parse().ok().filter(|pid| *pid > 0), problem }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(active: &str, wanted_by: &str) -> Option<Problem> {
        let properties = format!("RequiredBy=\nWantedBy={wanted_by}\nActiveState={active}\n");
        judge("demo", &properties).problem
    }

    #[test]
    fn a_unit_must_run_and_be_enabled_unless_it_is_not_used_at_all() {
        assert_eq!(problem("active", "multi-user.target"), None);
        assert_eq!(problem("inactive", ""), None);
        let command = |active, wanted_by| problem(active, wanted_by).unwrap().command.unwrap();
        for state in ["inactive", "failed", "activating"] {
            assert_eq!(command(state, "multi-user.target"), "systemctl start demo");
        }
        assert_eq!(command("active", ""), "systemctl enable demo");
    }
}
