//! When the boot pass begins and ends, and which pods it covers.

use std::collections::BTreeSet;
use std::time::Duration;

use super::inputs::CATCH_UP;
use super::{Clock, Decision, guards};
use crate::ledger::{Awaited, BootPass, Deletion, Ledger};
use crate::look::Pod;
use crate::rules::{Rules, When};

/// How long the pass waits for a held pod, beyond the rules' own waits. A restart weeks after the boot
/// would help nobody.
const HOLD_LIMIT: Duration = Duration::from_secs(15 * 60);

/// Takes `pods` as those from before the boot.
///
/// If there has been a pass already, the replacements that it caused are left out, so that nothing is
/// restarted twice.
pub fn begin(
    ledger: &Ledger,
    pods: &[&Pod],
    dead_containers: BTreeSet<String>,
    now: Duration,
) -> BootPass {
    let deletions = ledger.deletions.values().filter(|it| !it.is_from_earlier_boot);
    let owners: BTreeSet<_> = deletions.filter_map(Deletion::owner_uid).collect();
    let is_replacement = |pod: &Pod| {
        let is_original = ledger.owners.values().any(|it| it.original_pods.contains(&pod.uid));
        !is_original && owners.iter().any(|owner| pod.belongs_to(owner))
    };
    let listed = pods.iter().filter(|pod| !is_replacement(pod)).map(|pod| &pod.uid);
    let listed_before = ledger.pass.iter().flat_map(|pass| &pass.first_list);
    let first_list: BTreeSet<_> = listed.chain(listed_before).cloned().collect();
    let awaited = pods.iter().filter(|pod| first_list.contains(&pod.uid));
    let awaited = awaited.filter(|pod| pod.should_stay_up() || pod.blocks_replacement());
    let awaited = awaited.map(|pod| (pod.uid.clone(), Awaited::new(pod, now))).collect();
    BootPass { began: now, first_list, awaited, dead_containers, ..BootPass::default() }
}

/// How much longer the open pass may take, or `None` if its time is up or no pass is open.
pub fn time_left(ledger: &Ledger, rules: &Rules, clock: Clock) -> Option<Duration> {
    let pass = ledger.open_pass()?;
    clock.left(HOLD_LIMIT.saturating_add(rules.longest_wait()), pass.extended.unwrap_or(pass.began))
}

/// The open pass as it is to be recorded once it has ended.
pub fn end(ledger: &Ledger, decisions: &[Decision<'_>]) -> Option<BootPass> {
    let missed = remaining(decisions).map(|Decision { pod, why, .. }| {
        (pod.uid.clone(), ledger.held.get(&pod.uid).map_or(why, |held| &held.hold.why).clone())
    });
    Some(BootPass { ended: true, missed: missed.collect(), ..ledger.open_pass()?.clone() })
}

/// The restarts that the pass has yet to make.
pub fn remaining<'a>(decisions: &'a [Decision<'a>]) -> impl Iterator<Item = &'a Decision<'a>> {
    decisions.iter().filter(|it| it.when == When::Boot && it.is_due())
}

/// Whether the pass has to be extended, so that it can make a deletion when safe mode ends.
pub fn waits_for_safe_mode(decisions: &[Decision<'_>], safe_mode: Option<&str>) -> bool {
    remaining(decisions).any(|it| guards::held_by_safe_mode(it, safe_mode).is_some())
}

/// How long to wait for the pods that have no status from this boot yet. A rejection can reach the
/// API server many seconds after it happened.
pub fn wait_for_statuses(ledger: &Ledger, pods: &[&Pod], clock: Clock) -> Option<Duration> {
    let began = ledger.open_pass()?.began;
    let is_stale = old_pods(ledger, pods).any(|pod| !ledger.has_started(pod));
    clock.left(CATCH_UP, began).filter(|_| is_stale)
}

/// Whether each pod from before the boot that is meant to run is Ready, or has a Ready replacement.
///
/// Without a boot pass, those pods are not known.
pub fn all_ready(ledger: &Ledger, pods: &[&Pod]) -> Option<bool> {
    let is_missing = |it: &Deletion| it.awaits_replacement() && !it.is_from_earlier_boot;
    let are_up = old_pods(ledger, pods).all(|pod| ledger.is_up(pod));
    ledger.pass.as_ref().map(|_| are_up && !ledger.deletions.values().any(is_missing))
}

fn old_pods<'a>(ledger: &'a Ledger, pods: &'a [&Pod]) -> impl Iterator<Item = &'a Pod> {
    let is_old =
        |pod: &Pod| ledger.pass.as_ref().is_some_and(|it| it.first_list.contains(&pod.uid));
    pods.iter().copied().filter(move |pod| is_old(pod) && pod.is_active())
}
