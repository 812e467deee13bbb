//! Giving up on an owner whose replacements keep failing.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use crate::ledger::Ledger;
use crate::look::pod::Pod;

const MOST_ROUNDS: u32 = 3;
/// Failures further apart than this have different causes.
const MEMORY: Duration = Duration::from_secs(3600);

/// The node's pods by the UID of their owner, so that no owner has to search them all.
pub struct Families<'a>(HashMap<&'a str, Vec<&'a Pod>>);

impl<'a> Families<'a> {
    pub fn new(pods: &[&'a Pod]) -> Self {
        let mut families: HashMap<_, Vec<_>> = HashMap::new();
        for &pod in pods {
            if let Some(owner) = &pod.owner {
                families.entry(owner.uid.as_str()).or_default().push(pod);
            }
        }
        Self(families)
    }

    pub fn of(&self, owner: &str) -> &[&'a Pod] {
        self.0.get(owner).map_or(&[], Vec::as_slice)
    }
}

/// Notes that `pod` is being deleted.
pub fn count(ledger: &mut Ledger, pod: &Pod, pods: &[&Pod], now: Duration) {
    let Some(owner) = &pod.owner else { return };
    let rounds = ledger.owners.entry(owner.uid.clone()).or_default();
    rounds.last = now;
    if !rounds.known.contains(&pod.uid) {
        rounds.count = rounds.count.saturating_add(1);
        rounds.known =
            pods.iter().filter(|it| it.belongs_to(&owner.uid)).map(|it| it.uid.clone()).collect();
    }
}

/// Forgives an owner that has made a pod that works, and forgets one that has long been quiet.
pub fn review(ledger: &mut Ledger, pods: &[&Pod], now: Duration) {
    let mut owners = std::mem::take(&mut ledger.owners);
    let families = Families::new(pods);
    let open = ledger.actions.values().filter(|action| action.is_awaited());
    let awaited: HashSet<_> = open.filter_map(|action| Some(&action.owner.as_ref()?.uid)).collect();
    owners.retain(|uid, rounds| {
        let own = families.of(uid);
        if own.iter().any(|pod| !rounds.known.contains(&pod.uid) && ledger.is_up(pod)) {
            rounds.count = 0;
        }
        // A UID never comes back, so a pod that has gone need not be known.
        let uids = own.iter().map(|pod| &pod.uid);
        rounds.known = uids.filter(|uid| rounds.known.contains(*uid)).cloned().collect();
        let has_history = rounds.count > 0 || !rounds.known.is_empty();
        awaited.contains(uid)
            || has_history && now.saturating_sub(rounds.last) < MEMORY
            || rounds.count >= MOST_ROUNDS && !own.is_empty()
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
