//! Giving up on an owner whose replacements keep failing.

use std::time::Duration;

use crate::ledger::Ledger;
use crate::look::pod::Pod;

const MOST_ROUNDS: u32 = 3;
/// Failures further apart than this have different causes.
const MEMORY: Duration = Duration::from_secs(3600);

/// Notes that `pod` is being restarted.
pub fn count(ledger: &mut Ledger, pod: &Pod, pods: &[&Pod], now: Duration) {
    let Some(owner) = &pod.owner else { return };
    let rounds = ledger.owners.entry(owner.uid.clone()).or_default();
    rounds.last = now;
    if !rounds.known.contains(&pod.uid) {
        rounds.count += 1;
        rounds.known =
            pods.iter().filter(|it| it.belongs_to(&owner.uid)).map(|it| it.uid.clone()).collect();
    }
}

/// Forgives an owner that has made a pod that works, and forgets one that has long been quiet.
pub fn review(ledger: &mut Ledger, pods: &[&Pod], now: Duration) {
    let mut owners = std::mem::take(&mut ledger.owners);
    owners.retain(|uid, rounds| {
        let own = || pods.iter().filter(|pod| pod.belongs_to(uid));
        if own().any(|pod| !rounds.known.contains(&pod.uid) && ledger.is_up(pod)) {
            rounds.count = 0;
        }
        let mut open = ledger.actions.values().filter(|it| it.is_awaited());
        let is_awaited =
            open.any(|action| action.owner.as_ref().is_some_and(|owner| owner.uid == *uid));
        is_awaited
            || now.saturating_sub(rounds.last) < MEMORY
            || rounds.count >= MOST_ROUNDS && own().next().is_some()
    });
    ledger.owners = owners;
}

pub fn given_up(ledger: &Ledger, pod: &Pod) -> Option<String> {
    let owner = pod.owner.as_ref()?;
    let rounds = ledger.owners.get(&owner.uid)?;
    (rounds.count >= MOST_ROUNDS && !rounds.known.contains(&pod.uid)).then(|| {
        format!(
            "the replacements from {} {} have failed {MOST_ROUNDS} times in a row",
            owner.kind, owner.name
        )
    })
}
