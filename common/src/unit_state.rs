//! What systemd says of this program's own unit.

use std::path::Path;
use std::process::Command;

use crate::safe_mode;

/// What is wrong with the unit of `program`. Without systemd or the unit, it is run in another way.
pub(crate) fn problem(program: &str) -> Option<String> {
    if !Path::new("/run/systemd/system").is_dir() {
        return None;
    }
    let mut show = Command::new("systemctl");
    show.args(["show", "--property=ActiveState,SubState,WantedBy,RequiredBy,StatusText", "--"]);
    match show.arg(format!("{program}.service")).output() {
        Ok(output) if output.status.success() => {
            judge(program, &String::from_utf8_lossy(&output.stdout))
        }
        Ok(output) => Some(format!(
            "cannot ask systemd whether {program} runs: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )),
        Err(error) => Some(format!("cannot run systemctl to ask whether {program} runs: {error}")),
    }
}

fn judge(program: &str, properties: &str) -> Option<String> {
    let property = |name: &str| {
        let mut lines = properties.lines();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
    };
    // Not `UnitFileState`: a drop-in of the kubelet's may want the unit, too.
    let starts_at_boot = !property("WantedBy").is_empty() || !property("RequiredBy").is_empty();
    let status = property("StatusText");
    match (property("ActiveState"), starts_at_boot) {
        ("active", _) if status.starts_with(safe_mode::HEADLINE) => Some(status.into()),
        ("active", true) | ("inactive", false) => None,
        ("active", false) => Some(format!(
            "{program} runs, and would not start after a power cut; run `systemctl enable {program}`"
        )),
        _ => Some(format!(
            "{program} is not running (its unit is {}); \
             see `journalctl -u {program}`, and run `systemctl start {program}`",
            property("SubState")
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(active: &str, wanted_by: &str, status: &str) -> String {
        let properties = format!(
            "StatusText={status}\nRequiredBy=\nWantedBy={wanted_by}\nActiveState={active}\nSubState=x\n"
        );
        judge("demo", &properties).unwrap_or_default()
    }

    #[test]
    fn a_unit_must_run_and_be_enabled_unless_it_is_not_used_at_all() {
        assert_eq!(problem("active", "multi-user.target", "2 volumes"), "");
        assert_eq!(problem("inactive", "", ""), "");
        for state in ["inactive", "failed", "activating"] {
            assert!(problem(state, "multi-user.target", "").contains("systemctl start demo"));
        }
        assert!(problem("active", "", "").contains("systemctl enable demo"));
    }

    #[test]
    fn safe_mode_is_passed_on() {
        let status = safe_mode::describe("a typo");
        assert_eq!(problem("active", "multi-user.target", &status), status);
    }
}
