//! The daemon.

use std::time::Duration;

use common::flags::RunFlags;
use common::kubelet::Kubelet;
use common::logging::Lasting;
use common::program::Outcome;
use common::service::{self, Stop};
use common::socket::{self, State};

use crate::decide::{Verdict, judge};
use crate::{look, status};

const RESCAN: Duration = Duration::from_secs(30);
const WHY: &str = "it is dead, and no kubelet runs";

pub async fn run(kubelet: &Kubelet, flags: RunFlags) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    let mut lasting = Lasting::default();
    let work = async {
        loop {
            let outcome = pass(kubelet, flags.dry_run, &mut lasting);
            if flags.once {
                return outcome;
            }
            if let Err(error) = outcome {
                lasting.set([format!("{error:#}")]);
            }
            service::ready();
            tokio::time::sleep(RESCAN).await;
        }
    };
    stop.or(work).await.unwrap_or(Ok(Outcome::Fine))
}

fn pass(kubelet: &Kubelet, dry_run: bool, lasting: &mut Lasting) -> anyhow::Result<Outcome> {
    let mut sight = look::look(kubelet)?;
    let (mut problems, mut plans) = (Vec::new(), Vec::new());
    sight.sockets.retain(|socket| {
        let path = socket.path.display();
        match judge(socket, sight.kubelet_runs) {
            Verdict::Leave => {}
            Verdict::Report(problem) => problems.push(problem),
            Verdict::Remove if dry_run => plans.push(format!("would remove {path}: {WHY}")),
            Verdict::Remove => match socket::remove_if_dead(&socket.path) {
                Ok(State::Dead) => {
                    tracing::info!("removed {path}: {WHY}");
                    return false;
                }
                Ok(_) => {}
                Err(error) => problems.push(format!("cannot remove {path}: {error}")),
            },
        }
        true
    });
    service::status(&status::summary(&sight));
    let outcome = Outcome::attention_if(!problems.is_empty());
    lasting.set(problems.into_iter().chain(plans));
    Ok(outcome)
}
