//! `status`: what was done in this boot, and what remains.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::Context;
use common::api::Credential;
use common::disk::lock::Lock;
use common::legacy::Report;
use common::report::Row;
use common::time::Boot;

use crate::cli::Settings;
use crate::decide::{self, Clock, in_place, verify};
use crate::dismiss;
use crate::findings::{Finding, Findings, Progress};
use crate::ledger::Ledger;
use crate::look;
use crate::look::cluster::Cluster;
use crate::look::runtime::Sandboxes;
use crate::rules::Rules;

impl Row for Finding {
    const HEADER: &[&str] = &["NAMESPACE", "POD", "RULE", "STATE", "REASON"];

    fn cells(&self) -> Vec<String> {
        let Self { pod, rule, state, reason, .. } = self;
        [&pod.namespace, &pod.name, rule, &state.name(), reason].map(String::clone).into()
    }
}

pub async fn report(settings: &Settings) -> anyhow::Result<Report<Finding>> {
    let (rules, boot) = (Rules::load(settings, false)?, Boot::now()?);
    let mut report = Report { warnings: rules.warnings.clone(), ..Report::default() };
    if !settings.api.kubeconfig.try_exists()? {
        let kubeconfig = settings.api.kubeconfig.display();
        report.summary = format!("No pods are watched: {kubeconfig} does not exist.");
        // A kubelet has a credential before it serves, so this is no node that has yet to join.
        if settings.kubelet.is_running()? {
            report.attention.push(format!(
                "a kubelet runs, and {kubeconfig} does not exist; \
                 set RELIGHT_KUBECONFIG in relight.env to the kubelet's kubeconfig"
            ));
        }
        return Ok(report);
    }
    // No pod has this UID, so it only tries the runtime.
    if let Err(error) = Sandboxes::of("", &settings.runtime.candidates()).await {
        report.attention.push(format!(
            "no pod can be restarted in place, as the runtime cannot be asked ({error:#}); \
             start it, or check --runtime-endpoint"
        ));
    }
    let (name, credential) = (
        settings.node.resolve()?,
        Credential::new(common::legacy::reporter(), &settings.api.kubeconfig),
    );
    let mut ledger = Ledger::load(&settings.run_dir, &boot)?;
    dismiss::apply(&settings.run_dir, &mut ledger);
    let look = async {
        let node = look::node(&credential, &name).await?;
        anyhow::ensure!(look::reports_boot(&node, &boot.id), "it has not reported this boot");
        Ok(look::pods_on(&credential, &name).await?)
    };
    let pods = look.await.with_context(|| {
        format!("what remains is unknown; check the kubelet, --node-name and --kubeconfig: the Node {name}")
    });

    let findings = match pods {
        Ok(pods) => {
            let pods: Vec<_> = pods.iter().collect();
            let clock = Clock { now: boot.uptime, watched: Duration::MAX };
            if ledger.boot_pass && ledger.pass.is_none() {
                decide::begin_pass(&mut ledger, &pods, look::dead_containers(&pods), clock.now);
            }
            let mut cluster = Cluster::new(settings.other_nodes);
            cluster.refresh(&credential, &name, &verify::out_of_sight(&ledger, &pods)).await;
            verify::follow(&mut ledger, &pods, &cluster, settings.deadline, clock);
            in_place::follow(&mut ledger, &pods, settings.deadline, clock);
            let cases = decide::assess(&mut ledger, &rules, &pods, clock);
            Findings::of(&ledger, &cases)
        }
        Err(error) => {
            report.attention.push(common::text::causes(error.as_ref()));
            Findings::of(&ledger, &[])
        }
    };
    report.summary = findings.summary() + ".";
    report.attention.extend(findings.attention());
    report.warnings.extend(findings.warnings());
    let has = |state| findings.pods.iter().any(|finding| finding.state == state);
    let is_running = Lock::acquire(&settings.run_dir, Duration::ZERO)
        .is_err_and(|it| it.kind() == ErrorKind::WouldBlock);
    if !is_running && (has(Progress::Pending) || has(Progress::Waiting)) {
        report.attention.push("pods wait for pod-recovery, which is not running; start it".into());
    }
    Ok(Report { items: findings.pods, ..report })
}
