//! `run` and `reset`: they move the clock and save the time.
//!
//! The units run single passes, so no process stays. Without `--once`, `run` does the timer's work itself.

use std::io;
use std::time::SystemTime;

use anyhow::Context;
use common::disk::durable;
use common::problem::Problem;
use common::report::{Outcome, Reporter};
use common::systemd::{self, Stop};

use crate::cli::Run;
use crate::code::Code;
use crate::decide::{Action, MayMove, SAVE_INTERVAL, WhyWrong, decide};
use crate::look::Node;
use crate::status;
use crate::wording::{self, CLOCK, date};

pub async fn run(reporter: &Reporter, node: &Node<'_>, options: Run) -> anyhow::Result<Outcome> {
    let mut may_move = match options {
        Run { save_only: true, .. } => MayMove::Never,
        Run { force: true, .. } => MayMove::Always,
        _ => MayMove::BeforeKubelet,
    };
    let mut open = reporter.open_problems();
    loop {
        let action = decide(&node.observe()?, may_move);
        let problem =
            if options.flags.dry_run { describe(action) } else { act(reporter, node, action)? };
        let outcome = Outcome::of(problem.as_slice());
        open.set(problem);
        reporter.set_status(&status::report(&node.observe()?).summary);
        reporter.pass_succeeded();
        // The new time is on the disk by now, so the runtime may start.
        systemd::ready();
        if options.flags.once || matches!(action, Action::Nothing(_)) {
            return Ok(outcome);
        }
        let pause = systemd::idle(tokio::time::sleep(SAVE_INTERVAL));
        if Stop::listen()?.or(pause).await.is_none() {
            return Ok(Outcome::Fine);
        }
        // If the clock goes back from here on, a person or a time service has set it.
        may_move = MayMove::Never;
    }
}

pub fn reset(reporter: &Reporter, node: &Node<'_>) -> anyhow::Result<Outcome> {
    let seen = node.observe()?;
    save(node, seen.clock.now)?;
    match seen.saved.filter(|saved| *saved > seen.clock.now) {
        Some(saved) => report_lowered(reporter, saved, WhyWrong::Reset),
        None => tracing::info!("saved the time, which was not behind the one saved before"),
    }
    Ok(Outcome::Fine)
}

/// Logs what [`act`] would do, and returns the problem that the node has meanwhile.
fn describe(action: Action) -> Option<Problem> {
    match action {
        Action::Save => tracing::info!("would save the time, and leave the clock alone"),
        Action::Lower { saved, why } => {
            let (_, why) = wording::why_wrong(why);
            tracing::info!("would lower the saved time from {}, since {why}", date(saved));
        }
        Action::Advance { to, .. } => tracing::info!("would move the clock to {}", date(to)),
        Action::Nothing(_) | Action::Report { .. } => {}
    }
    status::problem(action)
}

/// Takes `action`, and returns the problem that is left.
fn act(reporter: &Reporter, node: &Node<'_>, action: Action) -> anyhow::Result<Option<Problem>> {
    match action {
        Action::Nothing(_) | Action::Report { .. } => return Ok(status::problem(action)),
        Action::Advance { last_ran, to } => advance(reporter, node, last_ran, to)?,
        Action::Save | Action::Lower { .. } => {}
    }
    if let Err(error) = save(node, node.clock.read()?.now) {
        let message = format!(
            "The time cannot be saved ({error}), so the next boot may be left in the past."
        );
        let remedy = format!("See that {} can be written.", node.saved_time.path.display());
        return Ok(Some(Problem::error(Code::TimeNotSaved, CLOCK, message, remedy)));
    }
    if let Action::Lower { saved, why } = action {
        report_lowered(reporter, saved, why);
    }
    Ok(None)
}

fn save(node: &Node<'_>, now: SystemTime) -> io::Result<()> {
    node.saved_time.write(now)?;
    let boot_time = now - common::time::uptime()?;
    if node.boot_time.read()?.is_none_or(|known| known > boot_time) {
        durable::create_folder(durable::parent(&node.boot_time.path), 0o755)?;
        node.boot_time.write(boot_time)?;
    }
    Ok(())
}

fn advance(
    reporter: &Reporter,
    node: &Node<'_>,
    last_ran: SystemTime,
    to: SystemTime,
) -> anyhow::Result<()> {
    // A time service may have set the clock since the decision.
    let before = node.clock.read()?;
    if before.is_synchronized || before.now >= last_ran {
        return Ok(());
    }
    node.clock.set(to).with_context(|| format!("cannot move the clock to {}", date(to)))?;
    let message = format!(
        "Moved the clock from {} to {}, since this node was already running at {}.",
        date(before.now),
        date(to),
        date(last_ran)
    );
    reporter.repaired("advance", "behind", Problem::repaired(Code::ClockAdvanced, CLOCK, message));
    Ok(())
}

fn report_lowered(reporter: &Reporter, saved: SystemTime, why: WhyWrong) {
    let (reason, why) = wording::why_wrong(why);
    let message = format!("Lowered the saved time from {}, since {why}.", date(saved));
    reporter.repaired("lower", reason, Problem::repaired(Code::SavedTimeLowered, CLOCK, message));
}

#[cfg(test)]
mod tests;
