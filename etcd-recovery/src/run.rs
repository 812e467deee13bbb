//! `run`: the service's two loops, and the single pass of `--once`.

use std::convert::Infallible;
use std::time::Duration;

use common::api::{self, Credential};
use common::problem::Problem;
use common::program::Context;
use common::report::{OpenProblems, Outcome};
use common::settings::flags::RunFlags;
use common::systemd::{self, Stop};

use crate::cli::Settings;
use crate::code::Code;
use crate::distribution;
use crate::files::Files;
use crate::guard::Guard;

const DISTRIBUTION_INTERVAL: Duration = Duration::from_secs(60);

pub async fn run(
    context: &Context,
    settings: &Settings,
    flags: RunFlags,
    snapshot_delay: Duration,
) -> anyhow::Result<Outcome> {
    let (stop, reporter) = (Stop::listen()?, &context.reporter);
    let (mut of_files, mut of_etcd) = (reporter.open_problems(), reporter.open_problems());
    if !flags.once {
        let credential = Credential::new(reporter, &settings.api.kubeconfig);
        api::report_on_node(context, &credential, &settings.node.resolve()?);
    }
    let mut files = Files::new(context, settings, flags.dry_run);
    let mut guard = Guard::new(context, settings, flags.dry_run, snapshot_delay);
    let work = async {
        // kubeadm may yet be run on a node that has another distribution's folder left.
        while let Some(other) = distribution::other(settings) {
            reporter.set_status(&other.message);
            of_etcd.set([other]);
            reporter.pass_succeeded();
            systemd::ready();
            if flags.once {
                return Outcome::Fine;
            }
            tokio::time::sleep(DISTRIBUTION_INTERVAL).await;
        }
        // The files come first, because etcd's manifest says where its data is.
        report(&mut of_files, "the control plane's files", files.look().await);
        if flags.once {
            report(&mut of_etcd, "etcd", guard.look().await);
            return Outcome::of(&reporter.problems());
        }
        tokio::select! {
            never = follow_files(&mut files, &mut of_files) => match never {},
            never = follow_etcd(context, &mut guard, &mut of_etcd) => match never {},
        }
    };
    // A snapshot or a repair can outlast the watchdog's period. Each of their steps has its own limit.
    let outcome = stop.or(systemd::idle(work)).await;
    if context.is_service {
        guard.lose_sight()?;
    }
    outcome.map_or_else(|| Outcome::stopped(flags.once, "the pass was done"), Ok)
}

async fn follow_files(files: &mut Files<'_>, open: &mut OpenProblems) -> Infallible {
    loop {
        files.pause().await;
        report(open, "the control plane's files", files.look().await);
    }
}

async fn follow_etcd(
    context: &Context,
    guard: &mut Guard<'_>,
    open: &mut OpenProblems,
) -> Infallible {
    loop {
        if report(open, "etcd", guard.look().await) {
            context.reporter.pass_succeeded();
        }
        let problems = context.reporter.problems();
        let first = problems.iter().find(|problem| problem.needs_attention());
        context
            .reporter
            .set_status(first.map_or("nothing needs a repair", |problem| &problem.message));
        systemd::ready();
        guard.pause().await;
    }
}

/// Returns whether the look at `subject` came to its end.
fn report(open: &mut OpenProblems, subject: &str, result: anyhow::Result<Vec<Problem>>) -> bool {
    let is_done = result.is_ok();
    open.set(result.unwrap_or_else(|error| vec![failure(subject, &error)]));
    is_done
}

pub fn failure(subject: &str, error: &anyhow::Error) -> Problem {
    let message = format!("etcd-recovery cannot look after {subject} ({error:#}).");
    Problem::error(
        Code::EtcdRecoveryFailed,
        subject,
        message,
        "Fix that cause, and it goes on by itself.",
    )
}
