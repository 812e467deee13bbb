//! What may be done with one pod.

use crate::ledger::Ledger;
use crate::look::{Owner, PodFacts};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Restart(Method),
    /// It asks for a restart, and must not get one for this reason.
    Spare(&'static str),
    /// It is owed a restart, and cannot have one now.
    Hold(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// For a pod that is serving, so that disruption budgets hold.
    Evict,
    Delete,
}

/// `None` for a pod that is no concern of ours.
pub fn judge(pod: &PodFacts, ledger: &Ledger) -> Option<Verdict> {
    // Until the first list is taken, any pod that exists would be in it.
    let from_before = ledger.first_list.as_ref().is_none_or(|list| list.contains(&pod.uid));
    if !pod.labelled || !from_before || pod.terminating || ledger.restarted.contains_key(&pod.uid) {
        return None;
    }
    Some(match pod.owner {
        _ if pod.opted_out => Verdict::Spare("it is annotated relight.dev/recover=false"),
        _ if pod.finished => Verdict::Spare("it has finished"),
        Owner::Nobody => Verdict::Spare("it has no controller, so nothing would recreate it"),
        Owner::Node => Verdict::Spare("it mirrors a static pod, which deleting does not restart"),
        Owner::Job => Verdict::Spare("deleting it would count against its Job's back-off limit"),
        Owner::Other => Verdict::Spare("its owner is not of a kind that is known to recreate it"),
        Owner::Controller if !ledger.boot_pass => {
            Verdict::Spare("pod-recovery first started long after this boot (see --boot-pass)")
        }
        Owner::Controller if pod.shut_out => {
            Verdict::Hold("the node is cordoned or tainted, so its replacement could not come here")
        }
        Owner::Controller if pod.ready => Verdict::Restart(Method::Evict),
        Owner::Controller => Verdict::Restart(Method::Delete),
    })
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::{Value, json};

    use super::*;

    /// The verdict on a Deployment's labelled pod, with the value at `pointer` replaced.
    fn verdict(pointer: &str, value: Value) -> Option<Verdict> {
        let mut world = json!({
            "ledger": {"format": 1, "bootId": "b", "bootPass": true, "firstList": ["u"], "restarted": {}},
            "node": {"spec": {}},
            "spec": {"containers": [], "tolerations": [{"key": "gpu", "value": "yes"}, {"key": "any", "operator": "Exists"}]},
            "metadata": {
                "uid": "u", "labels": {"restart-on-reboot": "true"}, "annotations": {}, "deletionTimestamp": null,
                "ownerReferences": [{"apiVersion": "", "kind": "ReplicaSet", "name": "", "uid": "", "controller": true}],
            },
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
        });
        *world.pointer_mut(pointer).unwrap() = value;
        let ledger = serde_json::from_value(world["ledger"].clone()).unwrap();
        let node = serde_json::from_value(world["node"].clone()).unwrap();
        judge(&PodFacts::new(&serde_json::from_value::<Pod>(world).unwrap(), &node), &ledger)
    }

    #[test]
    fn a_ready_pod_is_evicted_and_any_other_deleted() {
        let with_ready = |status| verdict("/status/conditions/0/status", json!(status));
        assert_eq!(with_ready("True"), Some(Verdict::Restart(Method::Evict)));
        assert_eq!(with_ready("False"), Some(Verdict::Restart(Method::Delete)));
    }

    #[test]
    fn a_pod_that_would_not_come_back_or_opted_out_is_spared() {
        for (pointer, value) in [
            ("/metadata/ownerReferences", json!([])),
            ("/metadata/ownerReferences/0/controller", json!(false)),
            ("/metadata/ownerReferences/0/kind", json!("Node")),
            ("/metadata/ownerReferences/0/kind", json!("Job")),
            ("/metadata/ownerReferences/0/kind", json!("VirtualMachineInstance")),
            ("/metadata/annotations", json!({"kubernetes.io/config.mirror": "abc"})),
            ("/metadata/annotations", json!({"relight.dev/recover": "False"})),
            ("/status/phase", json!("Succeeded")),
            ("/ledger/bootPass", json!(false)),
        ] {
            assert!(
                matches!(verdict(pointer, value.clone()), Some(Verdict::Spare(_))),
                "{pointer} {value}"
            );
        }
    }

    #[test]
    fn a_pod_is_held_while_its_replacement_could_not_come_to_the_node() {
        let held = |spec| matches!(verdict("/node/spec", spec), Some(Verdict::Hold(_)));
        let tainted = |key, value, effect| {
            held(json!({"taints": [{"key": key, "value": value, "effect": effect}]}))
        };
        assert!(
            held(json!({"unschedulable": true}))
                && tainted("other", "", "NoSchedule")
                && tainted("gpu", "no", "NoExecute")
        );
        assert!(
            !tainted("gpu", "yes", "NoSchedule")
                && !tainted("any", "x", "NoSchedule")
                && !tainted("other", "", "PreferNoSchedule")
        );
    }

    #[test]
    fn an_unlabelled_new_or_restarted_pod_is_no_concern() {
        for (pointer, value) in [
            ("/metadata/labels/restart-on-reboot", json!("false")),
            ("/metadata/uid", json!("a replacement")),
            ("/metadata/deletionTimestamp", json!("2026-01-01T00:00:00Z")),
            ("/ledger/restarted", json!({"u": {"namespace": "n", "name": "p"}})),
        ] {
            assert_eq!(verdict(pointer, value), None, "{pointer}");
        }
    }
}
