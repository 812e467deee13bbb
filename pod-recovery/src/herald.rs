//! Telling the log and the pods' events of each finding, once.

use std::collections::BTreeMap;
use std::time::Duration;

use common::api::Credential;
use common::legacy::logging::Lasting;
use common::systemd;

use crate::act;
use crate::decide::Clock;
use crate::findings::{Findings, Progress};
use crate::ledger::{Ledger, Phase};

const RETRY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Herald {
    next_event: Duration,
    /// By UID, the state in which each pod was last logged, and last given a warning event.
    logged: BTreeMap<String, Progress>,
    warned: BTreeMap<String, Progress>,
    lasting: Lasting,
}

impl Herald {
    pub fn log(&mut self, findings: &Findings, dry_run: bool) {
        let earlier = std::mem::take(&mut self.logged);
        for finding in &findings.pods {
            let (pod, reason, was) = (&finding.pod, &finding.reason, earlier.get(&finding.uid));
            self.logged.insert(finding.uid.clone(), finding.state);
            match finding.state {
                state if was == Some(&state) => {}
                Progress::Spared => tracing::info!("not restarting {pod}: {reason}"),
                Progress::Waiting => tracing::debug!("{pod}: {reason}"),
                // What an earlier process saw to its end is no news.
                _ if was.is_none() || dry_run => {}
                Progress::Recovered => tracing::info!("{pod} is recovered: {reason}"),
                Progress::Deleted => tracing::warn!("{pod} is deleted: {reason}"),
                _ => {}
            }
        }
        self.lasting.set(findings.attention());
    }

    /// Returns when to try those that failed again.
    pub async fn write_events(
        &mut self,
        (credential, node): (&Credential, &str),
        ledger: &mut Ledger,
        findings: &Findings,
        clock: Clock,
    ) -> Option<Duration> {
        self.warned.retain(|uid, _| self.logged.contains_key(uid));
        // An owner that we have given up on may make failed pods without end.
        let mut warnings =
            findings.pods.iter().filter(|it| it.state.needs_a_person()).take(100).peekable();
        for finding in &findings.pods {
            let action = unannounced(ledger, &finding.uid);
            let is_warning = warnings.next_if(|it| it.uid == finding.uid).is_some();
            let (kind, message) = match (&action, self.warned.get(&finding.uid)) {
                (Some((message, _)), _) => (("Normal", "Restarted"), message.clone()),
                (_, was) if is_warning && was != Some(&finding.state) => {
                    (("Warning", "NotRecovered"), finding.reason.clone())
                }
                _ => continue,
            };
            if self.next_event > clock.now {
                return Some(self.next_event.saturating_sub(clock.now));
            }
            systemd::alive();
            match act::announce(credential, node, (&finding.pod, &finding.uid), kind, &message)
                .await
            {
                // Such as for a namespace that is being deleted.
                Err(error) if matches!(error.code(), Some(403 | 404 | 422)) => {
                    tracing::debug!("no event on {}: {error}", finding.pod)
                }
                Err(_) => {
                    self.next_event = clock.now + RETRY;
                    return Some(RETRY);
                }
                Ok(()) => {}
            }
            match action {
                Some((_, announced)) => *announced = true,
                None => _ = self.warned.insert(finding.uid.clone(), finding.state),
            }
        }
        None
    }
}

/// The message of the pod's `Restarted` event if that is still to be written, and the flag to set then.
fn unannounced<'a>(ledger: &'a mut Ledger, uid: &str) -> Option<(String, &'a mut bool)> {
    if let Some(action) = ledger.actions.get_mut(uid).filter(|it| it.confirmed && !it.announced) {
        return Some((format!("{} ({})", action.why, action.rule), &mut action.announced));
    }
    let restart = ledger.in_place.get_mut(uid).filter(|it| !it.announced)?;
    let message = format!("restarted in place: {} ({})", restart.why, restart.rule);
    (restart.phase != Phase::Stopping && restart.error.is_none())
        .then_some((message, &mut restart.announced))
}
