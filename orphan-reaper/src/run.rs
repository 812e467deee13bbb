//! The daemon.

use std::time::Duration;

use anyhow::ensure;
use common::flags::RunFlags;
use common::logging::Lasting;
use common::program::Outcome;
use common::service::{self, Stop};
use common::text;

use crate::cli::Settings;
use crate::decide::{Verdict, judge};
use crate::look::Torn;
use crate::{act, look};

const RESCAN: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
struct Pass {
    removed: usize,
    /// What a dry run would have done.
    plans: Vec<String>,
    attention: Vec<String>,
    errors: Vec<String>,
}

pub async fn run(settings: &Settings, flags: RunFlags) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    let mut lasting = Lasting::default();
    let mut removed = 0;
    let work = async {
        loop {
            let pass = pass(settings, flags.dry_run).await;
            lasting
                .set([&pass.plans, &pass.attention, &pass.errors].into_iter().flatten().cloned());
            if flags.once {
                ensure!(pass.errors.is_empty(), "{}", pass.errors.join("; "));
                return Ok(Outcome::attention_if(!pass.attention.is_empty()));
            }
            removed += pass.removed;
            let left = pass.attention.len() + pass.errors.len();
            service::status(&format!(
                "{} removed; {} left",
                text::count(removed, "torn file"),
                text::count(left, "problem")
            ));
            service::ready();
            tokio::time::sleep(RESCAN).await;
        }
    };
    stop.or(work).await.unwrap_or(Ok(Outcome::Fine))
}

async fn pass(settings: &Settings, dry_run: bool) -> Pass {
    let sight = look::look(settings).await;
    let mut pass = Pass { errors: sight.errors, ..Pass::default() };
    for torn in &sight.torn {
        match judge(torn, &sight.activity) {
            Verdict::Report(problem) => pass.attention.push(problem),
            Verdict::Remove if dry_run => {
                pass.plans.push(format!("would remove {}", describe(torn)))
            }
            Verdict::Remove => match act::remove(torn) {
                Ok(true) => {
                    tracing::info!("removed {}", describe(torn));
                    pass.removed += 1;
                }
                Ok(false) => {}
                Err(error) => {
                    pass.errors.push(format!("cannot remove {}: {error}", torn.path.display()))
                }
            },
        }
    }
    pass
}

fn describe(torn: &Torn) -> String {
    format!("{}: an empty {} {}", torn.path.display(), torn.kind.name(), torn.kind.harm())
}
