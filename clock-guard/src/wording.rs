//! The words that `run` and `status` share.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use common::problem::Problem;

use crate::code::Code;
use crate::decide::{MOST_YEARS_BEHIND, Obstacle, WhyWrong};

/// The object of every problem and repair.
pub const CLOCK: &str = "clock";

/// The last second of the year 9999.
const LATEST: Duration = Duration::from_secs(253_402_300_799);

/// Formats `time` in RFC 3339. A damaged inode can hold a time that humantime would panic on.
pub fn date(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.clamp(UNIX_EPOCH, UNIX_EPOCH + LATEST)).to_string()
}

pub fn clock_behind(last_ran: SystemTime) -> Problem {
    let message = format!(
        "The clock is behind {}, when this node was already running, so pods may not start.",
        date(last_ran)
    );
    let remedy =
        "If the clock is right, run `clock-guard reset`. If not, set it, or move it forward.";
    Problem::error(Code::ClockBehind, CLOCK, message, remedy)
        .with_command("clock-guard run --once --force")
}

pub fn not_settable(obstacle: Obstacle) -> Problem {
    let cause = match obstacle {
        Obstacle::Container => "This node is a container and has its host's clock",
        Obstacle::NoCapability => "This process lacks CAP_SYS_TIME",
    };
    let message = format!("{cause}, so clock-guard does nothing.");
    Problem::warning(Code::ClockNotSettable, CLOCK, message, "Run it on the host, as root.")
}

/// Returns the reason's label, and words that continue "since ...".
pub fn why_wrong(why: WhyWrong) -> (&'static str, String) {
    match why {
        WhyWrong::Synchronized => ("synchronized", "the clock is synchronised".into()),
        WhyWrong::SetBack => ("set-back", "the clock was set back in this boot".into()),
        WhyWrong::Implausible => {
            ("implausible", format!("it is more than {MOST_YEARS_BEHIND} years ahead"))
        }
        WhyWrong::Reset => ("requested", "`clock-guard reset` was run".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_time_that_a_file_can_have_is_printed() {
        let far = Duration::from_secs(1 << 62);
        assert_eq!(date(UNIX_EPOCH - far), "1970-01-01T00:00:00Z");
        assert_eq!(date(UNIX_EPOCH + far), "9999-12-31T23:59:59Z");
    }
}
