//! Relight's main job, end to end. Whatever it prints, it has observed.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::damage::{self, CNI_LEASES, CNI_RESULTS, CPU_MANAGER_STATE};
use crate::manifests::{self, KVM, OPEN_KVM};
use crate::{DAEMONS, Lab, Namespace, wait};

const TORN: [&str; 3] = [CNI_RESULTS, CNI_LEASES, CPU_MANAGER_STATE];
const CHECKSUM: &str = "sha256sum </data/precious | cut -c-16";

/// Tells the story as it happens.
pub struct Narrator {
    started: Instant,
    aloud: bool,
}

impl Narrator {
    pub fn new(aloud: bool) -> Self {
        Self { started: Instant::now(), aloud }
    }

    pub fn step(&self, title: &str) {
        self.say(&format!("\n[{:3} s] {title}", self.started.elapsed().as_secs()));
    }

    pub fn show(&self, text: &str) {
        text.lines().for_each(|line| self.say(&format!("        {line}")));
    }

    fn say(&self, line: &str) {
        if self.aloud {
            println!("{line}");
        }
    }
}

/// What has to be the same, or different, after the cut.
struct Before {
    pods: Vec<Value>,
    checksum: String,
    kvm: bool,
}

/// Expects a node with Relight installed.
pub fn run(namespace: &Namespace<'_>, narrator: &Narrator) -> Result<()> {
    let lab = namespace.lab;
    let before = start_pods(namespace, narrator)?;

    narrator.step("Cutting the power");
    lab.cut()?;
    let torn = damage::empty(lab, &TORN)?;
    narrator.show(&format!("A badly timed cut leaves files empty. To be sure of that, the demo emptied these {} itself:", torn.len()));
    narrator.show(&torn.join("\n"));

    narrator.step("Booting WITHOUT Relight");
    lab.boot_without(&DAEMONS)?;
    show_stuck(lab, narrator)?;

    narrator.step("Cutting the power again");
    lab.cut()?;
    ensure!(damage::find_empty(lab, &TORN)? == torn, "the damage is no longer the same");
    narrator.show(&format!("The same {} files are still empty.", torn.len()));

    narrator.step("Booting WITH Relight");
    let powered_on = Instant::now();
    lab.boot()?;
    await_recovery(namespace, &before)?;
    let seconds = powered_on.elapsed().as_secs_f32();
    for daemon in DAEMONS {
        narrator
            .show(&format!("{daemon} is {}:", lab.sh(&format!("systemctl is-active {daemon}"))?));
        let journal = lab.journal(daemon)?;
        let lines = if journal.is_empty() { "(it has logged nothing)" } else { &journal };
        lines.lines().for_each(|line| narrator.show(&format!("  {line}")));
    }

    narrator.step("Checking the node");
    narrator.show(&namespace.kubectl("get pods")?);
    check(namespace, &before, narrator)?;
    narrator.show(&format!("Every pod was Ready {seconds:.1} s after power-on."));
    Ok(())
}

fn start_pods(namespace: &Namespace<'_>, narrator: &Narrator) -> Result<Before> {
    narrator.step("Starting a pod with a volume, a KVM pod and a labelled Deployment");
    let web = manifests::workload("Deployment", &manifests::labelled(manifests::pod("web")), 1);
    let mut objects = vec![
        manifests::claim("data", "1Gi"),
        manifests::mounting(manifests::pod("writer"), "data"),
        web,
    ];
    let no_kvm = Lab::why_no_kvm();
    match &no_kvm {
        Some(reason) => narrator.show(&format!("Skipping the KVM pod: {reason}.")),
        None => {
            objects.push(manifests::asking_for(manifests::unprivileged(manifests::pod("vm")), KVM))
        }
    }
    namespace.apply(&objects)?;
    let pods = namespace.await_ready(objects.len() - 1)?;
    narrator.show(&namespace.kubectl("get pods")?);

    // With the node's own files on the disk the damage is the same each time. The volume's data
    // comes after this, so that only its own fsync saves it.
    namespace.lab.sh("sync -f /")?;
    let checksum = namespace.exec(
        "writer",
        &format!("dd if=/dev/urandom of=/data/precious bs=1M count=8 conv=fsync; {CHECKSUM}"),
    )?;
    narrator.show(&format!("writer wrote and synced 8 MiB; its checksum is {checksum}."));
    if no_kvm.is_none() {
        narrator.show(&open_kvm(namespace)?);
    }
    Ok(Before { pods, checksum, kvm: no_kvm.is_none() })
}

fn show_stuck(lab: &Lab, narrator: &Narrator) -> Result<()> {
    let restarts = wait::until("the kubelet has failed three times", || {
        let restarts: u32 = lab.sh("systemctl show kubelet -P NRestarts")?.parse()?;
        ensure!(restarts >= 3, "it has restarted {restarts} times");
        Ok(restarts)
    })?;
    let complaint = lab.await_log("kubelet", "could not restore state")?;
    let complaint = complaint.split_once("err=").map_or(complaint.as_str(), |(_, error)| error);
    let running = lab.sh("ctr -n k8s.io tasks list -q")?.lines().count();
    ensure!(running == 0, "the node is not stuck: {running} containers run");
    narrator.show(&format!("The node is stuck: {running} containers run, and the kubelet has crashed {restarts} times with"));
    narrator.show(complaint);
    Ok(())
}

fn await_recovery(namespace: &Namespace<'_>, before: &Before) -> Result<()> {
    let old_web = uid_of(&before.pods, "web")?;
    wait::until("every pod is Ready, and the labelled one is new", || {
        let pods = namespace.ready_pods(before.pods.len())?;
        ensure!(uid_of(&pods, "web")? != old_web, "the labelled pod has not been restarted");
        Ok(())
    })
}

fn check(namespace: &Namespace<'_>, before: &Before, narrator: &Narrator) -> Result<()> {
    let checksum = namespace.exec("writer", CHECKSUM)?;
    ensure!(checksum == before.checksum, "the data has changed: its checksum is {checksum}");
    narrator.show(&format!("The data is intact: its checksum is {checksum}."));
    if before.kvm {
        narrator.show(&open_kvm(namespace)?);
    }
    Ok(())
}

fn open_kvm(namespace: &Namespace<'_>) -> Result<String> {
    Ok(format!(
        "vm opened /dev/kvm as user {}.",
        namespace.exec("vm", &format!("{OPEN_KVM} && id -u"))?
    ))
}

fn uid_of<'a>(pods: &'a [Value], app: &str) -> Result<&'a Value> {
    let pod = pods.iter().find(|pod| pod["metadata"]["labels"]["app"] == app);
    Ok(&pod.with_context(|| format!("there is no {app} pod"))?["metadata"]["uid"])
}
