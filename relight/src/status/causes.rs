//! Merges the problems of several daemons: each is said once, and causes take the place of their effects.

use common::problem::CommonCode::{
    self, ApiRequestRefused, ApiServerUnreachable, CredentialInvalid, CredentialMissing,
    KubeletUnreachable, NodeBootIdMismatch, NodeNotFound, PluginNotRegistered, RuntimeUnreachable,
    WrongKubeletRoot,
};
use common::problem::Problem;
use strum::VariantArray;

/// Each cause, with the problems that it can explain.
///
/// The API server is often a pod, so it needs the runtime and the kubelet. The kubelet in turn needs
/// the API server to register a CSI driver. No other problem is ever left out: a damaged volume stays
/// damaged when the runtime is back.
const EFFECTS: [(CommonCode, &[CommonCode]); 4] = [
    (
        RuntimeUnreachable,
        &[KubeletUnreachable, ApiServerUnreachable, NodeBootIdMismatch, PluginNotRegistered],
    ),
    (WrongKubeletRoot, &[KubeletUnreachable, PluginNotRegistered]),
    (KubeletUnreachable, &[ApiServerUnreachable, NodeBootIdMismatch, PluginNotRegistered]),
    (ApiServerUnreachable, &[PluginNotRegistered]),
];

/// These codes come before all others, since they keep the runtime or the API server down.
const FIRST: [&str; 8] = [
    "FilesystemDamaged",
    "ClockBehind",
    "DatabaseDamaged",
    "DuplicateName",
    "TornControlPlaneFile",
    "CertificateExpired",
    "AddressChanged",
    "EtcdDamaged",
];

/// The problems to show, with causes first, and those that one of them explains.
pub fn separate(reported: impl Iterator<Item = Problem>) -> (Vec<Problem>, Vec<Problem>) {
    let mut sorted: Vec<_> = reported.collect();
    // The sort is stable, so the daemons' own codes stay in the order of a boot.
    sorted.sort_by_key(|problem| {
        let rank = CommonCode::VARIANTS.iter().position(|code| problem.is(*code));
        (problem.severity, !FIRST.contains(&problem.code.as_str()), rank.unwrap_or(usize::MAX))
    });
    let mut distinct: Vec<Problem> = Vec::new();
    for problem in sorted {
        if !distinct.iter().any(|earlier| is_same(earlier, &problem)) {
            distinct.push(problem);
        }
    }
    let is_open = |code| distinct.iter().any(|it| it.is(code) && it.needs_attention());
    let explained = EFFECTS.iter().filter(|(cause, _)| is_open(*cause));
    let explained: Vec<_> = explained.flat_map(|(_, effects)| effects.iter().copied()).collect();
    distinct.into_iter().partition(|problem| !explained.iter().any(|code| problem.is(*code)))
}

/// Each daemon ends a shared problem's message with the effect on its own work, so that cannot be compared.
fn is_same(a: &Problem, b: &Problem) -> bool {
    let both_are = |codes: &[CommonCode]| codes.iter().any(|code| a.is(*code) && b.is(*code));
    let of_the_node = [RuntimeUnreachable, KubeletUnreachable, ApiServerUnreachable];
    // csi-plugin has a credential of its own, and with it another remedy.
    let of_a_setting =
        [WrongKubeletRoot, CredentialMissing, CredentialInvalid, ApiRequestRefused, NodeNotFound];
    a == b
        || both_are(&of_the_node)
        || both_are(&of_a_setting) && (&a.object, &a.remedy) == (&b.object, &b.remedy)
}
