//! The steps of `make demo`: cut the power, and boot the same disk without Relight and with it.
//!
//! Each claim that the demo prints is checked on the node first.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::damage::{self, CNI_LEASES, PROGRAM_IN_LAYERS};
use crate::database::Database;
use crate::images::{NewImage, Source};
use crate::manifests::workload;
use crate::{Lab, Namespace, wait};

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

    let image = cut_after_an_image_arrives(namespace, &database, narrator)?;
    let disk = Lab::stage()?.with_file_name("demo-disk.img");
    lab.save_disk(&disk)?;

    narrator.step("Booting WITHOUT Relight");
    lab.boot_without(&Lab::relight_units())?;
    let (table, log) = wait::until("each web pod has failed", || {
        // For a while the API server still shows the status from before the cut.
        let table = namespace.kubectl("get pods --request-timeout=10s")?;
        let failed = table.matches("CrashLoopBackOff").chain(table.matches("Error"));
        ensure!(failed.count() == WEB_PODS, "{table}");
        let log = namespace.kubectl("logs -l app=web --tail=1 --request-timeout=10s")?;
        ensure!(log.matches("exec format error").count() == WEB_PODS, "they log {log:?}");
        Ok((table, log))
    })?;
    narrator.show(&table);
    narrator.show(&format!(
        "The web pods are stuck for good. Each logs: {}",
        log.lines().next().unwrap_or_default()
    ));
    narrator.show("PostgreSQL waits only because its volume's driver is one of Relight's daemons.");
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
    let powered_on = Instant::now();
    lab.boot()?;
    wait::until("the pods are Ready, and have their image's files", || {
        namespace.ready_pods(WEB_PODS + 1)?;
        image.check(namespace, "deployment/web")
    })?;
    narrator.show(&format!("{} s after power-on:", powered_on.elapsed().as_secs()));
    narrator.show(&namespace.kubectl("get pods")?);
    narrator.show("The image is whole again, with no registry.");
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

    narrator.step("What Relight repaired in this boot");
    let repairs = "journalctl -qb -o cat RELIGHT_ACTION=unpack RELIGHT_ACTION=remove";
    narrator.show(&lab.sh(repairs)?);
    Ok(())
}

/// Cuts the power until a cut leaves both an image's files and an address's file empty. The node is
/// off afterwards.
fn cut_after_an_image_arrives(
    namespace: &Namespace<'_>,
    database: &Database<'_>,
    narrator: &Narrator,
) -> Result<NewImage> {
    let lab = namespace.lab;
    for attempt in 1..=MAX_CUTS {
        narrator.step("Importing an image, starting its pods, and cutting the power while rows are being committed");
        let image = NewImage::prepare(lab, &format!("web{attempt}"), Source::Import)?;
        lab.sh("systemctl stop runtime-recovery")?;
        narrator.show("runtime-recovery would sync the image at once. It is stopped, so that the cut does what it does on a stock node.");
        database.during(50, || {
            lab.sh(&image.import().unwrap_or_default())?;
            namespace.apply(&[workload("Deployment", &image.pod("web"), WEB_PODS.try_into()?)])?;
            await_web(namespace)?;
            lab.cut()
        })?;
        let programs = damage::find_empty(lab, &[PROGRAM_IN_LAYERS])?;
        let leases = damage::find_empty(lab, &[CNI_LEASES])?;
        if !programs.is_empty() && !leases.is_empty() {
            narrator.show("The cut has left these empty, among others:");
            narrator.show(&[programs, leases].concat().join("\n"));
            NewImage::remove_sources(lab)?;
            return Ok(image);
        }
        narrator.show("The kernel had just written the files out.");
        lab.boot()?;
        namespace.await_ready(WEB_PODS + 1)?;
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

/// The reserved pod addresses whose file matches `test`, which is an expression for `find`.
fn reserved_addresses(lab: &Lab, test: &str) -> Result<Vec<String>> {
    let found = lab.sh(&format!("find /{CNI_LEASES} {test} -printf '%f\\n'"))?;
    Ok(found.lines().map(String::from).collect())
}
