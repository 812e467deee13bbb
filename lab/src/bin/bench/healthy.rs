//! Relight must leave a healthy node alone. These benchmarks fail at any repair, alarm or warning.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use relight_lab::images::{NewImage, Source};
use relight_lab::manifests::{
    claim, claim_of_kind, classes, job, mounting, pod, using_kind, workload,
};
use relight_lab::writers::VOLUMES;
use relight_lab::{Lab, Namespace, snapshots};
use serde_json::{Value, json};

/// Some problems count only once a boot is five minutes old.
const BOOT_PERIOD: Duration = Duration::from_secs(300);
const CHURN_TIME: Duration = Duration::from_secs(3600);

pub fn reboots(namespace: &Namespace<'_>) -> Result<()> {
    let (lab, rounds) = (namespace.lab, crate::rounds(20)?);
    // An API server whose etcd has stopped does not end, and systemd would wait 90 s before it kills it.
    lab.sh(r"mkdir /etc/systemd/system/cri-containerd-.scope.d
             printf '[Scope]\nTimeoutStopSec=10\n' >/etc/systemd/system/cri-containerd-.scope.d/stop.conf")?;
    let web = workload("Deployment", &pod("web"), 4);
    namespace.apply(&[claim("data", "64Mi"), mounting(pod("db"), "data"), web])?;
    namespace.await_ready(5)?;
    for round in 1..=rounds {
        lab.shut_down()?;
        lab.boot()?;
        namespace.await_ready(5)?;
        let boots = check_left_alone(lab)?;
        ensure!(boots.last().is_some_and(|it| it["previous_shutdown"] == "clean"), "{boots:?}");
        println!("  no repair and no alarm in clean reboot {round} of {rounds}");
    }
    sleep(BOOT_PERIOD);
    check_left_alone(lab)?;
    check_journal(lab)
}

/// Pods, volumes, snapshots and images come and go, and nothing goes wrong.
pub fn churn(namespace: &Namespace<'_>) -> Result<()> {
    let (lab, started) = (namespace.lab, Instant::now());
    snapshots::install_api(lab)?;
    namespace.apply(&classes())?;
    let mut turns = 0;
    while started.elapsed() < CHURN_TIME {
        let name = format!("app{turns}");
        let (kind, size, _) = VOLUMES[turns % VOLUMES.len()];
        let image = NewImage::prepare(lab, &name, Source::Import)?;
        image.import().iter().try_for_each(|command| lab.sh(command).map(drop))?;
        namespace.apply(&[
            claim_of_kind(&name, kind, size),
            workload("Deployment", &using_kind(image.pod(&name), &name, kind), 1),
            job(pod("job"), "Never", "true"),
        ])?;
        namespace.await_app(&name)?;
        snapshots::take(namespace, &name, &name)?;
        namespace.kubectl("wait --for=condition=Complete job/job --timeout=200s")?;
        check_left_alone(lab)?;

        snapshots::delete(namespace, &name)?;
        namespace.clear()?;
        // CRI lists an image under its ID too, which would keep its layers.
        lab.sh(&format!(
            r#"list() {{ ctr -n k8s.io images list; }}; digest=$(list | awk '$1 == "docker.io/{}" {{print $3}}')
               ctr -n k8s.io images rm $(list | awk -v digest=$digest '$3 == digest {{print $1}}')"#,
            image.reference()
        ))?;
        turns += 1;
    }
    check_left_alone(lab)?;
    println!("  no repair and no alarm in {turns} turns");
    check_journal(lab)
}

/// A problem that has come and gone between two looks is still in the journal.
fn check_journal(lab: &Lab) -> Result<()> {
    let mut units =
        [&Lab::relight_units()[..], &["clock-guard-save", "runtime-recovery-databases"]].concat();
    // It is right to warn on a node without KVM.
    units.retain(|unit| lab.has_kvm || *unit != "kvm-device-plugin");
    let units = units.into_iter().map(|it| format!(" _SYSTEMD_UNIT={it}.service"));
    let warnings = lab.sh(&format!("journalctl -q -p warning{}", units.collect::<String>()))?;
    ensure!(warnings.is_empty(), "the daemons have logged:\n{warnings}");
    println!("  no warning in the journal");
    Ok(())
}

/// Returns the items of `relight boots`.
fn check_left_alone(lab: &Lab) -> Result<Vec<Value>> {
    let alarms = lab.alarms()?;
    ensure!(alarms.is_empty(), "{alarms:?}");
    let mut report: Value = serde_json::from_str(&lab.sh("relight boots -o json")?)?;
    let boots: Vec<Value> = serde_json::from_value(report["items"].take())?;
    ensure!(!boots.is_empty() && boots.iter().all(|it| it["repairs"] == json!({})), "{boots:?}");
    Ok(boots)
}
