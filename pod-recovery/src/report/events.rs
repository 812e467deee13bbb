//! Tells of each change in a pod's state once: in the log, and as an event on the pod.

use std::collections::BTreeMap;
use std::time::Duration;

use common::api::{self, Event};
use common::systemd;
use k8s_openapi::api::core::v1::ObjectReference;

use super::rows::{PodRow, PodState};
use crate::ledger::{Ledger, Phase};
use crate::look::ThisNode;

const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// An owner that we have given up on may make failed pods without end.
const MOST_WARNINGS: usize = 100;

#[derive(Default)]
pub struct PodEvents {
    /// The state in which each pod was last logged, by UID.
    logged: BTreeMap<String, PodState>,
    /// The state in which each pod last got a warning event, by UID.
    warned: BTreeMap<String, PodState>,
    retry_at: Duration,
}

impl PodEvents {
    /// Logs the changes that are neither repairs nor problems, as the reporter logs those.
    pub fn log(&mut self, rows: &[PodRow], dry_run: bool) {
        let earlier = std::mem::take(&mut self.logged);
        for PodRow { pod, uid, state, reason, .. } in rows {
            self.logged.insert(uid.clone(), *state);
            match state {
                _ if earlier.get(uid) == Some(state) => {}
                PodState::Spared => tracing::info!("not restarting {pod}: {reason}"),
                PodState::Waiting => tracing::debug!("{pod}: {reason}"),
                // Don't log a result again after the daemon restarts.
                _ if !earlier.contains_key(uid) || dry_run => {}
                PodState::Recovered | PodState::Deleted => {
                    tracing::info!("{pod} is {state}: {reason}");
                }
                _ => {}
            }
        }
        self.warned.retain(|uid, _| self.logged.contains_key(uid));
    }

    /// Writes the events that are due. After a failure, it returns when to try again.
    pub async fn write(
        &mut self,
        node: &ThisNode,
        ledger: &mut Ledger,
        rows: &[PodRow],
        now: Duration,
    ) -> Option<Duration> {
        if self.retry_at <= now && self.try_write(node, ledger, rows).await.is_err() {
            self.retry_at = now + RETRY_INTERVAL;
        }
        self.retry_at.checked_sub(now).filter(|left| !left.is_zero())
    }

    async fn try_write(
        &mut self,
        node: &ThisNode,
        ledger: &mut Ledger,
        rows: &[PodRow],
    ) -> Result<(), api::Error> {
        for row in rows {
            if let Some((message, has_event)) = restart_without_event(ledger, &row.uid) {
                write_event(node, row, "Normal", "Restarted", &message).await?;
                *has_event = true;
            }
        }
        let problems = rows.iter().filter_map(|row| Some((row, row.problem.as_ref()?)));
        for (row, problem) in problems.filter(|(_, it)| it.needs_attention()).take(MOST_WARNINGS) {
            if self.warned.get(&row.uid) != Some(&row.state) {
                write_event(node, row, "Warning", "NotRecovered", &problem.to_string()).await?;
                self.warned.insert(row.uid.clone(), row.state);
            }
        }
        Ok(())
    }
}

/// The message of the pod's `Restarted` event if that is still to be written, and the flag to set then.
fn restart_without_event<'a>(ledger: &'a mut Ledger, uid: &str) -> Option<(String, &'a mut bool)> {
    if let Some(it) = ledger.deletions.get_mut(uid).filter(|it| it.confirmed && !it.has_event) {
        return Some((format!("{} ({})", it.why, it.rule), &mut it.has_event));
    }
    let it = ledger.restarts.get_mut(uid).filter(|it| !it.has_event)?;
    let is_removed = it.phase != Phase::Stopping && it.error.is_none();
    is_removed.then(|| (format!("restarted in place: {} ({})", it.why, it.rule), &mut it.has_event))
}

async fn write_event(
    ThisNode { name: node, credential, .. }: &ThisNode,
    PodRow { pod, uid, .. }: &PodRow,
    kind: &str,
    reason: &str,
    message: &str,
) -> Result<(), api::Error> {
    let object = &ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Pod".into()),
        namespace: Some(pod.namespace.clone()),
        name: Some(pod.name.clone()),
        uid: Some(uid.clone()),
        ..ObjectReference::default()
    };
    let event =
        Event { component: "pod-recovery", node, object, kind, reason, message, first_seen: None };
    systemd::alive();
    match event.write(credential).await {
        // A retry would not help. The namespace may be being deleted, for example.
        Err(error) if matches!(error.code(), Some(403 | 404 | 422)) => {
            tracing::debug!("no event on {pod}: {error}");
            Ok(())
        }
        result => result.map(drop),
    }
}
