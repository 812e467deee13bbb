//! `status`: what was done in this boot, and what remains.

use anyhow::Context;
use common::api::Credential;
use common::report::{Report, Row};
use serde::Serialize;

use crate::cli::Settings;
use crate::decide::{Verdict, judge};
use crate::ledger::{Ledger, PodName};
use crate::look;
use common::boot::Boot;

#[derive(Debug, Serialize)]
pub struct Item {
    #[serde(flatten)]
    pod: PodName,
    /// `restarted`, `pending` or `spared`.
    state: &'static str,
    reason: &'static str,
}

impl Row for Item {
    const HEADER: &[&str] = &["NAMESPACE", "POD", "STATE", "REASON"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.pod.namespace.clone(),
            self.pod.name.clone(),
            self.state.into(),
            self.reason.into(),
        ]
    }
}

pub async fn report(settings: &Settings) -> anyhow::Result<Report<Item>> {
    let boot = Boot::now()?;
    let ledger = Ledger::load(&settings.run_dir, &boot)?;
    let reason = "it is labelled restart-on-reboot=true";
    let restarted =
        ledger.restarted.values().map(|pod| Item { pod: pod.clone(), state: "restarted", reason });
    let mut report = Report { items: restarted.collect(), ..Report::default() };
    if !settings.api.kubeconfig.try_exists()? {
        report.summary =
            format!("Nothing to recover: {} does not exist.", settings.api.kubeconfig.display());
        return Ok(report);
    }

    let name = settings.node.resolve()?;
    let credential = Credential::new(&settings.api.kubeconfig);
    let pods = look::look(&credential, &name, &boot.id).await;
    if let Some(pods) = pods.with_context(|| {
        format!("cannot look at the Node {name} (see --node-name and --kubeconfig)")
    })? {
        for pod in pods {
            match judge(&pod, &ledger) {
                None => {}
                Some(Verdict::Spare(reason)) => {
                    report.items.push(Item { pod: pod.name, state: "spared", reason })
                }
                Some(Verdict::Hold(reason)) => {
                    report.attention.push(format!("{} has not been restarted: {reason}; uncordon the node, and delete the pod if it stays", pod.name));
                    report.items.push(Item { pod: pod.name, state: "pending", reason });
                }
                Some(Verdict::Restart(_)) => {
                    report.attention.push(format!(
                        "{} has not been restarted yet; `systemctl status pod-recovery` says why",
                        pod.name
                    ));
                    report.items.push(Item { pod: pod.name, state: "pending", reason });
                }
            }
        }
    } else {
        let problem = format!(
            "the Node {name} has not reported this boot; check the kubelet, and --node-name"
        );
        report.attention.push(problem);
    }
    let count = |state| report.items.iter().filter(|item| item.state == state).count();
    let [restarted, pending, spared] = ["restarted", "pending", "spared"].map(count);
    report.summary =
        format!("In this boot: {restarted} restarted, {pending} pending, {spared} spared.");
    Ok(report)
}
