//! The steps of `make demo`: cut the power, and boot the same disk without Relight and with it.
//!
//! Each claim that the demo prints is checked on the node first.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::damage::{self, CNI_LEASES};
use crate::database::Database;
use crate::manifests::{pod, workload};
use crate::{CLOCK_GUARD, DAEMONS, Lab, Namespace, wait};

const WEB_PODS: usize = 4;
/// A cut does no damage if the kernel has just written the files out, so the demo may need several.
const MAX_CUTS: usize = 4;

/// Prints the demo's progress. It is silent when a test runs the demo.
pub struct Narrator {
    started: Instant,
    is_verbose: bool,
}

impl Narrator {
    pub fn new(is_verbose: bool) -> Self {
        Self { started: Instant::now(), is_verbose }
    }

    pub fn step(&self, title: &str) {
        self.say(&format!("\n[{:3} s] {title}", self.started.elapsed().as_secs()));
    }

    pub fn show(&self, text: &str) {
        text.lines().for_each(|line| self.say(&format!("        {line}")));
    }

    fn say(&self, line: &str) {
        if self.is_verbose {
            println!("{line}");
        }
    }
}

/// Runs the demo on a node that has Relight installed.
pub fn run(namespace: &Namespace<'_>, narrator: &Narrator) -> Result<()> {
    let lab = namespace.lab;
    narrator.step("Starting PostgreSQL, as a user other than root, on one of Relight's volumes");
    let database = Database::start(namespace)?;
    narrator.show(&namespace.kubectl("get pods,pvc")?);

    cut_while_pods_start(namespace, &database, narrator)?;
    let disk = Lab::stage()?.with_file_name("demo-disk.img");
    lab.save_disk(&disk)?;

    narrator.step("Booting WITHOUT Relight");
    boot(namespace, &[DAEMONS.as_slice(), &[CLOCK_GUARD]].concat(), narrator)?;
    narrator.show(
        "PostgreSQL waits here only because its volume's driver is one of Relight's daemons.",
    );
    // The runtime finds an address to free by the sandbox ID in its file, so it never frees one
    // whose file is empty.
    let leaked = reserved_addresses(lab, "-empty")?;
    ensure!(!leaked.is_empty(), "the node has freed its addresses by itself");
    narrator.show(&format!(
        "Leaked for good, as no pod has them and none can get them: {}",
        leaked.join(" ")
    ));

    narrator.step("Putting the disk back as the cut left it, and booting WITH Relight");
    lab.cut()?;
    lab.restore_disk(&disk)?;
    fs_err::remove_file(disk)?;
    boot(namespace, &[], narrator)?;
    wait::until("just the pods' addresses are reserved", || {
        let pods = namespace.ready_pods(WEB_PODS + 1)?;
        let reserved = reserved_addresses(lab, "")?;
        let is_used = |address: &String| pods.iter().any(|pod| pod["status"]["podIP"] == *address);
        ensure!(reserved.len() == pods.len() && reserved.iter().all(is_used), "{reserved:?} are");
        Ok(())
    })?;
    narrator.show("No address has leaked: each that is reserved is a running pod's.");
    let lost = database.lost()?;
    ensure!(lost == 0, "{lost} committed rows are lost");
    narrator
        .show(&format!("PostgreSQL has all {} rows that it had committed.", database.committed()));

    narrator.step("What Relight removed in this boot");
    let removals = lab.sh("journalctl -qb -o cat RELIGHT_ACTION=remove")?;
    removals.lines().for_each(|line| narrator.show(line));
    Ok(())
}

/// Cuts the power until a cut leaves an address's file empty. The node is off afterwards.
fn cut_while_pods_start(
    namespace: &Namespace<'_>,
    database: &Database<'_>,
    narrator: &Narrator,
) -> Result<()> {
    let lab = namespace.lab;
    for _ in 0..MAX_CUTS {
        narrator.step(
            "Cutting the power while rows are being committed, just as new pods have started",
        );
        database.during(50, || {
            namespace.apply(&[workload("Deployment", &pod("web"), WEB_PODS.try_into()?)])?;
            await_web(namespace)?;
            lab.cut()
        })?;
        let torn = damage::find_empty(lab, &[CNI_LEASES])?;
        narrator.show(&format!("The cut has left {} records of pod addresses empty.", torn.len()));
        narrator.show(&torn.join("\n"));
        if !torn.is_empty() {
            return Ok(());
        }
        lab.boot()?;
        wait::until("the pods are back", || namespace.ready_pods(WEB_PODS + 1))?;
        namespace.kubectl("delete deployment/web --cascade=foreground")?;
    }
    anyhow::bail!("{MAX_CUTS} cuts have done no damage, so there is nothing to show")
}

fn await_web(namespace: &Namespace<'_>) -> Result<Vec<Value>> {
    wait::until("the web pods are Ready", || {
        let pods = namespace.app("web")?;
        ensure!(pods.len() == WEB_PODS, "there are {}", pods.len());
        namespace.check_ready(&pods).map(|()| pods)
    })
}

fn boot(namespace: &Namespace<'_>, masked: &[&str], narrator: &Narrator) -> Result<()> {
    let (lab, powered_on) = (namespace.lab, Instant::now());
    lab.boot_without(masked)?;
    await_web(namespace)?;
    if masked.is_empty() {
        namespace.await_ready(WEB_PODS + 1)?;
    }
    narrator.show(&format!("{} s after power-on:", powered_on.elapsed().as_secs()));
    narrator.show(&namespace.kubectl("get pods")?);
    Ok(())
}

/// The reserved pod addresses whose file matches `test`, which is an expression for `find`.
fn reserved_addresses(lab: &Lab, test: &str) -> Result<Vec<String>> {
    let found = lab.sh(&format!("find /{CNI_LEASES} {test} -printf '%f\\n'"))?;
    Ok(found.lines().map(String::from).collect())
}
