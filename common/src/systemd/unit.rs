//! The state of a daemon's unit, so that `status` notices a daemon that does not run.

use std::path::Path;
use std::process::Command;

use crate::problem::{CommonCode, Problem};

#[derive(Clone, Debug)]
pub struct Unit {
    /// Such as `loaded`, `masked` or `not-found`.
    pub load_state: String,
    active_state: String,
    sub_state: String,
    pub starts_at_boot: bool,
    main_pid: Option<u32>,
}

impl Unit {
    /// The flag with which `systemctl show` prints what [`Self::parse`] reads.
    pub const PROPERTIES: &str =
        "--property=LoadState,ActiveState,SubState,WantedBy,RequiredBy,MainPID";

    pub fn parse(properties: &str) -> Self {
        let property = |name: &str| {
            let mut lines = properties.lines();
            lines.find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
        };
        Self {
            load_state: property("LoadState").into(),
            active_state: property("ActiveState").into(),
            sub_state: property("SubState").into(),
            // `UnitFileState` would miss a unit that is wanted by a drop-in of the kubelet's unit.
            starts_at_boot: !property("WantedBy").is_empty() || !property("RequiredBy").is_empty(),
            main_pid: property("MainPID").parse().ok().filter(|pid| *pid > 0),
        }
    }

    pub fn is_active(&self) -> bool {
        self.active_state == "active"
    }

    /// Whether the operator does without this daemon: it does not run, and no boot would start it.
    pub fn is_off(&self) -> bool {
        self.active_state == "inactive" && (self.load_state == "masked" || !self.starts_at_boot)
    }

    fn problem(&self, program: &str) -> Option<Problem> {
        match (self.active_state.as_str(), self.starts_at_boot) {
            ("active", true) | ("inactive", false) => None,
            ("active", false) => {
                let message = format!("{program} runs, but it would not start after a power cut.");
                let problem = Problem::error(
                    CommonCode::UnitNotEnabled,
                    program,
                    message,
                    "Enable its unit.",
                );
                Some(problem.with_command(format!("systemctl enable {program}")))
            }
            _ => {
                let message = format!("{program} is not running (its unit is {}).", self.sub_state);
                let remedy =
                    format!("Start it. If it stops again, `journalctl -u {program}` says why.");
                let problem = Problem::error(CommonCode::UnitNotRunning, program, message, remedy);
                Some(problem.with_command(format!("systemctl start {program}")))
            }
        }
    }
}

/// The main process of `program`'s unit, and what is wrong with that unit.
///
/// A node without systemd, or without the unit, has neither.
pub(crate) fn check_unit(program: &str) -> (Option<u32>, Option<Problem>) {
    if !Path::new("/run/systemd/system").is_dir() {
        return (None, None);
    }
    let show = ["show", Unit::PROPERTIES, "--", &format!("{program}.service")];
    let why = match Command::new("systemctl").args(show).output() {
        Ok(output) if output.status.success() => {
            let unit = Unit::parse(&String::from_utf8_lossy(&output.stdout));
            return (unit.main_pid, unit.problem(program));
        }
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => format!("cannot run systemctl: {error}"),
    };
    let message = format!("systemd did not say whether {program} runs ({why}).");
    let problem = Problem::error(CommonCode::UnitStateUnknown, program, message, "Ask it by hand.");
    (None, Some(problem.with_command(format!("systemctl status {program}"))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(active: &str, wanted_by: &str) -> Option<Problem> {
        let properties = format!("RequiredBy=\nWantedBy={wanted_by}\nActiveState={active}\n");
        Unit::parse(&properties).problem("demo")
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
