//! Deleting a pod, so that its owner replaces it.

use std::io;

use common::legacy::logging;

use super::Recovery;
use crate::act;
use crate::decide::{Case, Clock, owners};
use crate::ledger::{Action, Fate};
use crate::look::pod::Pod;

impl Recovery<'_> {
    /// Returns why the API server would not do it.
    pub(super) async fn delete(
        &mut self,
        case: &Case<'_>,
        pods: &[&Pod],
        clock: Clock,
    ) -> io::Result<Option<String>> {
        let Case { pod, rule, why, .. } = case;
        let action = Action::new(pod, rule, why, clock.now);
        if self.dry_run {
            self.pretend(case, "delete");
            let result = Fate::Recovered(String::new());
            self.ledger
                .actions
                .insert(pod.uid.clone(), Action { confirmed: true, result, ..action });
            return Ok(None);
        }
        owners::count(&mut self.ledger, pod, pods, clock.now);
        self.ledger.actions.insert(pod.uid.clone(), action.clone());
        self.save()?;
        let Err(error) = act::delete(self.credential, pod).await else {
            let (verb, done) = if pod.ready { ("evict", "evicted") } else { ("delete", "deleted") };
            logging::change(verb, rule, &pod.name, format!("{done} {}: {why} ({rule})", pod.name));
            self.ledger.actions.insert(pod.uid.clone(), Action { confirmed: true, ..action });
            return Ok(None);
        };
        // Without a clear refusal it may have happened, and the watch will tell.
        if matches!(error.code(), Some(400..500)) {
            self.ledger.actions.remove(&pod.uid);
        }
        Ok(super::queue::hold_for(&error, pod))
    }
}
